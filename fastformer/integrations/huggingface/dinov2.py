"""DINOv2: ViT's layers with a learned scale on each branch, and in the largest a gate.

Transformers has named and nested its modules in two ways, and both are described.
"""

from typing import Any

from torch import Tensor, nn

from ...compat import children
from ...engine.fusable import dropout, is_fusable, linear, norm
from ...engine.spec import Attention, Called, Dropout, FeedForward, Sublayer
from .family import Family, activation, are_stock, count_heads, register
from .vit import describe_attention, describe_mlp


def _attention(module: Any, module_name: str) -> tuple[Attention, Dropout] | None:
    """With the dropout of its output."""
    parts = children(module)
    if "output" not in parts:
        return None if module.is_causal else (describe_attention(module), 0.0)
    inner, output = parts["attention"], parts["output"]
    if not are_stock(module_name, inner, output) or inner.is_causal:
        return None
    own, p = children(inner), inner.dropout_prob if inner.training else 0.0
    inputs = (linear(own["query"]), linear(own["key"]), linear(own["value"]))
    heads = count_heads(own["query"], inner.attention_head_size, inner.all_head_size)
    attend = Attention(inner, inputs, linear(output.dense), heads, p, inner.scaling)
    return attend, dropout(output.dropout)


def _feed_forward(mlp: Any) -> FeedForward:
    own = children(mlp)
    if "fc1" in own:
        return describe_mlp(mlp, getattr(mlp, "activation_fn", None) or mlp.activation)
    if "weights_in" in own:
        up, out = own["weights_in"], linear(own["weights_out"])
        return FeedForward(up, linear(up), "silu", 0.0, out, holds_gate=True)
    up, out, gate = own["gate_proj"], linear(own["down_proj"]), linear(own["up_proj"])
    return FeedForward(up, linear(up), activation(mlp.act_fn), 0.0, out, gate)


def _drop_path(module: Any, module_name: str) -> Dropout:
    """It drops whole images, so it is called unless it does nothing."""
    idle = are_stock(module_name, module) and not (module.training and module.drop_prob)
    return 0.0 if idle or is_fusable(module, nn.Identity) else Called(module)


def _describe_layer(layer: Any, module_name: str) -> tuple[Sublayer, ...] | None:
    parts = children(layer)
    scales = (parts["layer_scale1"], parts["layer_scale2"])
    if not are_stock(module_name, parts["attention"], parts["mlp"], *scales):
        return None
    if (described := _attention(parts["attention"], module_name)) is None:
        return None
    (attend, p), path = described, _drop_path(parts["drop_path"], module_name)
    if p and (path or isinstance(p, Called)):  # these would stand on both sides of the scale
        return None
    mix = _feed_forward(parts["mlp"])
    return (
        Sublayer(attend, p or path, norm(parts["norm1"]), True, scale=scales[0].lambda1),
        Sublayer(mix, path, norm(parts["norm2"]), True, scale=scales[1].lambda1),
    )


def _embed(model: Any, arguments: dict[str, Any]) -> Tensor:
    masked = arguments.get("bool_masked_pos")
    return model.embeddings(arguments["pixel_values"], bool_masked_pos=masked)


DINOV2 = Family(
    base_model="Dinov2Model",
    stack="encoder",
    layers="layer",
    describe_layer=_describe_layer,
    embed=_embed,
    output="BaseModelOutputWithPooling",
    first_token_heads={},
    inputs=frozenset({"pixel_values", "bool_masked_pos", "interpolate_pos_encoding"}),
    final_norm="layernorm",
    normed_last_state=False,
    pools_first=True,
)
register("dinov2", DINOV2)
