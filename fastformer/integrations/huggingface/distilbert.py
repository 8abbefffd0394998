"""DistilBERT, which has no pooler, and no dropout after the attention's output."""

from typing import Any

from ...compat import children
from ...engine.fusable import dropout, linear, norm
from ...engine.spec import Attention, FeedForward, Sublayer
from .family import Family, WordHead, activation, are_stock, count_heads, register


def _describe_layer(layer: Any, module_name: str) -> tuple[Sublayer, ...] | None:
    parts = children(layer)
    attention, ffn = parts["attention"], parts["ffn"]
    if not are_stock(module_name, attention, ffn) or attention.is_causal:
        return None
    own, mix = children(attention), children(ffn)
    inputs = (linear(own["q_lin"]), linear(own["k_lin"]), linear(own["v_lin"]))
    heads = count_heads(own["q_lin"], attention.attention_head_size, attention.dim)
    p = own["dropout"].p if attention.training else 0.0
    attend = Attention(attention, inputs, linear(own["out_lin"]), heads, p, attention.scaling)
    up, down = mix["lin1"], linear(mix["lin2"])
    feed_forward = FeedForward(up, linear(up), activation(ffn.activation), 0.0, down)
    return (
        Sublayer(attend, 0.0, norm(parts["sa_layer_norm"]), False),
        Sublayer(feed_forward, dropout(mix["dropout"]), norm(parts["output_layer_norm"]), False),
    )


def _embed(model: Any, arguments: dict[str, Any]) -> Any:
    return model.embeddings(*map(arguments.get, ("input_ids", "inputs_embeds", "position_ids")))


def _transform(head: Any, x: Any) -> Any:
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
    word_head=WordHead(_transform, "vocab_projector"),
)
register("distilbert", DISTILBERT)
