"""The encoder, decoder and Transformer drop-ins."""

from typing import Any

from torch import Tensor, nn

from ..ops import routing
from . import skipping
from .layers import MEMORY_MASKS, TARGET_MASKS, adopt_children, torchs_signature
from .masks import batch_and_length, read_masks
from .packing import Packing, run_packed
from .stacks import adopt_layers, run_decoder, run_encoder

SOURCE_MASKS = ("mask", "src_key_padding_mask")


@torchs_signature
class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder` on the fused kernels. It never makes nested tensors."""

    _skip_padding = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt_layers(self)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
        *,
        _padding_is_read: bool = False,
    ) -> Tensor:
        if src.is_nested:
            return super().forward(src, mask, src_key_padding_mask, is_causal)
        padding, first = src_key_padding_mask, self.layers[0].self_attn.batch_first
        masks = read_masks(mask, padding, is_causal, src, src, first, SOURCE_MASKS)
        if _padding_is_read:
            routing.note("packing", "padded", "the decoder attends to the source's padding")
        skip = self._skip_padding and not _padding_is_read
        plans = skipping.plan(self, masks, [(src, padding)], first, skip)
        if plans is None:
            out = run_encoder(self, src, masks)
            return skipping.zero_padding(out, padding, first) if skip else out
        causal = masks.visibility.causal or mask is not None

        def encode(x: Tensor, own: Packing) -> Tensor:
            return run_encoder(self, x, own.seeing(own, causal))

        return plans[0].unpack(run_packed((self,), causal, encode, [src], plans))


@torchs_signature
class TransformerDecoder(nn.TransformerDecoder):
    """`torch.nn.TransformerDecoder` on the fused kernels."""

    _skip_padding = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt_layers(self)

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
        masks = read_masks(tgt_mask, padding, tgt_is_causal, tgt, tgt, first, TARGET_MASKS)
        cross = read_masks(
            memory_mask, memory_key_padding_mask, memory_is_causal, tgt, memory, first, MEMORY_MASKS
        )
        inputs = [(tgt, padding), (memory, memory_key_padding_mask)]
        plans = skipping.plan(self, masks, inputs, first, self._skip_padding, cross)
        if plans is None:
            out = run_decoder(self, tgt, memory, masks, cross)
            return skipping.zero_padding(out, padding, first) if self._skip_padding else out
        causal = masks.visibility.causal or tgt_mask is not None

        def decode(x: Tensor, memory: Tensor, own: Packing, source: Packing) -> Tensor:
            return run_decoder(self, x, memory, own.seeing(own, causal), own.seeing(source))

        return plans[0].unpack(run_packed((self,), causal, decode, [tgt, memory], plans))


@torchs_signature
class Transformer(nn.Transformer):
    """`torch.nn.Transformer` on the fused kernels. A custom encoder or decoder is left as it is."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given = {id(value) for value in (*args, *kwargs.values())}
        for stack, cls in ((self.encoder, TransformerEncoder), (self.decoder, TransformerDecoder)):
            if id(stack) not in given:
                stack.__class__ = cls
                adopt_layers(stack)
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
        skips = isinstance(self.encoder, TransformerEncoder) and self.encoder._skip_padding
        if skips and skipping.decoder_reads_padding(src_key_padding_mask, memory_key_padding_mask):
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
