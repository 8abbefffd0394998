"""Describing and running a torch.nn encoder or decoder."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..compat import FSDP_HOOKS, has_hooks
from ..engine import fusable
from ..engine.context import Context
from ..engine.layout import Batch
from ..engine.run import hooked_layer, run_padded
from ..engine.spec import Layer, StackSpec
from .layers import (
    TransformerDecoderLayer,
    TransformerEncoderLayer,
    adopt_children,
    describe_layer,
    keeps_blocks,
)
from .masks import MEMORY, NO_MASKS, SOURCE, TARGET, Masks

_LAYERS: dict[type, type[nn.Module]] = {
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
}


def adopt_layers(stack: Any) -> None:
    for layer in stack.layers:
        if type(layer) in _LAYERS:
            layer.__class__ = _LAYERS[type(layer)]
            adopt_children(layer)


def _call_layer(
    layer: Any, masks: Masks, memory_masks: Masks, x: Tensor, context: Context
) -> Tensor:
    if context.memory is None:
        return layer(x, **masks.keywords(SOURCE, x, floats=True))
    return layer(
        x, context.memory.x, **masks.keywords(TARGET, x), **memory_masks.keywords(MEMORY, x)
    )


def _layer(layer: Any, masks: Masks, memory_masks: Masks, batch_first: bool) -> Layer:
    ours = fusable.has_forward_of(layer, TransformerEncoderLayer, TransformerDecoderLayer)
    stock = not ours and fusable.has_forward_of(layer, *_LAYERS)
    if (ours or stock) and keeps_blocks(layer) and not has_hooks(layer, FSDP_HOOKS if ours else ()):
        described = describe_layer(layer, masks, memory_masks, batch_first)
        if not has_hooks(layer):
            return described
        if described.padded_reason is None:
            return hooked_layer(layer, described)
    return fusable.called_layer(layer, partial(_call_layer, layer, masks, memory_masks))


def describe_stack(
    stack: Any, masks: Masks = NO_MASKS, memory_masks: Masks = NO_MASKS
) -> StackSpec:
    """The masks are for whatever has to be called."""
    first = stack.layers[0].self_attn.batch_first
    layers = [_layer(layer, masks, memory_masks, first) for layer in stack.layers]
    spec = fusable.stack(stack, layers, stack.norm)
    if (
        spec.padded_reason is not None
        and (hinted := masks.with_hint()).is_causal != masks.is_causal
    ):
        return describe_stack(stack, hinted, memory_masks)
    return spec


def run(
    spec: StackSpec, x: Tensor, batches: Sequence[Batch], skip: bool, memory: Tensor | None = None
) -> Tensor:
    """Without `skip` the caller reads the padding of `x`. No one reads the memory's."""
    batches = [batches[0]._replace(read=not skip), *[b._replace(read=False) for b in batches[1:]]]
    return run_padded(spec, x, batches, memory, skip)
