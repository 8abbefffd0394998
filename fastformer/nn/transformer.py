"""The encoder, decoder and Transformer drop-ins."""

from typing import Any

from torch import Tensor, nn

from ..engine import old_pickles
from ..engine.fusable import is_fusable
from ..engine.layout import hidden_by
from ..engine.packing import may_pack, read_on_host
from ..engine.stack import Stacks, prepare
from ..engine.state import state_of, warn_of_padding
from ..ops import routing
from ..ops.host import download, read_obstacle
from .drop_in import drop_in
from .layers import adopt_children
from .masks import MEMORY, TARGET, Masks, batch_and_length, describe_batch
from .stacks import TorchStack, adopt_layers, describe_stack, is_batch_first, run

_SOURCE = ("mask", "src_key_padding_mask")


def _reads_padding(src_padding: Tensor | None, memory_padding: Tensor | None) -> bool:
    """Whether the decoder may attend to a position that the encoder's mask calls padding."""
    if src_padding is None or src_padding is memory_padding:
        return False
    if memory_padding is None or src_padding.shape != memory_padding.shape:
        return True
    if read_obstacle(src_padding):
        return True
    source, memory = map(hidden_by, download(src_padding, memory_padding))
    return bool((source & ~memory).any())


def _note_read_padding(encoder: nn.Module) -> None:
    reason = "the decoder attends to the source's padding"
    routing.note("packing", "padded", reason, encoder)
    warn_of_padding(state_of(encoder), reason)


def _skips(stack: nn.Module) -> bool:
    return state_of(stack).options.skip_padding


@drop_in
class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder` on the fused kernels. It never makes nested tensors."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt_layers(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        old_pickles.upgrade(self)

    def _stacks(self) -> Stacks:
        return {self: lambda: prepare(self, describe_stack)}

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
        masks = Masks(mask, src_key_padding_mask, is_causal)
        batch = describe_batch(masks, _SOURCE, src, src, is_batch_first(self))
        if _padding_is_read:
            _note_read_padding(self)
        skip = _skips(self) and not _padding_is_read
        return run(prepare(self, describe_stack), src, [batch], skip, masks=(masks,))


@drop_in
class TransformerDecoder(nn.TransformerDecoder):
    """`torch.nn.TransformerDecoder` on the fused kernels."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt_layers(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        old_pickles.upgrade(self)

    def _stacks(self) -> Stacks:
        return {self: lambda: prepare(self, describe_stack)}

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
        masks = Masks(tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        memory_masks = Masks(memory_mask, memory_key_padding_mask, memory_is_causal)
        first = is_batch_first(self)
        batches = [
            describe_batch(masks, TARGET, tgt, tgt, first),
            describe_batch(memory_masks, MEMORY, tgt, memory, first),
        ]
        stack = prepare(self, describe_stack)
        return run(stack, tgt, batches, _skips(self), memory, (masks, memory_masks))


def _run_together(
    encoder: TorchStack,
    decoder: TorchStack,
    src: Tensor,
    tgt: Tensor,
    masks: tuple[Masks, Masks, Masks],
) -> Tensor | None:
    """Both stacks with one wait for the masks. None if they have to be called one by one."""
    if not (is_fusable(encoder, TransformerEncoder) and is_fusable(decoder, TransformerDecoder)):
        return None
    encoding, decoding = prepare(encoder, describe_stack), prepare(decoder, describe_stack)
    if src.is_nested or encoding.spec.padded_reason or decoding.spec.padded_reason:
        return None
    src_first, tgt_first = is_batch_first(encoder), is_batch_first(decoder)
    source = describe_batch(masks[0], _SOURCE, src, src, src_first)
    target = describe_batch(masks[1], TARGET, tgt, tgt, tgt_first)
    memory = describe_batch(masks[2], MEMORY, tgt, src, tgt_first)
    skip = _skips(encoder)
    paddings = masks[0].key_padding_mask, masks[2].key_padding_mask
    if read_obstacle(src) is None:
        # Only the decoder sees the encoder's output, so its padding may be skipped unasked.
        skip = skip or memory.padding is not None
        packs = may_pack(decoding, tgt, [target, memory], _skips(decoder))
        if packs or may_pack(encoding, src, [source], skip):
            source, target, memory = read_on_host([source, target, memory])
            paddings = source.padding, memory.padding
    if skip and _reads_padding(*paddings):
        _note_read_padding(encoder)
        skip = False
    encoded = run(encoding, src, [source], skip)
    return run(decoding, tgt, [target, memory], _skips(decoder), encoded)


@drop_in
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
        masks = (
            Masks(src_mask, src_key_padding_mask, src_is_causal),
            Masks(tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            Masks(memory_mask, memory_key_padding_mask, memory_is_causal),
        )
        if (out := _run_together(self.encoder, self.decoder, src, tgt, masks)) is not None:
            return out
        options: dict[str, object] = {"src_key_padding_mask": src_key_padding_mask}
        skips = isinstance(self.encoder, TransformerEncoder) and _skips(self.encoder)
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
