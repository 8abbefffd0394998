"""Running steps on the CPU's laid-out weights. At batch 1 each op that is saved shows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import routing
from ..ops.attention import merge_heads, split_inputs
from ..ops.rotary import rotate
from ..reference import layer_norm
from ..reference.activation import FUNCTIONS
from ..reference.packed_attention import one_by_one
from .context import Context
from .spec import Attention
from .steps import Step
from .stepwise import attend_heads


def _attend(part: Any, x: Tensor, context: Context) -> Tensor:
    if context.cache is not None:
        return context.cache.attend(part, x)
    layout, keys = context.layout, context.keys(part.cross)
    q, kv = part.inputs[0](x), part.inputs[1](context.source(x, True)) if part.cross else None
    if part.rotation is not None and layout.angles is not None:
        q = rotate(q, layout.angles, part.rotation, part.heads)
    if part.window is not None:
        keys = keys._replace(window=part.window)
    plain, packed = keys.is_plain(), keys.sentences is not None and keys.padding is None
    if context.maps is not None or not (plain or packed) or not (part.scale or 1) > 0:
        return attend_heads(part, (q, kv, None), keys, layout.batch_first, context.maps)
    axis = 0 if layout.batch_first else 1
    heads = split_inputs(q, kv, None, part.heads, axis)
    if keys.sentences is None:
        return merge_heads(
            F.scaled_dot_product_attention(*heads, scale=part.scale), x.dim() == 3, axis
        )
    scale = heads[0].shape[-1] ** -0.5 if part.scale is None else part.scale
    return one_by_one(*heads, keys.sentences, keys.causal, scale, keys.distances, keys.window)


def _widen(part: Any, x: Tensor) -> Tensor:
    if part.holds_gate:
        up, gate = part.up(x).chunk(2, -1)
        hidden = FUNCTIONS[part.activation](up).mul_(gate)
    else:
        hidden = part.up(x, part.activation)
    return hidden if part.out_dtype is None else hidden.to(part.out_dtype)


def _note(part: Any) -> None:
    """`explain` finds the module through this frame's first argument."""
    op = "attention" if type(part) is Attention else "feed_forward"
    routing.note(op, "frozen", f"products by {part.out.library}")


def run(steps: Sequence[Step], x: Tensor, context: Context) -> Tensor:
    hidden = residual = x
    for step in steps:
        branch: Any = step.branch
        norm: Any = step.norm
        if branch is not None:
            if routing.observers:
                _note(branch)
            attends = type(branch) is Attention
            inner = _attend(branch, hidden, context) if attends else _widen(branch, hidden)
            if step.rows is not None:
                inner, residual = (
                    t.flatten(0, -2).index_select(0, step.rows) for t in (inner, residual)
                )
            if step.scale is None:
                residual = branch.out(inner, None, residual)
            else:
                residual = torch.addcmul(residual, branch.out(inner), step.scale)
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
