"""The encoder and decoder layer drop-ins, and their description."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from ..compat import children, overrides_blocks
from ..engine import fusable
from ..engine.context import Context, Memory
from ..engine.layout import padded
from ..engine.run import run_layer
from ..engine.spec import Attention, Called, FeedForward, Layer, Sublayer
from ..ops import routing
from .attention import MultiheadAttention, describe_attention, has_extra_keys
from .drop_in import drop_in
from .masks import ATTENTION, MEMORY, NO_MASKS, SOURCE, TARGET, Masks, describe_batch
from .normalization import LayerNorm

_DROPOUTS, _NORMS = ("dropout1", "dropout2", "dropout3"), ("norm1", "norm2", "norm3")


def adopt_children(module: nn.Module) -> None:
    """Give torch's attention and norms our `forward`. Torch has built them, so they start alike."""
    for child in module.children():
        if type(child) is nn.MultiheadAttention:
            child.__class__ = MultiheadAttention
        elif type(child) is nn.LayerNorm:
            child.__class__ = LayerNorm


def keeps_blocks(layer: nn.Module) -> bool:
    decodes = isinstance(layer, nn.TransformerDecoderLayer)
    base = nn.TransformerDecoderLayer if decodes else nn.TransformerEncoderLayer
    return not overrides_blocks(layer, base)


def _call_attention(
    module: Any, masks: Masks, cross: bool, floats: bool, x: Tensor, context: Context
) -> Tensor:
    extra = isinstance(module, nn.MultiheadAttention) and has_extra_keys(module)
    reason = "add_bias_kv or add_zero_attn is set" if extra else "it is custom or has hooks"
    routing.note("attention", "module", reason)
    source, keywords = context.source(x, cross), masks.keywords(ATTENTION, x, floats)
    return module(x, source, source, need_weights=False, **keywords)[0]


def describe_layer(
    layer: Any, masks: Masks = NO_MASKS, memory_masks: Masks = NO_MASKS, batch_first: Any = None
) -> Layer:
    """An attention that is custom, or whose `batch_first` differs, is called with the masks."""
    parts, first = children(layer), layer.norm_first
    decodes = isinstance(layer, nn.TransformerDecoderLayer)

    def attention(module: Any, masks: Masks, cross: bool) -> Attention | Called:
        fused = fusable.is_fusable(module, MultiheadAttention, nn.MultiheadAttention)
        if fused and not has_extra_keys(module) and batch_first in (None, module.batch_first):
            return describe_attention(module, cross)
        return Called(partial(_call_attention, module, masks, cross, not decodes))

    def child(name: str) -> Any:
        return parts[name] if name in parts and name not in layer.__dict__ else getattr(layer, name)

    branches: list[Any] = [attention(child("self_attn"), masks, False)]
    if decodes:
        branches.append(attention(child("multihead_attn"), memory_masks, True))
    up, out = child("linear1"), fusable.linear(child("linear2"))
    activation, dropout = fusable.activation(layer.activation), fusable.dropout(child("dropout"))
    branches.append(FeedForward(up, fusable.linear(up), activation, dropout, out))
    sublayers = [
        Sublayer(branch, fusable.dropout(child(dropout)), fusable.norm(child(norm)), first)
        for branch, dropout, norm in zip(branches, _DROPOUTS, _NORMS)
    ]
    return fusable.layer(*sublayers)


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


@drop_in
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
        if isinstance(src_mask, Context):  # from `hooked_layer`
            return run_layer(describe_layer(self), src, src_mask)
        if _needs_torch(self, src):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)
        masks = Masks(src_mask, src_key_padding_mask, is_causal)
        batch = describe_batch(masks, SOURCE, src, src, self.self_attn.batch_first)
        return run_layer(describe_layer(self, masks), src, Context(padded(batch, src.device)))


@drop_in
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
        if isinstance(tgt_mask, Context):  # from `hooked_layer`
            return run_layer(describe_layer(self), tgt, tgt_mask, memory)
        if _needs_torch(self, tgt):
            return super().forward(
                tgt, memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask,
                tgt_is_causal, memory_is_causal,
            )  # fmt: skip
        masks = Masks(tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        memory_masks = Masks(memory_mask, memory_key_padding_mask, memory_is_causal)
        first = self.self_attn.batch_first
        own = padded(describe_batch(masks, TARGET, tgt, tgt, first), tgt.device)
        source = padded(describe_batch(memory_masks, MEMORY, tgt, memory, first), tgt.device)
        context = Context(own, Memory(memory, source))
        return run_layer(describe_layer(self, masks, memory_masks, first), tgt, context)
