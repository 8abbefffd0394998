"""ModernBERT: pre-norm and gated, with rotary positions, and a sliding window in most layers."""

from torch import Tensor, nn

from ....compat import DynamicModule as Module
from ....engine.fusable import dropout, is_fusable, linear, norm
from ....engine.spec import FeedForward, Sublayer
from ..family import Arguments, Family, LanguageHead, activation, are_stock, attention, register
from . import rotary_positions
from .rotary_positions import LAYER_TYPES

_POOLINGS = {"cls": "first", "mean": "real"}


def _describe_layer(layer: Module, module_name: str) -> tuple[Sublayer, ...] | None:
    own, mlp, kind = layer.attn, layer.mlp, layer.attention_type
    if not are_stock(module_name, own, mlp) or own.is_causal or kind not in LAYER_TYPES:
        return None
    # Stock's masks follow the config, and its flash attention follows the module.
    window = layer.config.sliding_window if kind == LAYER_TYPES[1] else None
    if own.sliding_window != (None if window is None else window + 1):
        return None
    attend = attention(own, (own.Wqkv, own.Wo), own.head_dim, layer.config.hidden_size)
    rate = own.attention_dropout if own.training else 0.0
    attend = attend._replace(dropout=rate, window=window, rotary=LAYER_TYPES.index(kind))
    up, down = linear(mlp.Wi), linear(mlp.Wo)
    mix = FeedForward(up, activation(mlp.act), down, dropout(mlp.drop), holds_gate=True)
    first = None if is_fusable(layer.attn_norm, nn.Identity) else norm(layer.attn_norm)
    return (
        Sublayer(attend, dropout(own.out_drop), first, norm_first=True),
        Sublayer(mix, 0.0, norm(layer.mlp_norm), norm_first=True),
    )


def _embed(model: Module, arguments: Arguments) -> Tensor:
    return model.embeddings(
        **{name: arguments.get(name) for name in ("input_ids", "inputs_embeds")}
    )


MODERNBERT = Family(
    base_model="ModernBertModel",
    stack="",
    layers="layers",
    describe_layer=_describe_layer,
    embed=_embed,
    output="BaseModelOutput",
    first_token_heads={"ModernBertForSequenceClassification": None},
    masking_heads=("ModernBertForMultipleChoice",),
    language_head=LanguageHead(lambda head, x: head.head(x), "decoder"),
    final_norm="final_norm",
    rotary=rotary_positions.table_for_each_layer_type,
    obstacle=rotary_positions.obstacle,
    pooling=lambda head: _POOLINGS.get(head.config.classifier_pooling, "all"),
    uses_loss_function=True,
)
register("modernbert", MODERNBERT)
