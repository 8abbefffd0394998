"""MPNet: BERT's layers under other names, with T5's bias by distance."""

import sys

from torch import Tensor

from ....compat import DynamicModule as Module
from ....compat import children, mpnet_buckets
from ....engine.fusable import dropout, linear, norm
from ....engine.spec import Called, FeedForward, PositionBias, Sublayer
from ..family import Arguments, Family, activation, are_stock, attention, register
from . import relative_positions
from .bert import ROBERTA_HEAD

_BUCKETS, _REACH = 32, 128  # whatever the config says


def _describe_layer(layer: Module, module_name: str) -> tuple[Sublayer, ...] | None:
    first, middle, second = layer.attention, layer.intermediate, layer.output
    if not (are_stock(module_name, first, middle, second) and are_stock(module_name, first.attn)):
        return None
    own = first.attn
    if isinstance(rate := dropout(own.dropout), Called):  # the scores' dropout is a module here
        return None
    attend = attention(
        own, (own.q, own.k, own.v, own.o), own.attention_head_size, own.all_head_size
    )
    function = activation(middle.intermediate_act_fn)
    mix = FeedForward(linear(middle.dense), function, linear(second.dense))
    return (
        Sublayer(attend._replace(dropout=rate), dropout(first.dropout), norm(first.LayerNorm)),
        Sublayer(mix, dropout(second.dropout), norm(second.LayerNorm)),
    )


def _embed(model: Module, arguments: Arguments) -> Tensor:
    names = ("input_ids", "position_ids", "inputs_embeds")
    return model.embeddings(**{name: arguments.get(name) for name in names})


def _positions(model: Module, ids: Tensor) -> Tensor:
    home = sys.modules[model._stock_model.__module__]
    return home.create_position_ids_from_input_ids(ids, model.embeddings.padding_idx)


def _position_bias(stack: Module) -> PositionBias | str:
    table = children(stack)["relative_attention_bias"]
    return relative_positions.describe(table, mpnet_buckets(stack), _BUCKETS, _REACH)


MPNET = Family(
    base_model="MPNetModel",
    stack="encoder",
    layers="layer",
    describe_layer=_describe_layer,
    embed=_embed,
    output="BaseModelOutputWithPooling",
    first_token_heads={
        "MPNetForSequenceClassification": "classifier",
        "MPNetForMultipleChoice": None,
    },
    language_head=ROBERTA_HEAD,
    positions=_positions,
    position_bias=_position_bias,
    passes_kwargs=False,
)
register("mpnet", MPNET)
