"""ViT: pre-norm layers on an image's patches, of which none is padding."""

from typing import Any

from torch import Tensor

from ...compat import children
from ...engine.fusable import dropout, linear, norm
from ...engine.spec import Attention, FeedForward, Sublayer
from .family import Family, activation, are_stock, count_heads, register


def describe_attention(attention: Any) -> Attention:
    own = children(attention)
    inputs = (linear(own["q_proj"]), linear(own["k_proj"]), linear(own["v_proj"]))
    width = attention.num_attention_heads * attention.head_dim
    heads = count_heads(own["q_proj"], attention.head_dim, width)
    p = attention.attention_dropout if attention.training else 0.0
    return Attention(attention, inputs, linear(own["o_proj"]), heads, p, attention.scaling)


def describe_mlp(mlp: Any, function: Any) -> FeedForward:
    own = children(mlp)
    return FeedForward(
        own["fc1"], linear(own["fc1"]), activation(function), 0.0, linear(own["fc2"])
    )


def _describe_layer(layer: Any, module_name: str) -> tuple[Sublayer, ...] | None:
    parts = children(layer)
    attention, mlp, p = parts["attention"], parts["mlp"], dropout(parts["dropout"])
    if not are_stock(module_name, attention, mlp) or attention.is_causal:
        return None
    return (
        Sublayer(describe_attention(attention), p, norm(parts["layernorm_before"]), True),
        Sublayer(describe_mlp(mlp, mlp.activation_fn), p, norm(parts["layernorm_after"]), True),
    )


def _embed(model: Any, arguments: dict[str, Any]) -> Tensor:
    dtype = model.embeddings.patch_embeddings.projection.weight.dtype
    options = {
        name: arguments.get(name) for name in ("bool_masked_pos", "interpolate_pos_encoding")
    }
    return model.embeddings(arguments["pixel_values"].to(dtype), **options)


VIT = Family(
    base_model="ViTModel",
    stack="",
    layers="layers",
    describe_layer=_describe_layer,
    embed=_embed,
    output="BaseModelOutputWithPooling",
    first_token_heads={"ViTForImageClassification": None},
    inputs=frozenset({"pixel_values", "bool_masked_pos", "interpolate_pos_encoding"}),
    final_norm="layernorm",
    normed_last_state=False,
)
register("vit", VIT)
