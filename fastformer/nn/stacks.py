"""Running the layers of a torch.nn encoder or decoder."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .attention import has_extra_keys, plain_attention
from .children import plain
from .layers import (
    TransformerDecoderLayer,
    TransformerEncoderLayer,
    adopt_children,
    decoder_sublayers,
    encoder_sublayers,
    keeps_blocks,
)
from .masks import Masks
from .sublayers import Sublayer, run

_LAYERS: dict[type, type[nn.Module]] = {
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
}


def adopt_layers(stack: Any) -> None:
    for layer in stack.layers:
        if type(layer) in _LAYERS:
            layer.__class__ = _LAYERS[type(layer)]
            adopt_children(layer)


def _plain_layer(layer: nn.Module) -> bool:
    return plain(
        layer, TransformerEncoderLayer, TransformerDecoderLayer, *_LAYERS
    ) and keeps_blocks(layer)


def padded_only(stack: Any) -> str | None:
    """Why the stack's attention must see padded tensors and torch's masks, if it must."""
    for layer in stack.layers:
        if not _plain_layer(layer):
            return "a layer is custom or has hooks, and expects padded tensors"
        for attention in (layer.self_attn, layer._modules.get("multihead_attn", layer.self_attn)):
            if not plain_attention(attention):
                return "an attention module is custom or has hooks, and expects padded tensors"
            if has_extra_keys(attention):
                return "add_bias_kv or add_zero_attn is set"
    return None


def run_layers(
    stack: Any,
    x: Tensor,
    sublayers: Callable[[Any], list[Sublayer] | None],
    call: Callable[[nn.Module, Tensor], Tensor],
) -> Tensor:
    """Neighbouring layers run as one list of sublayers. One that has none to give is called."""
    pending: list[Sublayer] = []
    for layer in stack.layers:
        own = sublayers(layer)
        if own is None:
            x, pending = call(layer, run(pending, x, stack.training)), []
        else:
            pending += own
    return run(pending, x, stack.training, stack.norm)


def run_encoder(stack: Any, x: Tensor, masks: Masks) -> Tensor:
    def sublayers(layer: nn.Module) -> list[Sublayer] | None:
        return encoder_sublayers(layer, masks) if _plain_layer(layer) else None

    def call(layer: nn.Module, x: Tensor) -> Tensor:
        mask, padding, causal = masks.originals(x.device)
        return layer(x, src_mask=mask, src_key_padding_mask=padding, is_causal=causal)

    return run_layers(stack, x, sublayers, call)


def decoder_arguments(own: Masks, cross: Masks, x: Tensor) -> dict[str, Any]:
    """The masks as keyword arguments of torch's decoder and its layers."""
    return {
        f"{side}_{name}": value
        for side, masks in (("tgt", own), ("memory", cross))
        for name, value in zip(("mask", "key_padding_mask", "is_causal"), masks.originals(x.device))
    }


def run_decoder(stack: Any, x: Tensor, memory: Tensor, own: Masks, cross: Masks) -> Tensor:
    def sublayers(layer: nn.Module) -> list[Sublayer] | None:
        return decoder_sublayers(layer, own, memory, cross) if _plain_layer(layer) else None

    def call(layer: nn.Module, x: Tensor) -> Tensor:
        return layer(x, memory, **decoder_arguments(own, cross, x))

    return run_layers(stack, x, sublayers, call)
