"""All three gradients of self-attention in one launch, for short sequences.

A program owns one tile of tokens, both as queries and as keys. Its pair with itself serves both
roles, so a sequence that fits one tile takes five matmuls where two kernels take seven. Each other
pair is still computed twice, by its queries' owner and by its keys', so there are no atomics. Each
visit to a tile of queries sums their delta again, which only pays while a sequence has few tiles.
`backward_query` has the formula.
"""

import triton
import triton.language as tl

from ..dropout import keep_scores, open_stream
from ..softmax import LOG2_E
from .addressing import load_tile, locate, matrix, padded, store_tile
from .forward import RUNTIME
from .masking import padding_row, real_keys, within_reach


@triton.jit
def _as_queries(source, start, n_tokens, rescale, TILE: tl.constexpr, DIM: tl.constexpr):
    """Rows past the end load as zeros, along with their incoming gradient, and add nothing."""
    q_rows, out_rows, d_out_rows, maxima, log_totals = source
    tokens = start + tl.arange(0, TILE)
    inside = tokens < n_tokens
    q = load_tile(q_rows, start, inside, TILE, DIM)
    out = load_tile(out_rows, start, inside, TILE, DIM)
    d_out = load_tile(d_out_rows, start, inside, TILE, DIM)
    maximum = tl.load(maxima + tokens, mask=inside, other=0.0)
    log_total = tl.load(log_totals + tokens, mask=inside, other=0.0)
    # At p = 1 both the output and `rescale` are zero.
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1) / tl.maximum(rescale, 1.0)
    return q, d_out, maximum, log_total, delta, start


@triton.jit
def _as_keys(source, padding, start, n_tokens, TILE: tl.constexpr, DIM: tl.constexpr):
    tokens = start + tl.arange(0, TILE)
    k = load_tile(source[0], start, tokens < n_tokens, TILE, DIM)
    v = load_tile(source[1], start, tokens < n_tokens, TILE, DIM)
    return k, v, real_keys(padding, tokens, n_tokens), start


@triton.jit
def _pair(queries, keys, factor, stream, threshold, CAUSAL: tl.constexpr, WINDOW: tl.constexpr):
    """The weights after dropout, and the scores' gradient."""
    q, d_out, maximum, log_total, delta, query_start = queries
    k, v, real, key_start = keys
    TILE: tl.constexpr = q.shape[0]
    steps = tl.arange(0, TILE)
    cover = within_reach(
        real[None, :], query_start + steps[:, None], key_start + steps[None, :], CAUSAL, WINDOW
    )
    scores = tl.where(cover, tl.dot(q, k.T), float("-inf"))
    weights = tl.exp2((scores - maximum[:, None]) * factor - log_total[:, None])
    kept = weights
    if stream is not None:
        keep = keep_scores(stream, query_start, key_start, threshold, TILE, TILE, False)
        kept = tl.where(keep, weights, 0.0)
    ds = kept * tl.dot(d_out, v.T) - weights * delta[:, None]
    return kept.to(q.dtype), ds.to(q.dtype)


@triton.jit
def _past(at, own_start, TILE: tl.constexpr):
    return tl.multiple_of(tl.where(at < own_start, at, at + TILE), TILE)


@triton.jit(do_not_specialize=RUNTIME, do_not_specialize_on_alignment=["Seed"])
def attention_backward_joint(
    DQ, dq_strides, DK, dk_strides, DV, dv_strides, Out, out_strides, Stats, DOut, d_out_strides,
    Q, q_strides, K, k_strides, V, v_strides,
    QueryStarts, KeyStarts, n_sequences, n_heads, group, total_queries, total_keys,
    Padding, padding_stride,
    Mask, mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride,
    Seed, threshold, rescale, scale, Distances, REACH: tl.constexpr,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ALIGN: tl.constexpr, CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr, PRECISION: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tl.static_assert(QUERIES == KEYS and DIM == VALUE_DIM and Mask is None and Distances is None)
    batch, sequence, head, start, own, other = locate(
        QueryStarts, QueryStarts, n_sequences, n_heads, total_queries, total_queries, KEYS
    )
    first, n_stored = own
    n_tokens = other[1]  # zero for the rows after the last sequence
    if start >= n_stored:
        return
    stats = Stats + (batch * n_heads + head) * 2 * total_queries + first
    query_source = (
        matrix(Q, q_strides, batch, head, first, ALIGN),
        matrix(Out, out_strides, batch, head, first, ALIGN),
        matrix(DOut, d_out_strides, batch, head, first, ALIGN),
        stats,
        stats + total_queries,
    )
    key_source = (
        matrix(K, k_strides, batch, head, first, ALIGN),
        matrix(V, v_strides, batch, head, first, ALIGN),
    )
    padding = padding_row(Padding, padding_stride, batch, first)
    stream = open_stream(Seed, sequence * n_heads + head)
    scale, rescale = tl.cast(scale, tl.float32), tl.cast(rescale, tl.float32)
    factor = scale * LOG2_E
    stored = start + tl.arange(0, KEYS) < n_stored
    # The other tiles within reach, counted as if this one were not there.
    low, high = 0, n_tokens - KEYS
    if WINDOW is not None:
        low = tl.maximum(start - WINDOW, 0) // KEYS * KEYS
        high = tl.minimum(high, start + WINDOW)

    keys = _as_keys(key_source, padding, start, n_tokens, KEYS, DIM)
    dk, dv = tl.zeros((KEYS, padded(DIM)), tl.float32), tl.zeros((KEYS, padded(DIM)), tl.float32)
    for at in tl.range(start if CAUSAL else low, high, KEYS, num_stages=1):
        others = _as_queries(query_source, _past(at, start, KEYS), n_tokens, rescale, KEYS, DIM)
        kept, ds = _pair(others, keys, factor, stream, threshold, CAUSAL, WINDOW)
        dv, dk = tl.dot(kept.T, others[1], dv), tl.dot(ds.T, others[0], dk)

    queries = _as_queries(query_source, start, n_tokens, rescale, KEYS, DIM)
    kept, ds = _pair(queries, keys, factor, stream, threshold, CAUSAL, WINDOW)
    dv = tl.dot(kept.T, queries[1], dv) * rescale
    store_tile(matrix(DV, dv_strides, batch, head, first, ALIGN), start, stored, dv, DIM)
    dk = tl.dot(ds.T, queries[0], dk) * (scale * rescale)
    store_tile(matrix(DK, dk_strides, batch, head, first, ALIGN), start, stored, dk, DIM)

    dq = tl.dot(ds, keys[0])
    for at in tl.range(low, tl.minimum(start, high) if CAUSAL else high, KEYS, num_stages=1):
        seen = _as_keys(key_source, padding, _past(at, start, KEYS), n_tokens, KEYS, DIM)
        dq = tl.dot(_pair(queries, seen, factor, stream, threshold, CAUSAL, WINDOW)[1], seen[0], dq)
    dq *= scale * rescale
    store_tile(matrix(DQ, dq_strides, batch, head, first, ALIGN), start, stored, dq, DIM)
