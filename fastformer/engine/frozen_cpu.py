"""Running steps on the CPU's laid-out weights. At batch 1 each op that is saved shows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import routing
from ..ops.attention import Visibility
from ..ops.cpu_attention import SequenceAttention
from ..reference import layer_norm
from ..reference.activation import FUNCTIONS
from .context import Context
from .spec import Attention
from .steps import Step
from .stepwise import attend_heads, with_positions

# The feed-forward takes so many at a time, so that its wide tensors stay in the cache.
_BLOCK_ROWS = 256
# Within a call, which keys a query sees depends on an attention's `cross` and `window` alone.
_Shared = dict[tuple[bool, int | None], SequenceAttention | None]


def _by_sequence(
    keys: Visibility, x: Tensor, source: Tensor, context: Context
) -> SequenceAttention | None:
    """None if a mask has to be applied, or the attention weights are wanted."""
    if context.maps is not None or keys.padding is not None:
        return None
    if keys.sequences is not None:
        lengths = [starts.diff().tolist() for starts in keys.sequences[:2]]
    elif context.layout.sequences == 1 and keys.mask is None:
        lengths = [[x.shape[:-1].numel()], [source.shape[:-1].numel()]]
    else:
        return None
    return SequenceAttention(lengths[0], lengths[1], keys.causal, keys.distances, keys.window)


def _attend(part: Any, x: Tensor, context: Context, shared: _Shared) -> Tensor:
    if context.cache is not None:
        return context.cache.attend(part, x)
    layout, source = context.layout, context.source(x, part.cross)
    q, kv = part.inputs[0](x), part.inputs[1](source) if part.cross else None
    (q, kv, _), keys = with_positions(part, (q, kv, None), context.keys(part.cross), layout)
    if (kind := (part.cross, part.window)) not in shared:
        shared[kind] = _by_sequence(keys, x, source, context)
    if (by_sequence := shared[kind]) is None or (part.scale is not None and part.scale <= 0):
        return attend_heads(part, (q, kv, None), keys, layout.batch_first, context.maps)
    return by_sequence(q, kv, part.heads, part.scale)


def _add(step: Any, inner: Tensor, residual: Tensor) -> Tensor:
    if step.scale is None:
        return step.branch.out(inner, None, residual)
    return torch.addcmul(residual, step.branch.out(inner), step.scale)


def _feed_forward(step: Any, x: Tensor, residual: Tensor) -> Tensor:
    if x.numel() > _BLOCK_ROWS * x.shape[-1]:
        blocks = (t.flatten(0, -2).split(_BLOCK_ROWS) for t in (x, residual))
        return torch.cat([_feed_forward(step, *pair) for pair in zip(*blocks)]).view(x.shape)
    part = step.branch
    if part.holds_gate:
        up, gate = part.up(x).chunk(2, -1)
        hidden = FUNCTIONS[part.activation](up).mul_(gate)
    else:
        hidden = part.up(x, part.activation)
    return _add(step, hidden if part.out_dtype is None else hidden.to(part.out_dtype), residual)


def _note(part: Any) -> None:
    """`explain` finds the module through this frame's first argument."""
    op = "attention" if type(part) is Attention else "feed_forward"
    routing.note(op, "frozen", f"products by {part.out.library}")


def run(steps: Sequence[Step], x: Tensor, context: Context) -> Tensor:
    hidden = residual = x
    shared: _Shared = {}
    for step in steps:
        branch: Any = step.branch
        norm: Any = step.norm
        if branch is not None:
            if routing.observers:
                _note(branch)
            if type(branch) is not Attention:
                residual = _feed_forward(step, hidden, residual)
            elif step.rows is None:
                residual = _add(step, _attend(branch, hidden, context, shared), residual)
            else:
                both = _attend(branch, hidden, context, shared), residual
                residual = _add(step, *(t.flatten(0, -2).index_select(0, step.rows) for t in both))
            if step.clamp is not None:
                residual = step.clamp(residual)
        hidden = residual
        if norm is not None and norm.rms:
            hidden = layer_norm.rms_normalize(residual, norm.weight, norm.eps)
        elif norm is not None:
            hidden = layer_norm.normalize(residual, norm.weight, norm.bias, norm.eps)
        if not step.pre_norm:
            residual = hidden
    return residual
