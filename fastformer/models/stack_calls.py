"""Any encoder or decoder as a spec: torch.nn's kind, the classic blocks, or any callable."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from .. import nn as drop_ins
from ..engine import fusable
from ..engine.context import Context
from ..engine.fusable import is_fusable
from ..engine.layout import Layout
from ..engine.spec import Called, Layer, StackSpec
from ..engine.stack import Stack, prepare, unguarded
from ..nn import stacks
from ..nn.masks import MEMORY, TARGET, Masks
from . import blocks

_TORCH = (nn.TransformerEncoder, nn.TransformerDecoder)
_CLASSIC = (blocks.Encoder, blocks.Decoder)
_NO_MODULE = nn.Module()  # stands for a stack that is a plain function


def batch_first(stack: object) -> bool:
    return not isinstance(stack, _TORCH) or stacks.is_batch_first(stack)


def called_attention(spec: StackSpec) -> str | None:
    """Why an attention may run outside the engine, on masks in its own form, if one may."""
    for layer in spec.layers:
        if not layer.sublayers or any(isinstance(one.branch, Called) for one in layer.sublayers):
            return layer.padded_reason
    return None


def as_stack(given: Callable[..., Tensor]) -> Stack:
    """A stack with anything in it that needs the caller's masks is one layer, which is called."""
    reason: str | None = "the encoder or decoder is custom or has hooks, and expects padded tensors"
    stack = None
    torchs = (drop_ins.TransformerEncoder, drop_ins.TransformerDecoder, *_TORCH)
    if isinstance(given, _TORCH) and is_fusable(given, *torchs):
        stack = prepare(given, stacks.describe_stack)
    elif isinstance(given, _CLASSIC) and is_fusable(given, *_CLASSIC):
        stack = prepare(given, blocks.describe_stack)
    if stack is not None and (reason := called_attention(stack.spec)) is None:
        return stack
    module = given if isinstance(given, nn.Module) else _NO_MODULE
    layer = Layer((), reason, Called(partial(_call, given), module, reason or ""))
    return unguarded(module, fusable.stack([layer]))


def _future(length: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1)


def _classic_mask(layout: Layout, device: torch.device) -> Tensor:
    """(batch, 1 or queries, keys), where True keeps."""
    mask, padding, causal, *_ = layout.keys
    if mask is not None:
        return mask[:, 0]
    assert padding is not None
    return ~(padding[:, None] | _future(layout.length, device) if causal else padding[:, None])


def _torch_masks(stack: stacks.TorchStack, layout: Layout, device: torch.device) -> Masks:
    mask, padding, causal, *_ = layout.keys
    if mask is None:
        return Masks(_future(layout.length, device) if causal else None, padding, causal)
    heads = stack.layers[0].self_attn.num_heads
    return Masks(~mask[:, 0].expand(layout.sequences, -1, -1).repeat_interleave(heads, 0))


def _call(stack: Callable[..., Tensor], x: Tensor, context: Context) -> Tensor:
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
