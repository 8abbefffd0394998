"""Launchers of the attention kernels, on (batch, heads, rows, dim) views with any strides."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..launching import launch
from ..rates import dropout_constants
from ..target import architecture, dot_precision
from . import tiles
from .backward_key_value import attention_backward_key_value
from .backward_query import attention_backward_query
from .forward import attention_forward


class Problem(NamedTuple):
    """What the forward and backward kernels must agree on."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # broadcasts to the scores; True keeps, a float is added
    padding: Tensor | None  # (batch, keys), unit stride; True hides
    query_starts: Tensor | None  # int32, for packed sentences
    key_starts: Tensor | None
    seed: Tensor | None
    dropout_p: float
    causal: bool
    scale: float


def _shared_arguments(problem: Problem, *others: Tensor) -> tuple[tuple[Any, ...], tiles.Plan]:
    q, k, v, mask, padding, query_starts, key_starts, seed, p, causal, scale = problem
    batch, heads, n_queries, dim = q.shape
    _, key_heads, n_keys, value_dim = v.shape
    # Multiples of 16 need no hint, and looking no further saves host time in the usual case.
    align = 1
    if (dim | value_dim) % 16:
        align = math.gcd(8, *(s for t in (q, k, v, *others) for s in t.stride()[:3]))
    mask_strides = (0, 0, 0, 1)
    if mask is not None:
        mask = mask.expand(batch, heads, n_queries, n_keys)
        mask_strides = mask.stride()
    length = max(n_queries, n_keys)
    if query_starts is not None:
        # The longest sentence is no guide, since most are far shorter. Most tokens lie in
        # sentences of up to about one and a half times the mean.
        batch = len(query_starts) - 1
        length = min(length, 3 * length // max(2 * batch, 1))
    arguments = (
        q, q.stride(), k, k.stride(), v, v.stride(),
        query_starts, key_starts, batch, heads, heads // key_heads, n_queries, n_keys,
        padding, 0 if padding is None else padding.stride(0),
        mask, *mask_strides,
        seed, *dropout_constants(p), scale,
        dim, value_dim, align, causal, dot_precision(q.dtype),
    )  # fmt: skip
    plan = tiles.choose(
        architecture(q.device), q.dtype, (dim, value_dim), length, dense_mask=mask is not None
    )
    return arguments, plan


def _grid(owned: Tensor, starts: Tensor | None, block: int) -> tuple[int, int]:
    """One axis, because the other two stop at 65,535. `addressing.locate` is its inverse."""
    batch, heads, rows, _ = owned.shape
    if starts is None:
        return batch * heads * -(-rows // block), 1
    return heads * (rows // block + starts.shape[0]), 1


def forward(problem: Problem, out: Tensor, stats: Tensor) -> None:
    """Fill `out`, and the contiguous (batch, heads, 2, queries) softmax statistics."""
    shared, plan = _shared_arguments(problem, out)
    queries, keys, warps, stages = plan.forward
    launch(
        attention_forward, _grid(problem.q, problem.query_starts, queries),
        out, out.stride(), stats, *shared, queries, keys, warps=warps, stages=stages,
    )  # fmt: skip


def backward(
    problem: Problem,
    out: Tensor,
    stats: Tensor,
    d_out: Tensor,
    grads: tuple[Tensor, Tensor, Tensor],
    d_mask: Tensor | None,
) -> None:
    """Fill `grads`, and add to the zeroed, contiguous (batch, heads, queries, keys) `d_mask`."""
    dq, dk, dv = grads
    shared, plan = _shared_arguments(problem, out, d_out, *grads)
    row_terms = stats.new_empty((*dq.shape[:3], 4))
    incoming = (d_out, d_out.stride(), row_terms)
    queries, keys, warps, stages = plan.query
    launch(
        attention_backward_query, _grid(dq, problem.query_starts, queries),
        dq, dq.stride(), d_mask, out, out.stride(), stats, *incoming, *shared, queries, keys,
        warps=warps, stages=stages,
    )  # fmt: skip
    queries, keys, warps, stages = plan.key_value
    launch(
        attention_backward_key_value, _grid(dk, problem.key_starts, keys),
        dk, dk.stride(), dv, dv.stride(), *incoming, *shared, queries, keys,
        warps=warps, stages=stages,
    )  # fmt: skip
