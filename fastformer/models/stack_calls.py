"""Any encoder or decoder as a spec: torch.nn's kind, the classic blocks, or any callable."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import nn as drop_ins
from ..engine.context import Context
from ..engine.fusable import is_fusable
from ..engine.layout import Layout
from ..engine.spec import Called, Layer, StackSpec
from ..nn import stacks
from ..nn.masks import MEMORY, TARGET, Masks
from . import blocks

_TORCH = (nn.TransformerEncoder, nn.TransformerDecoder)


def batch_first(stack: Any) -> bool:
    return not isinstance(stack, _TORCH) or stack.layers[0].self_attn.batch_first


def called_attention(spec: StackSpec) -> str | None:
    """Why an attention may run outside the engine, on masks in its own form, if one may."""
    for layer in spec.layers:
        if not layer.sublayers or any(isinstance(one.branch, Called) for one in layer.sublayers):
            return layer.padded_reason
    return None


def describe(stack: Any) -> StackSpec:
    """A stack with anything in it that needs the caller's masks is one layer, which is called."""
    reason: str | None = "the encoder or decoder is custom or has hooks, and expects padded tensors"
    spec = None
    if is_fusable(stack, drop_ins.TransformerEncoder, drop_ins.TransformerDecoder, *_TORCH):
        spec = stacks.describe_stack(stack)
    elif is_fusable(stack, blocks.Encoder, blocks.Decoder):
        spec = blocks.describe_stack(stack)
    if spec is not None and (reason := called_attention(spec)) is None:
        return spec
    return StackSpec(
        stack, (Layer((), None, reason, partial(_call, stack), None, stack),), None, reason
    )


def _future(length: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1)


def _classic_mask(layout: Layout, device: torch.device) -> Tensor:
    """(batch, 1 or queries, keys), where True keeps."""
    mask, padding, causal, *_ = layout.keys
    if mask is not None:
        return mask[:, 0]
    assert padding is not None
    return ~(padding[:, None] | _future(layout.length, device) if causal else padding[:, None])


def _torch_masks(stack: Any, layout: Layout, device: torch.device) -> Masks:
    mask, padding, causal, *_ = layout.keys
    if mask is None:
        return Masks(_future(layout.length, device) if causal else None, padding, causal)
    heads = stack.layers[0].self_attn.num_heads
    return Masks(~mask[:, 0].expand(layout.sequences, -1, -1).repeat_interleave(heads, 0))


def _call(stack: Any, x: Tensor, context: Context) -> Tensor:
    own, memory, device = context.layout, context.memory, x.device
    if not isinstance(stack, _TORCH):
        if memory is None:
            return stack(x, _classic_mask(own, device))
        return stack(x, memory.x, _classic_mask(memory.layout, device), _classic_mask(own, device))
    masks = _torch_masks(stack, own, device)
    if memory is None:
        return stack(x, *masks)
    cross = _torch_masks(stack, memory.layout, device)
    return stack(x, memory.x, **masks.keywords(TARGET, x), **cross.keywords(MEMORY, x))
