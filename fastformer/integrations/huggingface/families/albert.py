"""ALBERT, which runs the same few layers again and again."""

from torch import Tensor

from ....compat import DynamicModule as Module
from ....compat import children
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
from . import bert


def _describe_layer(layer: Module, module_name: str) -> tuple[Sublayer, ...] | None:
    own = layer.attention
    if not are_stock(module_name, own) or own.is_causal or replaces_method(layer, "ff_chunk"):
        return None
    linears = (own.query, own.key, own.value, own.dense)
    attend = attention(own, linears, own.attention_head_size, own.all_head_size)
    rate = own.attention_dropout.p if own.training else 0.0
    attend = attend._replace(dropout=rate, scale=own.scaling)
    mix = FeedForward(linear(layer.ffn), activation(layer.activation), linear(layer.ffn_output))
    return (
        Sublayer(attend, dropout(own.output_dropout), norm(own.LayerNorm)),
        Sublayer(mix, 0.0, norm(layer.full_layer_layer_norm)),  # stock never calls `layer.dropout`
    )


def _in_order(encoder: Module) -> list[Module]:
    """Each group serves an equal share of the depth, which is rounded as stock rounds it."""
    depth, groups = encoder.config.num_hidden_layers, encoder.config.num_hidden_groups
    used = [encoder.albert_layer_groups[int(index / (depth / groups))] for index in range(depth)]
    return [layer for group in used for layer in group.albert_layers]


def _obstacle(model: Module) -> str | None:
    groups = children(children(model)["encoder"]).get("albert_layer_groups", ())
    if are_stock(model._stock_model.__module__, *groups):
        return None
    return "a group of its layers is custom or has hooks"


def _embed(model: Module, arguments: Arguments) -> Tensor:
    return model.encoder.embedding_hidden_mapping_in(bert.embed(model, arguments))


def _transform(head: Module, x: Tensor) -> Tensor:
    own = head.predictions
    return own.LayerNorm(own.activation(own.dense(x)))


ALBERT = Family(
    base_model="AlbertModel",
    stack="encoder",
    layers="albert_layer_groups",
    in_order=_in_order,
    describe_layer=_describe_layer,
    embed=_embed,
    pool_first=lambda model, first: model.pooler_activation(model.pooler(first)),
    ends=("embeddings", "encoder.embedding_hidden_mapping_in", "pooler", "pooler_activation"),
    output="BaseModelOutputWithPooling",
    first_token_heads=dict.fromkeys(["AlbertForSequenceClassification", "AlbertForMultipleChoice"]),
    language_head=LanguageHead(_transform, "predictions.decoder"),
    positions=counted_positions,
    obstacle=_obstacle,
)
register("albert", ALBERT)
