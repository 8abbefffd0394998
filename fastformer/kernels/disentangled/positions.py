"""The gradient of the position tables, without atomics and without a buffer for each token.

All tiles on one diagonal share their band, in every sequence. So a program walks along a diagonal
through the whole batch, and sums the band's gradient in registers. A second kernel adds those
partial sums up by bucket.

Diagonal d has the tiles whose keys start d tiles after their queries. From `far` on, all distances
lie beyond the table's reach, so that diagonal stands for all the later ones too.
"""

import triton
import triton.language as tl

from ..attention.addressing import extent, load_tile, padded, store_tile
from ..attention.masking import any_true, padding_row
from ..attention.matmul import matmul
from ..dropout import open_stream
from ..softmax import LOG2_E
from .scores import (
    RUNTIME,
    bucket_rows,
    by_distance_and_key,
    by_query_and_distance,
    head_of,
    load_bands,
    load_deltas,
    load_keys,
    load_queries,
    tile_gradient,
)

_SCHEDULE = ["n_splits", "most_splits", "outermost", "far"]


def count_splits(most_splits: int, outermost: int, far: int) -> int:
    """The programs of one head, as `_splits_of` deals them out."""
    ranks = [abs(diagonal) % far for diagonal in range(-outermost, outermost + 1)]
    return sum(-(-most_splits // (1 + rank)) for rank in ranks)


@triton.jit
def _splits_of(diagonal, most_splits, far):
    """How many programs share a diagonal. Few sequences are long enough to reach the outer ones.

    Diagonal `far` stands for all beyond it, so it gets as many programs as the main one.
    """
    return tl.cdiv(most_splits, 1 + tl.abs(diagonal) % far)


@triton.jit
def _partial_sums(Partials, program, part, TILE: tl.constexpr, DIM: tl.constexpr):
    """A program's band of one table, in (programs, 2, band, dim)."""
    return Partials + (tl.cast(program, tl.int64) * 2 + part) * (2 * TILE * DIM), DIM, 1


@triton.jit(do_not_specialize=RUNTIME + _SCHEDULE, do_not_specialize_on_alignment=["Seed"])
def disentangled_backward_positions(
    Partials, Written, Deltas, DOut, Stats, QKV, Positions, Buckets, Starts, Padding, Seed,
    n_splits, most_splits, outermost, far,
    n_sequences, length, n_tokens, n_positions, reach, threshold, rescale, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, P2C: tl.constexpr, C2P: tl.constexpr,
    PRECISION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program that meets no tile writes no sums, and says so in `Written`."""
    program = tl.program_id(0)
    head, split, diagonal = (program // n_splits).to(tl.int64), program % n_splits, -outermost
    while split >= _splits_of(diagonal, most_splits, far):
        split -= _splits_of(diagonal, most_splits, far)
        diagonal += 1
    splits, corner = _splits_of(diagonal, most_splits, far), diagonal * TILE
    bands = load_bands(
        Positions, Buckets, reach, n_positions, head, corner, TILE, HEADS, DIM, P2C, C2P
    )
    scale, rescale = tl.cast(scale, tl.float32), tl.cast(rescale, tl.float32)
    zeros = tl.zeros((TILE, padded(DIM)), tl.float32)
    d_queries, d_keys, written = (zeros, zeros), (zeros, zeros), 0

    for sequence in range(n_sequences):
        first, n = sequence * length, length
        if Starts is not None:
            first, n = extent(Starts, sequence, n_sequences, n_tokens)
        first = tl.cast(first, tl.int64)
        # Each sequence begins with another program, so that short ones are shared out too.
        earliest = tl.maximum(-corner, 0) + (split + sequence) % splits * TILE
        for query_start in range(earliest, n - tl.maximum(corner, 0), splits * TILE):
            written = 1
            padding = padding_row(Padding, 0, 0, first)
            stream = open_stream(Seed, tl.cast(sequence, tl.int64) * HEADS + head)
            queries = load_queries(
                QKV, DOut, Stats, first, head, query_start, n, n_tokens, TILE, HEADS, DIM
            )
            delta = load_deltas(Deltas, first, head, query_start, n, n_tokens, TILE)
            first_key = tl.where(diagonal == -far, 0, query_start + corner)
            key_end = tl.where(diagonal == far, n, query_start + corner + 1)
            for key_start in range(first_key, key_end, TILE):
                keys = load_keys(QKV, first, head, key_start, n, TILE, HEADS, DIM)
                ds = tile_gradient(
                    queries,
                    delta,
                    keys,
                    bands,
                    padding,
                    n,
                    scale * LOG2_E,
                    stream,
                    threshold,
                    PRECISION,
                )[1]
                if P2C:
                    low, high = by_distance_and_key(ds)
                    d_queries = (
                        matmul(low, keys[0], d_queries[0], PRECISION),
                        matmul(high, keys[0], d_queries[1], PRECISION),
                    )
                if C2P:
                    low, high = by_query_and_distance(ds)
                    d_keys = (
                        matmul(low.T, queries[0], d_keys[0], PRECISION),
                        matmul(high.T, queries[0], d_keys[1], PRECISION),
                    )

    tl.store(Written + program, written)
    wanted, factor = tl.full((TILE,), written, tl.int32) != 0, scale * rescale
    for half in tl.static_range(2):
        if P2C:
            sums = _partial_sums(Partials, program, 0, TILE, DIM)
            store_tile(sums, half * TILE, wanted, d_queries[half] * factor, DIM)
        if C2P:
            sums = _partial_sums(Partials, program, P2C, TILE, DIM)
            store_tile(sums, half * TILE, wanted, d_keys[half] * factor, DIM)


@triton.jit(do_not_specialize=[*_SCHEDULE, "n_positions", "reach"])
def disentangled_reduce_positions(
    DPositions, Partials, Written, Buckets, n_splits, most_splits, outermost, far,
    n_positions, reach, HEADS: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr,
    TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A program owns some rows of one head of one table."""
    start, head, part = tl.program_id(0) * ROWS, tl.program_id(1) % HEADS, tl.program_id(1) // HEADS
    rows, program = start + tl.arange(0, ROWS), head * n_splits
    total = tl.zeros((ROWS, padded(DIM)), tl.float32)
    for diagonal in range(-outermost, outermost + 1):
        splits = _splits_of(diagonal, most_splits, far)
        distances = (diagonal - 1) * TILE + 1 + tl.arange(0, 2 * TILE)
        is_own = rows[:, None] == bucket_rows(Buckets, reach, n_positions, distances)[None, :]
        if any_true(is_own):
            band = tl.zeros((2 * TILE, padded(DIM)), tl.float32)
            # Triton 3.6 stops updating `program` if only the bounds of this loop read it.
            for split in range(splits):
                other = program + split
                if tl.load(Written + other) != 0:
                    band += load_tile(
                        _partial_sums(Partials, other, part, TILE, DIM), 0, None, 2 * TILE, DIM
                    )
            total = tl.dot(is_own.to(tl.float32), band, total, input_precision="ieee")
        program += splits
    target = head_of(DPositions, 0, part * HEADS + head, 0, PARTS, HEADS, DIM)
    store_tile(target, start, rows < n_positions, total, DIM)
