"""The gradients of the keys and values: one program per tile of keys, on transposed scores.

A key's gradients depend on its own row of the transposed scores alone. So key padding needs no
mask in the loop: hidden rows are zeroed once at the end. Queries past the end need none either,
since they load as zeros along with their incoming gradient.
"""

import triton
import triton.language as tl

from ..dropout import keep_scores, open_stream
from .addressing import load_tile, locate, matrix, padded, store_tile
from .distances import add_bias, distance_row, scale_after_bias
from .forward import RUNTIME
from .masking import (
    any_true,
    edge_start,
    exponent_scale,
    hide,
    load_bias,
    mask_matrix,
    padding_row,
    plan_queries,
    real_keys,
    within_reach,
)
from .matmul import matmul


@triton.jit
def _accumulate(
    grads, own, head, start, n_queries, cover, constants, stream, bias, REACH: tl.constexpr,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PRECISION: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    """Add what one tile of queries contributes to (dK, dV)."""
    dk, dv = grads
    k, v, key_start = own
    q_rows, d_out_rows, RowTerms = head
    scale, score_scale, factor, threshold = constants
    queries = start + tl.arange(0, QUERIES)
    inside = queries < n_queries
    q = load_tile(q_rows, start, inside, QUERIES, DIM)
    d_out = load_tile(d_out_rows, start, inside, QUERIES, VALUE_DIM)
    # Three vectors would each be fetched by every thread that needs them, under Triton 3.6.
    fields = queries[:, None] * 4 + tl.arange(0, 4)[None, :]
    terms = tl.load(RowTerms + fields, mask=inside[:, None], other=0.0)
    even, odd = tl.split(tl.reshape(terms, (QUERIES, 2, 2)))
    maximum, delta = tl.split(even)
    log_total, _ = tl.split(odd)

    scores = matmul(k, q.T, None, PRECISION, TRANSPOSED=True)
    d_weights = matmul(v, d_out.T, None, PRECISION, TRANSPOSED=True)
    keys = key_start + tl.arange(0, k.shape[0])
    scores = add_bias(scores, bias, queries[None, :], keys[:, None], n_queries, scale, REACH)
    if cover is not None:
        scores = hide(scores, cover, score_scale)
    weights = tl.exp2((scores - maximum[None, :]) * factor - log_total[None, :])
    kept = weights
    if stream is not None:
        keep = keep_scores(stream, start, key_start, threshold, QUERIES, k.shape[0], True)
        kept = tl.where(keep, weights, 0.0)
        # Using `kept` twice needs one select per score in place of two.
        ds = kept * d_weights - weights * delta[None, :]
    else:
        ds = weights * (d_weights - delta[None, :])
    dv = matmul(kept.to(v.dtype), d_out, dv, PRECISION)
    dk = matmul(ds.to(k.dtype), q, dk, PRECISION)
    return dk, dv


@triton.jit(do_not_specialize=RUNTIME, do_not_specialize_on_alignment=["Seed"])
def attention_backward_key_value(
    DK, dk_strides, DV, dv_strides, DOut, d_out_strides, RowTerms,
    Q, q_strides, K, k_strides, V, v_strides,
    QueryStarts, KeyStarts, n_sequences, n_heads, group, total_queries, total_keys,
    Padding, padding_stride,
    Mask, mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride,
    Seed, threshold, rescale, scale, Distances, REACH: tl.constexpr,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ALIGN: tl.constexpr, CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr, PRECISION: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    batch, sequence, key_head, key_start, own, other = locate(
        KeyStarts, QueryStarts, n_sequences, n_heads // group, total_keys, total_queries, KEYS
    )
    first_key, n_keys = own
    first_query, n_queries = other
    if key_start >= n_keys:
        return
    keys = key_start + tl.arange(0, KEYS)
    k_rows = matrix(K, k_strides, batch, key_head, first_key, ALIGN)
    v_rows = matrix(V, v_strides, batch, key_head, first_key, ALIGN)
    k = load_tile(k_rows, key_start, keys < n_keys, KEYS, DIM)
    v = load_tile(v_rows, key_start, keys < n_keys, KEYS, VALUE_DIM)
    tile = (k, v, key_start)
    real = real_keys(padding_row(Padding, padding_stride, batch, first_key), keys, n_keys)
    if Padding is not None:
        n_queries = tl.where(any_true(real), n_queries, 0)

    plan = plan_queries(Mask, key_start, n_queries, QUERIES, KEYS, CAUSAL, WINDOW)
    scale, rescale = tl.cast(scale, tl.float32), tl.cast(rescale, tl.float32)
    score_scale = scale_after_bias(Distances, scale)
    constants = (scale, score_scale, exponent_scale(Mask, score_scale), threshold)
    mask_strides = (mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride)
    grads = (
        tl.zeros((KEYS, padded(DIM)), tl.float32),
        tl.zeros((KEYS, padded(VALUE_DIM)), tl.float32),
    )
    for member in range(group):
        head = key_head * group + member
        stream = open_stream(Seed, sequence * n_heads + head)
        mask = mask_matrix(Mask, mask_strides, batch, head)
        bias = distance_row(Distances, head, REACH)
        source = (
            matrix(Q, q_strides, batch, head, first_query, ALIGN),
            matrix(DOut, d_out_strides, batch, head, first_query, ALIGN),
            RowTerms + ((batch * n_heads + head) * total_queries + first_query) * 4,
        )
        if CAUSAL or WINDOW is not None or Mask is not None:
            for index in tl.range(0, plan[3], num_stages=1):
                start = edge_start(plan, index, QUERIES)
                queries = start + tl.arange(0, QUERIES)
                cover = (queries < n_queries)[None, :]
                cover = within_reach(cover, queries[None, :], keys[:, None], CAUSAL, WINDOW)
                live = True
                if Mask is not None:
                    cover = load_bias(mask, queries[None, :], keys[:, None], cover & real[:, None])
                    live = any_true(cover != float("-inf"))
                if live:
                    grads = _accumulate(
                        grads, tile, source, start, n_queries, cover, constants, stream,
                        bias, REACH, DIM, VALUE_DIM, PRECISION, QUERIES,
                    )  # fmt: skip
        if Mask is None:
            for start in range(plan[1], plan[2], QUERIES):
                grads = _accumulate(
                    grads, tile, source, start, n_queries, None, constants, stream,
                    bias, REACH, DIM, VALUE_DIM, PRECISION, QUERIES,
                )  # fmt: skip

    dk = tl.where(real[:, None], grads[0] * (scale * rescale), 0.0)
    dv = tl.where(real[:, None], grads[1] * rescale, 0.0)
    dk_rows = matrix(DK, dk_strides, batch, key_head, first_key, ALIGN)
    dv_rows = matrix(DV, dv_strides, batch, key_head, first_key, ALIGN)
    store_tile(dk_rows, key_start, keys < n_keys, dk, DIM)
    store_tile(dv_rows, key_start, keys < n_keys, dv, VALUE_DIM)
