"""MPNet: BERT's layers under other names, with T5's bias by distance."""

from typing import Any

from ...compat import children, mpnet_buckets
from ...engine.fusable import dropout, linear, norm
from ...engine.spec import Attention, FeedForward, PositionBias, Sublayer
from . import relative_positions
from .bert import ROBERTA_WORDS
from .family import Family, activation, are_stock, count_heads, register

_BUCKETS, _REACH = 32, 128  # whatever the config says


def _describe_layer(layer: Any, module_name: str) -> tuple[Sublayer, ...] | None:
    parts = children(layer)
    wrapper, intermediate, output = parts["attention"], parts["intermediate"], parts["output"]
    if not are_stock(module_name, wrapper, intermediate, output):
        return None
    first, second = children(wrapper), children(output)
    if not are_stock(module_name, attention := first["attn"]):
        return None
    own, up = children(attention), children(intermediate)["dense"]
    if isinstance(p := dropout(own["dropout"]), tuple):  # a module of its own, here
        return None
    heads = count_heads(own["q"], attention.attention_head_size, attention.all_head_size)
    inputs = (linear(own["q"]), linear(own["k"]), linear(own["v"]))
    attend = Attention(attention, inputs, linear(own["o"]), heads, p)
    function = children(intermediate).get("intermediate_act_fn") or intermediate.intermediate_act_fn
    mix = FeedForward(up, linear(up), activation(function), 0.0, linear(second["dense"]))
    return (
        Sublayer(attend, dropout(first["dropout"]), norm(first["LayerNorm"]), False),
        Sublayer(mix, dropout(second["dropout"]), norm(second["LayerNorm"]), False),
    )


def _embed(model: Any, arguments: dict[str, Any]) -> Any:
    names = ("input_ids", "position_ids", "inputs_embeds")
    return model.embeddings(**{name: arguments.get(name) for name in names})


def _position_bias(stack: Any) -> PositionBias | str:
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
    word_head=ROBERTA_WORDS,
    position_bias=_position_bias,
    passes_kwargs=False,
)
register("mpnet", MPNET)
