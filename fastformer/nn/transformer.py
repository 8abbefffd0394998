"""The encoder, decoder and Transformer drop-ins."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import routing
from .attention import has_extra_keys, plain_attention
from .children import plain
from .layers import (
    MEMORY_MASKS,
    TARGET_MASKS,
    TransformerDecoderLayer,
    TransformerEncoderLayer,
    adopt_children,
    decoder_sublayers,
    encoder_sublayers,
    keeps_blocks,
)
from .masks import Masks, batch_and_length, read_masks, says_causal
from .packing import Packing, packing_obstacle, plan_packing
from .sublayers import Sublayer, run

_LAYERS = {
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
}


def _adopt_layers(stack: Any) -> None:
    for layer in stack.layers:
        if type(layer) in _LAYERS:
            layer.__class__ = _LAYERS[type(layer)]
            adopt_children(layer)


def plain_layer(layer: nn.Module) -> bool:
    return plain(layer, TransformerEncoderLayer, TransformerDecoderLayer) and keeps_blocks(layer)


def _run_layers(
    stack: Any, x: Tensor, sublayers: Callable[[Any], list[Sublayer]], call: Callable[..., Tensor]
) -> Tensor:
    """Neighbouring plain layers run as one list of sublayers, and any other layer is called."""
    pending: list[Sublayer] = []
    for layer in stack.layers:
        if plain_layer(layer):
            pending += sublayers(layer)
        else:
            x, pending = call(layer, run(pending, x, stack.training)), []
    return run(pending, x, stack.training, stack.norm)


def _unpackable(stack: Any, x: Tensor, own: Masks, cross: Masks | None = None) -> str | None:
    """Why a stack that skips padding has to compute it this time."""
    if reason := packing_obstacle(x):
        return reason
    if x.dim() == 2:
        return "the input is unbatched"
    for layer in stack.layers:
        names = ("self_attn",) if cross is None else ("self_attn", "multihead_attn")
        if not plain_layer(layer) or not all(plain_attention(getattr(layer, n)) for n in names):
            return "a layer or its attention is custom or has hooks, and expects padded tensors"
        if any(has_extra_keys(getattr(layer, name)) for name in names):
            return "add_bias_kv or add_zero_attn is set"
    if cross is not None and (cross.attn_mask is not None or cross.is_causal):
        return "there is a memory_mask"
    mask = own.attn_mask
    if mask is not None and (mask.requires_grad or not (own.is_causal or says_causal(mask))):
        return "the attention mask is not the causal one"
    return None


def _padded(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask.isneginf()


def _plan(mask: Tensor | None, x: Tensor, batch_first: bool) -> Packing | None:
    """None for a float mask that does more than hide keys."""
    if mask is None:
        real = torch.ones(batch_and_length("x", x, batch_first), dtype=torch.bool, device="cpu")
    else:
        mask = mask.cpu()
        real = ~_padded(mask)
        if mask.is_floating_point() and (mask.requires_grad or mask[real].any()):
            return None
    return plan_packing(real, x.device, batch_first)


def _zero_padding(x: Tensor, mask: Tensor, batch_first: bool, reason: str | None) -> Tensor:
    routing.note("packing", "padded", reason or "a float padding mask is not just 0 and -inf")
    padded = _padded(mask).to(x.device)
    return x.masked_fill((padded if batch_first or x.dim() == 2 else padded.T)[..., None], 0)


def _packed(queries: Packing, keys: Packing, causal: bool) -> Masks:
    return Masks(None, None, causal, queries.seeing(keys, causal))


class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder` on the fused kernels. It never makes nested tensors."""

    skip_padding = False

    @wraps(nn.TransformerEncoder.__init__, assigned=())
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _adopt_layers(self)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
        *,
        _padding_is_read: bool = False,
    ) -> Tensor:
        if src.is_nested or not self.layers:
            return super().forward(src, mask, src_key_padding_mask, is_causal)
        padding, first = src_key_padding_mask, self.layers[0].self_attn.batch_first
        masks = read_masks(
            mask, padding, is_causal, src, src, first, ("mask", "src_key_padding_mask")
        )

        def encode(x: Tensor, masks: Masks) -> Tensor:
            def call(layer: nn.Module, x: Tensor) -> Tensor:
                hints = {
                    "src_key_padding_mask": masks.key_padding_mask,
                    "is_causal": masks.is_causal,
                }
                return layer(x, src_mask=mask if mask is None else mask.to(x.device), **hints)

            return _run_layers(self, x, lambda layer: encoder_sublayers(layer, masks), call)

        if not self.skip_padding or padding is None:
            return encode(src, masks)
        if _padding_is_read:
            routing.note("packing", "padded", "the decoder attends to the source's padding")
            return encode(src, masks)
        reason = _unpackable(self, src, masks)
        if reason is not None or (plan := _plan(padding, src, first)) is None:
            return _zero_padding(encode(src, masks), padding, first, reason)
        routing.note("packing", "packed")
        causal = masks.is_causal or mask is not None
        return plan.unpack(encode(plan.pack(src), _packed(plan, plan, causal)))


class TransformerDecoder(nn.TransformerDecoder):
    """`torch.nn.TransformerDecoder` on the fused kernels."""

    skip_padding = False

    @wraps(nn.TransformerDecoder.__init__, assigned=())
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _adopt_layers(self)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        padding, first = tgt_key_padding_mask, self.layers[0].self_attn.batch_first
        own = read_masks(tgt_mask, padding, tgt_is_causal, tgt, tgt, first, TARGET_MASKS)
        cross = read_masks(
            memory_mask, memory_key_padding_mask, memory_is_causal, tgt, memory, first, MEMORY_MASKS
        )

        def decode(x: Tensor, memory: Tensor, own: Masks, cross: Masks) -> Tensor:
            def call(layer: nn.Module, x: Tensor) -> Tensor:
                masks = (tgt_mask, memory_mask, own.key_padding_mask, cross.key_padding_mask)
                names = (TARGET_MASKS[0], MEMORY_MASKS[0], TARGET_MASKS[1], MEMORY_MASKS[1])
                moved = {n: m if m is None else m.to(x.device) for n, m in zip(names, masks)}
                hints = {"tgt_is_causal": own.is_causal, "memory_is_causal": memory_is_causal}
                return layer(x, memory, **moved, **hints)

            return _run_layers(
                self, x, lambda one: decoder_sublayers(one, own, memory, cross), call
            )

        if not self.skip_padding or padding is None:
            return decode(tgt, memory, own, cross)
        reason = _unpackable(self, tgt, own, cross)
        if (
            reason is not None
            or (plan := _plan(padding, tgt, first)) is None
            or (source := _plan(memory_key_padding_mask, memory, first)) is None
        ):
            return _zero_padding(decode(tgt, memory, own, cross), padding, first, reason)
        routing.note("packing", "packed")
        own = _packed(plan, plan, own.is_causal or tgt_mask is not None)
        return plan.unpack(
            decode(plan.pack(tgt), source.pack(memory), own, _packed(plan, source, False))
        )


def _reads_padding(src_padding: Tensor | None, memory_padding: Tensor | None) -> bool:
    """Whether the decoder may attend to a position that the encoder's mask calls padding."""
    if src_padding is None or src_padding is memory_padding:
        return False
    if memory_padding is None or src_padding.shape != memory_padding.shape:
        return True
    if packing_obstacle(src_padding):
        return True
    return bool((_padded(src_padding).cpu() & ~_padded(memory_padding).cpu()).any())


class Transformer(nn.Transformer):
    """`torch.nn.Transformer` on the fused kernels. A custom encoder or decoder is left as it is."""

    @wraps(nn.Transformer.__init__, assigned=())
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given = {id(value) for value in (*args, *kwargs.values())}
        for stack, cls in ((self.encoder, TransformerEncoder), (self.decoder, TransformerDecoder)):
            if id(stack) not in given:
                stack.__class__ = cls
                _adopt_layers(stack)
                adopt_children(stack)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        first = self.batch_first
        batches = batch_and_length("src", src, first)[0], batch_and_length("tgt", tgt, first)[0]
        if batches[0] != batches[1] or not src.shape[-1] == tgt.shape[-1] == self.d_model:
            raise RuntimeError(
                f"src {tuple(src.shape)} and tgt {tuple(tgt.shape)} must have one batch size "
                f"(batch_first={first}) and the width d_model={self.d_model}"
            )
        options: dict[str, Any] = {"src_key_padding_mask": src_key_padding_mask}
        skips = isinstance(self.encoder, TransformerEncoder) and self.encoder.skip_padding
        if skips and _reads_padding(src_key_padding_mask, memory_key_padding_mask):
            options["_padding_is_read"] = True
        return self.decoder(
            tgt,
            self.encoder(src, mask=src_mask, is_causal=src_is_causal, **options),
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )
