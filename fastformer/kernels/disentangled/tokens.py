"""The kernels in which a program owns a tile of tokens: the output, dQ, and dK with dV.

They follow those in `attention/`, whose online softmax, dropout masks and grid they share.
"""

import triton
import triton.language as tl

from ..attention.addressing import load_tile, locate, padded, store_tile
from ..attention.backward_query import row_dots
from ..attention.forward import absorb
from ..attention.masking import padding_row
from ..attention.matmul import matmul
from ..dropout import open_stream
from ..softmax import LOG2_E, LOWEST
from .scores import (
    RUNTIME,
    by_distance_and_key,
    by_query_and_distance,
    head_of,
    load_bands,
    load_deltas,
    load_keys,
    load_queries,
    statistics_of,
    tile_gradient,
    tile_scores,
)


@triton.jit
def _own_tile(Starts, n_sequences, length, TILE: tl.constexpr, HEADS: tl.constexpr):
    """Returns (sequence, head, its first row, tile start, rows to store, tokens to attend to).

    The last two differ for the rows after the last sequence, which attend to nothing.
    """
    batch, sequence, head, start, own, other = locate(
        Starts, Starts, n_sequences, HEADS, length, length, TILE
    )
    return sequence, head, batch * length + own[0], start, own[1], other[1]


@triton.jit(do_not_specialize=RUNTIME, do_not_specialize_on_alignment=["Seed"])
def disentangled_forward(
    Out, Stats, QKV, Positions, Buckets, Starts, Padding, Seed,
    n_sequences, length, n_tokens, n_positions, reach, threshold, rescale, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, P2C: tl.constexpr, C2P: tl.constexpr,
    PRECISION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    sequence, head, first, own_start, n_stored, n = _own_tile(
        Starts, n_sequences, length, TILE, HEADS
    )
    if own_start >= n_stored:
        return
    queries = own_start + tl.arange(0, TILE)
    q = load_tile(head_of(QKV, first, head, 0, 3, HEADS, DIM), own_start, queries < n, TILE, DIM)
    padding = padding_row(Padding, 0, 0, first)
    stream = open_stream(Seed, sequence * HEADS + head)
    factor = tl.cast(scale, tl.float32) * LOG2_E
    state = (
        tl.full((TILE,), LOWEST, tl.float32),
        tl.zeros((TILE,), tl.float32),
        tl.zeros((TILE, padded(DIM)), tl.float32),
    )
    for start in range(0, n, TILE):
        k, v, _ = load_keys(QKV, first, head, start, n, TILE, HEADS, DIM)
        bands = load_bands(
            Positions,
            Buckets,
            reach,
            n_positions,
            head,
            start - own_start,
            TILE,
            HEADS,
            DIM,
            P2C,
            C2P,
        )
        keys = start + tl.arange(0, TILE)
        scores = tile_scores(q, k, bands, queries, keys, padding, n, PRECISION)[0]
        state = absorb(state, scores, v, factor, stream, threshold, (own_start, start), PRECISION)

    maximum, total, out = state
    total, stored = tl.where(total == 0, 1.0, total), queries < n_stored
    out *= (tl.cast(rescale, tl.float32) / total)[:, None]
    store_tile(head_of(Out, first, head, 0, 1, HEADS, DIM), own_start, stored, out, DIM)
    maxima, log_totals = statistics_of(Stats, first, head, n_tokens)
    tl.store(maxima + queries, maximum, mask=stored)
    tl.store(log_totals + queries, tl.log2(total), mask=stored)


@triton.jit(do_not_specialize=RUNTIME, do_not_specialize_on_alignment=["Seed"])
def disentangled_backward_query(
    DQKV, Deltas, Out, DOut, Stats, QKV, Positions, Buckets, Starts, Padding, Seed,
    n_sequences, length, n_tokens, n_positions, reach, threshold, rescale, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, P2C: tl.constexpr, C2P: tl.constexpr,
    PRECISION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """It runs first, and leaves each query's delta to the other two."""
    sequence, head, first, own_start, n_stored, n = _own_tile(
        Starts, n_sequences, length, TILE, HEADS
    )
    if own_start >= n_stored:
        return
    tokens = own_start + tl.arange(0, TILE)
    queries = load_queries(QKV, DOut, Stats, first, head, own_start, n, n_tokens, TILE, HEADS, DIM)
    out = load_tile(head_of(Out, first, head, 0, 1, HEADS, DIM), own_start, tokens < n, TILE, DIM)
    scale, rescale = tl.cast(scale, tl.float32), tl.cast(rescale, tl.float32)
    # At p = 1 both the output and `rescale` are zero.
    delta = row_dots(queries[1], out, PRECISION) / tl.maximum(rescale, 1.0)
    tl.store(Deltas + head * n_tokens + first + tokens, delta, mask=tokens < n)

    padding = padding_row(Padding, 0, 0, first)
    stream = open_stream(Seed, sequence * HEADS + head)
    dq = tl.zeros((TILE, padded(DIM)), tl.float32)
    for start in range(0, n, TILE):
        keys = load_keys(QKV, first, head, start, n, TILE, HEADS, DIM)
        bands = load_bands(
            Positions,
            Buckets,
            reach,
            n_positions,
            head,
            start - own_start,
            TILE,
            HEADS,
            DIM,
            P2C,
            C2P,
        )
        ds = tile_gradient(
            queries, delta, keys, bands, padding, n, scale * LOG2_E, stream, threshold, PRECISION
        )[1]
        dq = matmul(ds, keys[0], dq, PRECISION)
        if C2P:
            low, high = by_query_and_distance(ds)
            dq = matmul(low, bands[1][0], dq, PRECISION)
            dq = matmul(high, bands[1][1], dq, PRECISION)
    dq_rows = head_of(DQKV, first, head, 0, 3, HEADS, DIM)
    store_tile(dq_rows, own_start, tokens < n_stored, dq * (scale * rescale), DIM)


@triton.jit(do_not_specialize=RUNTIME, do_not_specialize_on_alignment=["Seed"])
def disentangled_backward_key_value(
    DQKV, Deltas, DOut, Stats, QKV, Positions, Buckets, Starts, Padding, Seed,
    n_sequences, length, n_tokens, n_positions, reach, threshold, rescale, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, P2C: tl.constexpr, C2P: tl.constexpr,
    PRECISION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    sequence, head, first, own_start, n_stored, n = _own_tile(
        Starts, n_sequences, length, TILE, HEADS
    )
    if own_start >= n_stored:
        return
    keys = load_keys(QKV, first, head, own_start, n, TILE, HEADS, DIM)
    scale, rescale = tl.cast(scale, tl.float32), tl.cast(rescale, tl.float32)
    padding = padding_row(Padding, 0, 0, first)
    stream = open_stream(Seed, sequence * HEADS + head)
    dk, dv = tl.zeros((TILE, padded(DIM)), tl.float32), tl.zeros((TILE, padded(DIM)), tl.float32)
    for start in range(0, n, TILE):
        queries = load_queries(QKV, DOut, Stats, first, head, start, n, n_tokens, TILE, HEADS, DIM)
        delta = load_deltas(Deltas, first, head, start, n, n_tokens, TILE)
        bands = load_bands(
            Positions,
            Buckets,
            reach,
            n_positions,
            head,
            own_start - start,
            TILE,
            HEADS,
            DIM,
            P2C,
            C2P,
        )
        kept, ds = tile_gradient(
            queries, delta, keys, bands, padding, n, scale * LOG2_E, stream, threshold, PRECISION
        )
        dv, dk = matmul(kept.T, queries[1], dv, PRECISION), matmul(ds.T, queries[0], dk, PRECISION)
        if P2C:
            low, high = by_distance_and_key(ds)
            dk = matmul(low.T, bands[0][0], dk, PRECISION)
            dk = matmul(high.T, bands[0][1], dk, PRECISION)
    stored, dk = own_start + tl.arange(0, TILE) < n_stored, dk * (scale * rescale)
    store_tile(head_of(DQKV, first, head, 1, 3, HEADS, DIM), own_start, stored, dk, DIM)
    store_tile(head_of(DQKV, first, head, 2, 3, HEADS, DIM), own_start, stored, dv * rescale, DIM)
