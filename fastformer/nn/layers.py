"""The encoder and decoder layer drop-ins, and their description."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from ..compat import DynamicModule, overrides_blocks
from ..engine import fusable
from ..engine.context import Context, Memory
from ..engine.layout import padded
from ..engine.run import run_layer
from ..engine.spec import Attention, Branch, Called, FeedForward, Layer, Sublayer
from ..ops import routing
from .attention import MultiheadAttention, describe_attention, has_extra_keys
from .drop_in import drop_in
from .masks import ATTENTION, MEMORY, SOURCE, TARGET, Masks, describe_batch, given_masks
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
    module: nn.Module, cross: bool, floats: bool, x: Tensor, context: Context
) -> Tensor:
    # Dynamo in torch 2.11 cannot index a tuple with a bool.
    own_masks, memory_masks = given_masks(context)
    source, masks = context.source(x, cross), memory_masks if cross else own_masks
    return module(x, source, source, need_weights=False, **masks.keywords(ATTENTION, x, floats))[0]


def describe_layer(layer: nn.Module, batch_first: bool) -> Layer:
    """An attention that is custom, or whose `batch_first` differs, is called with the masks."""
    decodes = isinstance(layer, nn.TransformerDecoderLayer)

    def child(name: str) -> DynamicModule:
        return getattr(layer, name)

    def attention(module: nn.Module, cross: bool) -> Attention | Called:
        reason = "it is custom or has hooks"
        if isinstance(module, nn.MultiheadAttention):
            fusable_class = fusable.is_fusable(module, MultiheadAttention, nn.MultiheadAttention)
            if has_extra_keys(module):
                reason = "add_bias_kv or add_zero_attn is set"
            elif fusable_class and module.batch_first == batch_first:
                return describe_attention(module, cross)
        return Called(partial(_call_attention, module, cross, not decodes), module, reason)

    branches: list[Branch] = [attention(child("self_attn"), False)]
    if decodes:
        branches.append(attention(child("multihead_attn"), True))
    up, down = fusable.linear(child("linear1")), fusable.linear(child("linear2"))
    activation, dropout = fusable.activation(child("activation")), fusable.dropout(child("dropout"))
    branches.append(FeedForward(up, activation, down, dropout))
    first = bool(layer.norm_first)
    sublayers = [
        Sublayer(branch, fusable.dropout(child(dropout)), fusable.norm(child(norm)), first)
        for branch, dropout, norm in zip(branches, _DROPOUTS, _NORMS)
    ]
    return fusable.layer(*sublayers)


def _describe_alone(layer: nn.TransformerEncoderLayer | nn.TransformerDecoderLayer) -> Layer:
    return describe_layer(layer, layer.self_attn.batch_first)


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
            return run_layer(self, _describe_alone, src, src_mask)
        if _needs_torch(self, src):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)
        masks = Masks(src_mask, src_key_padding_mask, is_causal)
        batch = describe_batch(masks, SOURCE, src, src, self.self_attn.batch_first)
        context = Context(padded(batch, src.device), arguments=(masks,))
        return run_layer(self, _describe_alone, src, context)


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
            return run_layer(self, _describe_alone, tgt, tgt_mask, memory)
        if _needs_torch(self, tgt):
            given = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
            return super().forward(tgt, memory, *given, tgt_is_causal, memory_is_causal)
        masks = Masks(tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        memory_masks = Masks(memory_mask, memory_key_padding_mask, memory_is_causal)
        first = self.self_attn.batch_first
        own = padded(describe_batch(masks, TARGET, tgt, tgt, first), tgt.device)
        source = padded(describe_batch(memory_masks, MEMORY, tgt, memory, first), tgt.device)
        context = Context(own, Memory(memory, source), arguments=(masks, memory_masks))
        return run_layer(self, _describe_alone, tgt, context)
