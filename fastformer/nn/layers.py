"""The encoder and decoder layer drop-ins. Each only lists its sublayers."""

from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from ..ops import routing
from .attention import MultiheadAttention, attention_branch, plain_attention
from .children import linear_parameters
from .masks import Masks, read_masks
from .normalization import LayerNorm
from .sublayers import Sublayer, feed_forward, run

_Class = TypeVar("_Class", bound=type[Any])


def torchs_signature(cls: _Class) -> _Class:
    """Show the base class's arguments to `inspect`, which `skip_init` and `help` rely on."""
    cls.__init__.__wrapped__ = cls.__bases__[0].__init__  # type: ignore[misc]
    return cls


def adopt_children(module: nn.Module) -> None:
    """Give torch's attention and norms our `forward`. Torch has built them, so they start alike."""
    for child in module.children():
        if type(child) is nn.MultiheadAttention:
            child.__class__ = MultiheadAttention
        elif type(child) is nn.LayerNorm:
            child.__class__ = LayerNorm


def keeps_blocks(layer: nn.Module) -> bool:
    """False for a layer that replaces one of torch's private steps, as subclasses often do."""
    base = (
        nn.TransformerDecoderLayer if hasattr(layer, "_mha_block") else nn.TransformerEncoderLayer
    )
    return all(
        getattr(type(layer), name, None) is getattr(base, name, None) and name not in layer.__dict__
        for name in ("_sa_block", "_mha_block", "_ff_block")
    )


def _attention(
    layer: Any,
    module: Any,
    memory: Tensor | None,
    masks: Masks,
    dropout: nn.Module,
    norm: nn.Module,
) -> Sublayer:
    branch = partial(attention_branch, module, memory, masks)
    return Sublayer(branch, dropout, norm, layer.norm_first, plain_attention(module))


def _feed_forward(layer: Any, dropout: nn.Module, norm: nn.Module) -> Sublayer:
    linear1 = layer.linear1
    branch = partial(feed_forward, linear1, layer.activation, layer.dropout, layer.linear2)
    return Sublayer(branch, dropout, norm, layer.norm_first, linear_parameters(linear1) is not None)


def encoder_sublayers(layer: Any, masks: Masks) -> list[Sublayer]:
    return [
        _attention(layer, layer.self_attn, None, masks, layer.dropout1, layer.norm1),
        _feed_forward(layer, layer.dropout2, layer.norm2),
    ]


def decoder_sublayers(
    layer: Any, masks: Masks, memory: Tensor, memory_masks: Masks
) -> list[Sublayer]:
    return [
        _attention(layer, layer.self_attn, None, masks, layer.dropout1, layer.norm1),
        _attention(layer, layer.multihead_attn, memory, memory_masks, layer.dropout2, layer.norm2),
        _feed_forward(layer, layer.dropout3, layer.norm3),
    ]


def _needs_torch(layer: nn.Module, x: Tensor) -> bool:
    if x.is_nested:
        routing.note("layer", "torch", "the input is a nested tensor")
    elif not keeps_blocks(layer):
        routing.note("layer", "torch", "it replaces _sa_block, _mha_block or _ff_block")
    elif not hasattr(layer.self_attn, "batch_first"):
        routing.note("layer", "torch", "its attention has no batch_first attribute")
    else:
        return False
    return True


@torchs_signature
class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer` on the fused kernels."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt_children(self)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if _needs_torch(self, src):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)
        names, batch_first = ("src_mask", "src_key_padding_mask"), self.self_attn.batch_first
        masks = read_masks(src_mask, src_key_padding_mask, is_causal, src, src, batch_first, names)
        return run(encoder_sublayers(self, masks), src, self.training)


TARGET_MASKS = ("tgt_mask", "tgt_key_padding_mask")
MEMORY_MASKS = ("memory_mask", "memory_key_padding_mask")


@torchs_signature
class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """`torch.nn.TransformerDecoderLayer` on the fused kernels."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt_children(self)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        if _needs_torch(self, tgt):
            return super().forward(
                tgt, memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask,
                tgt_is_causal, memory_is_causal,
            )  # fmt: skip
        first = self.self_attn.batch_first
        own = read_masks(
            tgt_mask, tgt_key_padding_mask, tgt_is_causal, tgt, tgt, first, TARGET_MASKS
        )
        cross = read_masks(
            memory_mask, memory_key_padding_mask, memory_is_causal, tgt, memory, first, MEMORY_MASKS
        )
        return run(decoder_sublayers(self, own, memory, cross), tgt, self.training)
