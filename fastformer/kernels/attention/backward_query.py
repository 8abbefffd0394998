"""The gradient of the queries, and of a mask or a bias: one program per tile of queries.

With P the softmax, M the dropout mask and r = 1 / (1 - p), the scores' gradient is
r P (M dO V' - delta), where delta = rowsum(dO O) / r. The factor r waits for the epilogue. This
kernel runs first, and leaves (maximum, log of the sum, delta, unused) per query for the keys'
kernel, as one 16-byte record. Two passes cost two more matmuls per tile than one, and need no
atomics, so the result is the same on every run.
"""

import triton
import triton.language as tl

from ..dropout import keep_scores, open_stream
from .addressing import load_tile, locate, matrix, padded, store_tile
from .distances import (
    add_bias,
    add_diagonals,
    distance_row,
    scale_after_bias,
    start_sums,
    store_sums,
)
from .forward import RUNTIME
from .masking import (
    edge_start,
    edge_tile,
    exponent_scale,
    hide,
    mask_matrix,
    padding_row,
    plan_keys,
)
from .matmul import matmul


@triton.jit
def row_dots(d_out, out, PRECISION: tl.constexpr):
    """Where a query has one key or nearly, this cancels dO V'. In float32 it must round like that.

    In a half type the output's own rounding is larger, so the cheap sum serves.
    """
    if out.dtype == tl.float32:
        rows = tl.arange(0, out.shape[0])
        dots = matmul(d_out, out.T, None, PRECISION)
        terms = tl.where(rows[:, None] == rows[None, :], dots, 0.0)
    else:
        terms = out.to(tl.float32) * d_out.to(tl.float32)
    return tl.sum(terms, 1)


@triton.jit
def _score_gradient(rows, scores, v, factor, stream, threshold, corner, PRECISION: tl.constexpr):
    d_out, maximum, log_total, delta = rows
    d_weights = matmul(d_out, v.T, None, PRECISION)
    weights = tl.exp2((scores - maximum[:, None]) * factor - log_total[:, None])
    if stream is not None:
        keep = keep_scores(
            stream, corner[0], corner[1], threshold, scores.shape[0], scores.shape[1], False
        )
        d_weights = tl.where(keep, d_weights, 0.0)
    return weights * (d_weights - delta[:, None])


@triton.jit(do_not_specialize=RUNTIME, do_not_specialize_on_alignment=["Seed"])
def attention_backward_query(
    DQ, dq_strides, DMask, DDistances, Out, out_strides, Stats, DOut, d_out_strides, RowTerms,
    Q, q_strides, K, k_strides, V, v_strides,
    QueryStarts, KeyStarts, n_sequences, n_heads, group, total_queries, total_keys,
    Padding, padding_stride,
    Mask, mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride,
    Seed, threshold, rescale, scale, Distances, REACH: tl.constexpr,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ALIGN: tl.constexpr, CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr, PRECISION: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    batch, sequence, head, query_start, own, other = locate(
        QueryStarts, KeyStarts, n_sequences, n_heads, total_queries, total_keys, QUERIES
    )
    first_query, n_queries = own
    first_key, n_keys = other
    if DDistances is not None:
        sums = start_sums(QUERIES, REACH)
    if query_start >= n_queries:
        if DDistances is not None:
            store_sums(DDistances, sums, 0.0, REACH)
        return
    queries = query_start + tl.arange(0, QUERIES)
    inside = queries < n_queries
    q_rows = matrix(Q, q_strides, batch, head, first_query, ALIGN)
    k_rows = matrix(K, k_strides, batch, head // group, first_key, ALIGN)
    v_rows = matrix(V, v_strides, batch, head // group, first_key, ALIGN)
    out_rows = matrix(Out, out_strides, batch, head, first_query, ALIGN)
    d_out_rows = matrix(DOut, d_out_strides, batch, head, first_query, ALIGN)
    q = load_tile(q_rows, query_start, inside, QUERIES, DIM)
    out = load_tile(out_rows, query_start, inside, QUERIES, VALUE_DIM)
    d_out = load_tile(d_out_rows, query_start, inside, QUERIES, VALUE_DIM)

    scale, rescale = tl.cast(scale, tl.float32), tl.cast(rescale, tl.float32)
    # At p = 1 both the output and `rescale` are zero.
    delta = row_dots(d_out, out, PRECISION) / tl.maximum(rescale, 1.0)
    plane = (batch * n_heads + head) * total_queries
    stats = Stats + 2 * plane + first_query + queries
    maximum = tl.load(stats, mask=inside, other=0.0)
    log_total = tl.load(stats + total_queries, mask=inside, other=0.0)
    rows = (d_out, maximum, log_total, delta)
    terms = tl.join(tl.join(maximum, delta), tl.join(log_total, delta))
    fields = (plane + first_query + queries)[:, None] * 4 + tl.arange(0, 4)[None, :]
    tl.store(RowTerms + fields, tl.reshape(terms, (QUERIES, 4)), mask=inside[:, None])

    padding = padding_row(Padding, padding_stride, batch, first_key)
    mask_strides = (mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride)
    mask = mask_matrix(Mask, mask_strides, batch, head)
    plan = plan_keys(padding, mask, query_start, n_queries, n_keys, QUERIES, KEYS, CAUSAL, WINDOW)
    stream = open_stream(Seed, sequence * n_heads + head)
    bias = distance_row(Distances, head, REACH)
    score_scale = scale_after_bias(Distances, scale)
    factor = exponent_scale(mask, score_scale)

    dq = tl.zeros((QUERIES, padded(DIM)), tl.float32)
    if Mask is None:
        for start in range(plan[1], plan[2], KEYS):
            k = load_tile(k_rows, start, None, KEYS, DIM)
            v = load_tile(v_rows, start, None, KEYS, VALUE_DIM)
            scores = matmul(q, k.T, None, PRECISION)
            keys = start + tl.arange(0, KEYS)
            scores = add_bias(scores, bias, queries[:, None], keys, n_queries, scale, REACH)
            corner = (query_start, start)
            ds = _score_gradient(rows, scores, v, factor, stream, threshold, corner, PRECISION)
            dq = matmul(ds.to(k.dtype), k, dq, PRECISION)
            if DDistances is not None:
                sums = add_diagonals(sums, ds, start - query_start, REACH)
    for index in tl.range(0, plan[3], num_stages=1):
        start = edge_start(plan, index, KEYS)
        keys = start + tl.arange(0, KEYS)
        live, cover = edge_tile(padding, mask, queries, keys, n_queries, n_keys, CAUSAL, WINDOW)
        if live:
            k = load_tile(k_rows, start, keys < n_keys, KEYS, DIM)
            v = load_tile(v_rows, start, keys < n_keys, KEYS, VALUE_DIM)
            scores = matmul(q, k.T, None, PRECISION)
            scores = add_bias(scores, bias, queries[:, None], keys, n_queries, scale, REACH)
            scores = hide(scores, cover, score_scale)
            corner = (query_start, start)
            ds = _score_gradient(rows, scores, v, factor, stream, threshold, corner, PRECISION)
            dq = matmul(ds.to(k.dtype), k, dq, PRECISION)
            if DDistances is not None:
                sums = add_diagonals(sums, ds, start - query_start, REACH)
            if DMask is not None:
                cells = (plane + queries)[:, None] * total_keys + keys[None, :]
                wanted = inside[:, None] & (keys < n_keys)[None, :]
                tl.store(DMask + cells, ds * rescale, mask=wanted)

    dq_rows = matrix(DQ, dq_strides, batch, head, first_query, ALIGN)
    store_tile(dq_rows, query_start, inside, dq * (scale * rescale), DIM)
    if DDistances is not None:
        store_sums(DDistances, sums, rescale, REACH)
