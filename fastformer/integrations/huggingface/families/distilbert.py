"""DistilBERT, which has no pooler, and no dropout after the attention's output."""

from torch import Tensor

from ....compat import DynamicModule as Module
from ....engine.fusable import dropout, linear, norm
from ....engine.spec import FeedForward, Sublayer
from ..family import (
    Arguments,
    Family,
    LanguageHead,
    activation,
    are_stock,
    attention,
    counted_positions,
    register,
    replaces_method,
)


def _describe_layer(layer: Module, module_name: str) -> tuple[Sublayer, ...] | None:
    own, ffn = layer.attention, layer.ffn
    if not are_stock(module_name, own, ffn) or own.is_causal or replaces_method(ffn, "ff_chunk"):
        return None
    linears = (own.q_lin, own.k_lin, own.v_lin, own.out_lin)
    attend = attention(own, linears, own.attention_head_size, own.dim)
    attend = attend._replace(dropout=own.dropout.p if own.training else 0.0, scale=own.scaling)
    mix = FeedForward(linear(ffn.lin1), activation(ffn.activation), linear(ffn.lin2))
    return (
        Sublayer(attend, 0.0, norm(layer.sa_layer_norm)),
        Sublayer(mix, dropout(ffn.dropout), norm(layer.output_layer_norm)),
    )


def _embed(model: Module, arguments: Arguments) -> Tensor:
    return model.embeddings(*map(arguments.get, ("input_ids", "inputs_embeds", "position_ids")))


def _transform(head: Module, x: Tensor) -> Tensor:
    return head.vocab_layer_norm(head.activation(head.vocab_transform(x)))


DISTILBERT = Family(
    base_model="DistilBertModel",
    stack="transformer",
    layers="layer",
    describe_layer=_describe_layer,
    embed=_embed,
    output="BaseModelOutput",
    first_token_heads=dict.fromkeys(
        ["DistilBertForSequenceClassification", "DistilBertForMultipleChoice"]
    ),
    language_head=LanguageHead(_transform, "vocab_projector"),
    positions=counted_positions,
)
register("distilbert", DISTILBERT)
