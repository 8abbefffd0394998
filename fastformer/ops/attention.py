"""The attention op that the public functions and all modules share.

It takes either (batch, heads, rows, dim) tensors, or projections as they come out of a Linear, with
the heads side by side in the last axis. There `k=None` means that `q` holds Q, K and V, and
`v=None` that `k` holds K and V. Gradients come back in the same form, so no copy or view stands
between the kernels and the projections' matmuls.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..reference import attention as reference
from ..reference import packed_attention
from ..reference.visibility import PackedSequences as PackedSequences
from ..reference.visibility import Visibility
from . import hand_offs, routing, turing
from .arguments import autocast, check_rate, seed_for
from .library import Context, Gradients, define, trains

MAX_HEAD_DIM = 256
MAX_REACH = 1024  # the gradient of a bias by distance is summed in registers
MAX_WINDOW = 2**30  # wider than any sequence, and a position plus this still fits an int32


class _Settings(NamedTuple):
    shared: tuple[float, bool, float, int, int]  # the arguments from dropout_p to batch_axis
    window: int | None
    mask_shape: torch.Size | None  # None unless the mask trains
    distances_train: bool


_Context = Context[tuple[Tensor | None, ...], _Settings]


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
    q: Tensor, k: Tensor | None, v: Tensor | None, heads: int, batch_axis: int, kv_heads: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """By default, K and V have as many heads as Q."""
    kv_heads = kv_heads or heads
    if k is None:
        counts = [heads, kv_heads, kv_heads]
        q, k, v = split_heads(q, sum(counts), batch_axis).split_with_sizes(counts, 1)
        return q, k, v
    q = split_heads(q, heads, batch_axis)
    if v is None:
        k, v = split_heads(k, 2 * kv_heads, batch_axis).chunk(2, 1)
        return q, k, v
    return q, split_heads(k, kv_heads, batch_axis), split_heads(v, kv_heads, batch_axis)


def mask_strides(mask: Tensor | None, heads: int) -> tuple[int, ...] | None:
    """Of a mask that is broadcast to the scores."""
    if mask is None:
        return None
    check_mask_heads(mask, heads)
    strides = [0 if size == 1 else stride for size, stride in zip(mask.shape, mask.stride())]
    return (0,) * (4 - mask.dim()) + tuple(strides)


def check_mask_heads(mask: Tensor | None, heads: int) -> None:
    if mask is not None and mask.dim() == 4 and mask.shape[1] not in (1, heads):
        raise ValueError(f"a 3-D attention mask has {mask.shape[1]} heads, expected {heads}")


def reach_of(distances: Tensor | None) -> int:
    return 0 if distances is None else distances.shape[1] // 2


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    starts: Tensor | None,
    dropout_p: float,
    scale: float,
) -> "kernels.attention.Problem":
    return kernels.attention.Problem(
        device=q.device,
        dtype=q.dtype,
        q_shape=q.shape,
        v_shape=v.shape,
        strides=(q.stride(), k.stride(), v.stride()),
        sequences=None if starts is None else len(starts) - 1,
        padding_stride=0 if seen.padding is None else seen.padding.stride(0),
        mask_strides=mask_strides(seen.mask, q.shape[1]),
        dropout_p=dropout_p,
        causal=seen.causal,
        scale=scale,
        reach=reach_of(seen.distances),
        window=seen.window,
    )


def forward(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float,
    heads: int,
    batch_axis: int,
    distances: Tensor | None = None,
    window: int | None = None,
    launch: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the softmax statistics that backward needs."""
    inputs = split_inputs(q, k, v, heads, batch_axis)
    batch, query_heads, rows, _ = inputs[0].shape
    if heads:
        out = q.new_empty((*q.shape[:-1], heads * inputs[2].shape[3]))
    else:
        # Like torch, follow the queries' memory order, which makes merging the heads a view.
        order = (0, 2, 1, 3) if q.stride(1) < q.stride(2) else (0, 1, 2, 3)
        shape = (batch, query_heads, rows, inputs[2].shape[3])
        out = torch.empty_permuted(shape, order, dtype=q.dtype, device=q.device)
    stats = q.new_empty((batch, query_heads, 2, rows), dtype=torch.float32)
    if launch:
        seen = Visibility(mask, padding, causal, None, distances, window)
        problem = _problem(*inputs, seen, query_starts, dropout_p, scale)
        run = kernels.attention.forward_launch(
            problem, split_heads(out, heads, batch_axis).stride()
        )
        run(out, stats, *inputs, query_starts, key_starts, padding, mask, seed, distances)
    return out, stats


def backward(
    d_out: Tensor,
    out: Tensor,
    stats: Tensor,
    mask_grad: bool,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float,
    heads: int,
    batch_axis: int,
    distances: Tensor | None = None,
    window: int | None = None,
    launch: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the gradients of `q`, `k` and `v`, and the mask's before any sum over broadcasts.

    With `distances`, `mask_grad` and the last result are about those, and the mask does not train.
    """
    inputs = split_inputs(q, k, v, heads, batch_axis)
    dq, (dk, dv) = torch.empty_like(q), (x if x is None else torch.empty_like(x) for x in (k, v))
    d_mask = d_distances = sums = None
    if mask_grad and distances is not None:
        d_distances = torch.empty_like(distances)
    elif mask_grad and mask is not None:
        d_mask = mask.new_zeros((*inputs[0].shape[:3], inputs[1].shape[2]))
    if launch:
        seen = Visibility(mask, padding, causal, None, distances, window)
        problem = _problem(*inputs, seen, query_starts, dropout_p, scale)
        out, d_out = split_heads(out, heads, batch_axis), split_heads(d_out, heads, batch_axis)
        grads = split_inputs(dq, dk, dv, heads, batch_axis)
        strides = [x.stride() for x in (out, d_out, *grads)]
        # By address, since a compiled graph may pass one buffer as two tensors.
        same = len({x if x is None else x.data_ptr() for x in (query_starts, key_starts)}) == 1
        run = kernels.attention.backward_launches(problem._replace(same_tokens=same), *strides)
        masks = (query_starts, key_starts, padding, mask, seed, distances)
        if d_distances is not None:
            sums = run.distance_sums(d_distances, len(out))
        run(*grads, d_mask, sums, out, stats, d_out, *inputs, *masks)
        if sums is not None:
            torch.sum(sums, (0, 2), out=d_distances)
    return dq, dk, dv, d_mask if distances is None else d_distances


def _save(
    ctx: _Context,
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float,
    heads: int,
    batch_axis: int,
    distances: Tensor | None,
    window: int | None,
) -> None:
    out, stats = outputs
    masks = (mask, padding, query_starts, key_starts)
    ctx.save_for_backward(out, stats, distances, q, k, v, *masks, seed)
    mask_shape = mask.shape if mask is not None and mask.requires_grad else None
    shared = (dropout_p, causal, scale, heads, batch_axis)
    ctx.settings = _Settings(shared, window, mask_shape, trains(distances))
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)


def _gradients(ctx: _Context, d_out: Tensor | None, _: None) -> Gradients:
    if d_out is None:
        return {}
    out, stats, distances, *inputs = ctx.saved_tensors
    shared, window, mask_shape, distances_train = ctx.settings
    wanted = mask_shape is not None or distances_train
    dq, dk, dv, d_added = _backward_op(
        d_out, out, stats, wanted, *inputs, *shared, distances, window
    )
    if mask_shape is None or d_added is None:
        return {"q": dq, "k": dk, "v": dv, "distances": d_added}
    return {"q": dq, "k": dk, "v": dv, "mask": d_added.sum_to_size(mask_shape)}


_INPUTS = (
    "Tensor q, Tensor? k, Tensor? v, Tensor? mask, Tensor? padding, Tensor? query_starts, "
    "Tensor? key_starts, Tensor? seed, float dropout_p, bool causal, float scale, "
    "int heads, int batch_axis, Tensor? distances=None, int? window=None"
)
_forward_op = define(f"attention({_INPUTS}) -> (Tensor, Tensor)", forward, _save, _gradients)
_backward_op = define(
    f"attention_backward(Tensor d_out, Tensor out, Tensor stats, bool mask_grad, {_INPUTS})"
    " -> (Tensor, Tensor?, Tensor?, Tensor?)",
    backward,
)


def _hand_off_reason(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Why torch's SDPA should take these split heads, which have no mask and no dropout."""
    if q.dtype.itemsize != 2 or (q.shape[1], q.shape[3]) != (v.shape[1], v.shape[3]):
        return None
    learns = torch.is_grad_enabled() and any(map(trains, (q, k, v)))
    rule = hand_offs.for_attention(q.shape[3], min(q.shape[2], k.shape[2]), q, learns)
    return hand_offs.reason(rule) if rule and all(map(_moves_in_vectors, (q, k, v))) else None


def _rule_without_tensor_cores(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    sequences: PackedSequences | None,
    heads: int,
    batch_axis: int,
) -> hand_offs.Rule | None:
    if not (q.is_cuda and turing.is_turing(q.device.index)):
        return None
    q, k, _ = split_inputs(q, k, v, heads, batch_axis)
    length = k.shape[2] if sequences is None else sequences.longest_key
    return hand_offs.without_tensor_cores(q, q.dtype, q.shape[1], q.shape[3], length)


def _moves_in_vectors(x: Tensor) -> bool:
    """Torch's fused kernels need this, and it does not check all of it."""
    *outer, inner = x.stride()
    return inner == 1 and x.data_ptr() % 16 == 0 and not any(stride % 8 for stride in outer)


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
    mask, padding, causal, sequences, distances, window = visibility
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
    elif reach_of(distances) > MAX_REACH:
        limit = f"the bias by distance reaches further than {MAX_REACH}"
    elif distances is not None and trains(mask):
        limit = "a mask that requires a gradient comes with a bias by distance"
    elif rule := _rule_without_tensor_cores(q, k, v, sequences, heads, batch_axis):
        limit = hand_offs.reason(rule)
    elif not dropout_p and visibility.is_plain() and hand_offs.are_open(q):
        limit = _hand_off_reason(*split_inputs(q, k, v, heads, batch_axis))

    if not routing.use_kernel("attention", q, limit):
        fallback = reference.fallback if sequences is None else packed_attention.fallback
        out = fallback(*split_inputs(q, k, v, heads, batch_axis), visibility, scale, dropout_p)
        return merge_heads(out, q.dim() == 3, batch_axis) if heads else out

    starts = (None, None) if sequences is None else sequences[:2]
    padding = None if padding is None else padding.contiguous()
    seed = seed_for(dropout_p, seed, q.device)
    shared = (float(dropout_p), causal, float(scale), heads, batch_axis)
    return _forward_op(q, k, v, mask, padding, *starts, seed, *shared, distances, window)[0]
