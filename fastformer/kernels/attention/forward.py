"""Attention's forward pass: online softmax over key tiles, with masks and dropout fused in.

The scores never leave registers. For backward, each row keeps its maximum and the log of its sum
apart: their total would round the sum away in a row that a mask pushes to -1e9.
"""

import triton
import triton.language as tl

from ..dropout import keep_scores, open_stream
from ..softmax import LOWEST
from .addressing import load_tile, locate, matrix, padded, store_tile
from .distances import add_bias, distance_row, scale_after_bias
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

# Arguments that follow the sequence lengths, which must not cause a recompilation.
RUNTIME = [
    "n_sequences",
    "total_queries",
    "total_keys",
    "padding_stride",
    "mask_batch_stride",
    "mask_head_stride",
    "mask_query_stride",
    "threshold",
]


@triton.jit
def absorb(state, scores, v, factor, stream, threshold, corner, PRECISION: tl.constexpr):
    """Fold one tile of scores into the running (maximum, sum, weighted values)."""
    old_maximum, total, out = state
    maximum = tl.maximum(old_maximum, tl.max(scores, 1))
    decay = tl.exp2((old_maximum - maximum) * factor)
    weights = tl.exp2((scores - maximum[:, None]) * factor)
    total = total * decay + tl.sum(weights, 1)
    if stream is not None:
        keep = keep_scores(
            stream, corner[0], corner[1], threshold, scores.shape[0], scores.shape[1], False
        )
        # A literal zero would move the select after the cast, where it unpacks pairs of halves.
        weights = tl.where(keep, weights, factor * 0.0)
    out = matmul(weights.to(v.dtype), v, out * decay[:, None], PRECISION)
    return maximum, total, out


@triton.jit(do_not_specialize=RUNTIME, do_not_specialize_on_alignment=["Seed"])
def attention_forward(
    Out, out_strides, Stats,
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
    if query_start >= n_queries:
        return
    queries = query_start + tl.arange(0, QUERIES)
    inside = queries < n_queries
    q_rows = matrix(Q, q_strides, batch, head, first_query, ALIGN)
    k_rows = matrix(K, k_strides, batch, head // group, first_key, ALIGN)
    v_rows = matrix(V, v_strides, batch, head // group, first_key, ALIGN)
    q = load_tile(q_rows, query_start, inside, QUERIES, DIM)

    padding = padding_row(Padding, padding_stride, batch, first_key)
    mask_strides = (mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride)
    mask = mask_matrix(Mask, mask_strides, batch, head)
    plan = plan_keys(padding, mask, query_start, n_queries, n_keys, QUERIES, KEYS, CAUSAL, WINDOW)
    stream = open_stream(Seed, sequence * n_heads + head)
    scale = tl.cast(scale, tl.float32)
    bias = distance_row(Distances, head, REACH)
    score_scale = scale_after_bias(Distances, scale)
    factor = exponent_scale(mask, score_scale)

    state = (
        tl.full((QUERIES,), LOWEST, tl.float32),
        tl.zeros((QUERIES,), tl.float32),
        tl.zeros((QUERIES, padded(VALUE_DIM)), tl.float32),
    )
    if Mask is None:
        for start in range(plan[1], plan[2], KEYS):
            k = load_tile(k_rows, start, None, KEYS, DIM)
            v = load_tile(v_rows, start, None, KEYS, VALUE_DIM)
            scores = matmul(q, k.T, None, PRECISION)
            keys = start + tl.arange(0, KEYS)
            scores = add_bias(scores, bias, queries[:, None], keys, n_queries, scale, REACH)
            corner = (query_start, start)
            state = absorb(state, scores, v, factor, stream, threshold, corner, PRECISION)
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
            state = absorb(state, scores, v, factor, stream, threshold, corner, PRECISION)

    maximum, total, out = state
    total = tl.where(total == 0, 1.0, total)  # no visible key: the row stays zero
    out *= (tl.cast(rescale, tl.float32) / total)[:, None]
    out_rows = matrix(Out, out_strides, batch, head, first_query, ALIGN)
    store_tile(out_rows, query_start, inside, out, VALUE_DIM)
    stats = Stats + (batch * n_heads + head) * 2 * total_queries + first_query + queries
    tl.store(stats, maximum, mask=inside)
    tl.store(stats + total_queries, tl.log2(total), mask=inside)
