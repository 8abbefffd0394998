"""The attention op that the public functions and all modules share.

It takes either (batch, heads, rows, dim) tensors, or projections as they come out of a Linear, with
the heads side by side in the last axis. There `k=None` means that `q` holds Q, K and V, and
`v=None` that `k` holds K and V. Gradients come back in the same form, so no copy or view stands
between the kernels and the projections' matrix products.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..reference import attention as reference
from ..reference import packed_attention
from ..reference.packed_attention import Sentences
from . import routing
from .arguments import autocast, check_rate, seed_for
from .library import define

MAX_HEAD_DIM = 256


class Visibility(NamedTuple):
    """Which keys each query sees."""

    mask: Tensor | None = None  # broadcasts to (batch, heads, queries, keys); True keeps
    padding: Tensor | None = None  # (batch, keys), or (1, tokens) if packed; True hides
    causal: bool = False
    sentences: Sentences | None = None


def split_heads(x: Tensor, heads: int, batch_axis: int) -> Tensor:
    """View a projection, with or without a batch axis, as (batch, heads, rows, dim)."""
    if heads == 0:
        return x
    if x.dim() == 2:
        return x.view(1, x.shape[0], heads, x.shape[1] // heads).transpose(1, 2)
    x = x.view(x.shape[0], x.shape[1], heads, x.shape[2] // heads)
    return x.permute(batch_axis, 2, 1 - batch_axis, 3)


def merge_heads(out: Tensor, batched: bool, batch_axis: int) -> Tensor:
    out = out.permute(2, 0, 1, 3) if batched and batch_axis else out.transpose(1, 2)
    return out.flatten(2) if batched else out[0].flatten(1)


def split_inputs(
    q: Tensor, k: Tensor | None, v: Tensor | None, heads: int, batch_axis: int
) -> tuple[Tensor, Tensor, Tensor]:
    if k is None:
        q, k, v = split_heads(q, 3 * heads, batch_axis).chunk(3, 1)
        return q, k, v
    q = split_heads(q, heads, batch_axis)
    if v is None:
        k, v = split_heads(k, 2 * heads, batch_axis).chunk(2, 1)
        return q, k, v
    return q, split_heads(k, heads, batch_axis), split_heads(v, heads, batch_axis)


def _allocate(q: Tensor, k: Tensor | None, v: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    heads, batch_axis = rest[-2:]
    if heads:
        out = q.new_empty((*q.shape[:-1], q.shape[-1] // (3 if k is None else 1)))
        batched = q.dim() == 3
        batch, rows = (q.shape[batch_axis], q.shape[1 - batch_axis]) if batched else (1, q.shape[0])
    else:
        assert v is not None
        batch, heads, rows, _ = q.shape
        # Like torch, follow the queries' memory order, which makes merging the heads a view.
        order = (0, 2, 1, 3) if q.stride(1) < q.stride(2) else (0, 1, 2, 3)
        shape = (batch, heads, rows, v.shape[3])
        out = torch.empty_permuted(shape, order, dtype=q.dtype, device=q.device)
    return out, q.new_empty((batch, heads, 2, rows), dtype=torch.float32)


def _launch(outputs: tuple[Tensor, Tensor], q: Tensor, k: Any, v: Any, *rest: Any) -> None:
    from ..kernels.attention import launch

    *options, heads, batch_axis = rest
    problem = launch.Problem(*split_inputs(q, k, v, heads, batch_axis), *options)
    launch.forward(problem, split_heads(outputs[0], heads, batch_axis), outputs[1])


def _allocate_grads(
    d_out: Tensor, out: Tensor, stats: Tensor, mask_grad: bool, *inputs: Any
) -> tuple[Tensor | None, ...]:
    q, k, v, mask = inputs[:4]
    grads = [None if x is None else torch.empty_like(x) for x in (q, k, v)]
    d_mask = None
    if mask_grad:
        keys = split_inputs(q, k, v, *inputs[-2:])[1].shape[2]
        d_mask = mask.new_zeros((*stats.shape[:2], stats.shape[3], keys))
    return *grads, d_mask


def _launch_grads(
    grads: tuple[Any, ...], d_out: Tensor, out: Tensor, stats: Tensor, mask_grad: bool, *inputs: Any
) -> None:
    from ..kernels.attention import launch

    q, k, v, *options, heads, batch_axis = inputs
    problem = launch.Problem(*split_inputs(q, k, v, heads, batch_axis), *options)
    out, d_out = split_heads(out, heads, batch_axis), split_heads(d_out, heads, batch_axis)
    targets = split_inputs(grads[0], grads[1], grads[2], heads, batch_axis)
    launch.backward(problem, out, stats, d_out, targets, grads[3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:8])
    ctx.options = inputs[8:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 13
    out, stats, *tensors = ctx.saved_tensors
    mask_grad = ctx.needs_input_grad[3]
    *grads, d_mask = _attention_backward(d_out, out, stats, mask_grad, *tensors, *ctx.options)
    return *grads, d_mask.sum_to_size(tensors[3].shape) if mask_grad else None, *(None,) * 9


_INPUTS = (
    "Tensor q, Tensor? k, Tensor? v, Tensor? mask, Tensor? padding, Tensor? query_starts, "
    "Tensor? key_starts, Tensor? seed, float dropout_p, bool causal, float scale, "
    "int heads, int batch_axis"
)
_attention = define(
    f"attention({_INPUTS}) -> (Tensor, Tensor)", _allocate, _launch, _save, _backward
)
_attention_backward = define(
    f"attention_backward(Tensor d_out, Tensor out, Tensor stats, bool mask_grad, {_INPUTS})"
    " -> (Tensor, Tensor?, Tensor?, Tensor?)",
    _allocate_grads,
    _launch_grads,
)


def attend(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    visibility: Visibility,
    *,
    heads: int = 0,
    batch_axis: int = 0,
    dropout_p: float = 0.0,
    scale: float | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    """`heads=0` says that the heads are split already. The caller has checked the shapes."""
    check_rate(dropout_p)
    mask, padding, causal, sentences = visibility
    q = autocast(q)
    k = None if k is None else autocast(k)
    v = None if v is None else autocast(v)
    if any(x is not None and x.dtype != q.dtype for x in (k, v)):
        dtypes = ", ".join(str(x.dtype) for x in (q, k, v) if x is not None)
        raise TypeError(f"query, key and value must have one dtype, got {dtypes}")
    dim = q.shape[-1] // (max(heads, 1) * (3 if k is None else 1))
    widest = dim if heads or v is None else max(dim, v.shape[-1])
    scale = max(dim, 1) ** -0.5 if scale is None else scale
    if scale <= 0:  # our kernel and torch's both mask the scores before they scale them
        assert k is not None
        q, scale = q * scale, 1.0
    limit = None
    if widest > MAX_HEAD_DIM or dim == 0:
        limit = f"head dimension {widest if dim else 0} is outside 1 to {MAX_HEAD_DIM}"

    if not routing.use_kernel("attention", q, limit):
        q4, k4, v4 = split_inputs(q, k, v, heads, batch_axis)
        if sentences is None:
            out = reference.fallback(q4, k4, v4, mask, padding, causal, scale, dropout_p)
        else:
            out = packed_attention.fallback(
                q4, k4, v4, sentences, padding, causal, scale, dropout_p
            )
        return merge_heads(out, q.dim() == 3, batch_axis) if heads else out

    starts = (None, None) if sentences is None else sentences[:2]
    padding = None if padding is None else padding.contiguous()
    return _attention(
        q, k, v, mask, padding, *starts, seed_for(dropout_p, seed, q.device),
        float(dropout_p), causal, float(scale), heads, batch_axis,
    )[0]  # fmt: skip
