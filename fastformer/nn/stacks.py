"""Describing and running a torch.nn encoder or decoder."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from ..compat import FSDP_HOOKS, has_hooks
from ..engine import fusable
from ..engine.context import Context
from ..engine.layout import Batch
from ..engine.run import run_padded
from ..engine.spec import Layer, StackSpec
from ..engine.stack import Stack
from .layers import (
    TransformerDecoderLayer,
    TransformerEncoderLayer,
    adopt_children,
    describe_layer,
    keeps_blocks,
)
from .masks import MEMORY, SOURCE, TARGET, Masks, given_masks

_LAYERS: dict[type, type[nn.Module]] = {
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
}


TorchStack = nn.TransformerEncoder | nn.TransformerDecoder


def adopt_layers(stack: TorchStack) -> None:
    for layer in stack.layers:
        if type(layer) in _LAYERS:
            layer.__class__ = _LAYERS[type(layer)]
            adopt_children(layer)


def is_batch_first(stack: TorchStack) -> bool:
    """As torch's stacks find it out."""
    return stack.layers[0].self_attn.batch_first


def _call_layer(layer: nn.Module, x: Tensor, context: Context) -> Tensor:
    own, cross = given_masks(context)
    if context.memory is None:
        return layer(x, **own.keywords(SOURCE, x, floats=True))
    return layer(x, context.memory.x, **own.keywords(TARGET, x), **cross.keywords(MEMORY, x))


def _layer(layer: nn.Module, batch_first: bool) -> Layer:
    ours = fusable.has_forward_of(layer, TransformerEncoderLayer, TransformerDecoderLayer)
    stock = not ours and fusable.has_forward_of(layer, *_LAYERS)
    if (ours or stock) and keeps_blocks(layer) and not has_hooks(layer, FSDP_HOOKS if ours else ()):
        described = describe_layer(layer, batch_first)
        if not has_hooks(layer):
            return described
        if described.padded_reason is None:
            return fusable.hooked_layer(layer, described)
    return fusable.called_layer(layer, partial(_call_layer, layer))


def describe_stack(stack: TorchStack) -> StackSpec:
    layers = [_layer(layer, is_batch_first(stack)) for layer in stack.layers]
    return fusable.stack(layers, None if stack.norm is None else fusable.norm(stack.norm))


def run(
    stack: Stack,
    x: Tensor,
    batches: Sequence[Batch],
    skip: bool,
    memory: Tensor | None = None,
    masks: tuple[Masks, ...] = (),
) -> Tensor:
    """Without `skip` the caller reads the padding of `x`. No one reads the memory's.

    `masks` are those of self-attention and of cross-attention, for whatever has to be called.
    """
    if masks and stack.spec.padded_reason is not None:
        masks = (masks[0].with_hint(), *masks[1:])
    batches = [batches[0]._replace(read=not skip), *[b._replace(read=False) for b in batches[1:]]]
    return run_padded(stack, x, batches, memory, skip, masks)
