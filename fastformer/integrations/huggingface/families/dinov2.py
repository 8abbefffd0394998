"""DINOv2: ViT's layers with a learned scale on each branch, and in the largest a gate.

Registers are more tokens from the embeddings, and change nothing in the layers.
Transformers has named and nested its modules in two ways, and both are described.
"""

from torch import Tensor, nn

from ....compat import DynamicModule as Module
from ....compat import children
from ....engine.fusable import dropout, is_fusable, linear, norm
from ....engine.spec import Attention, Called, Dropout, FeedForward, Sublayer, Weight
from ..family import Arguments, Family, activation, are_stock, attention, register
from .vit import describe_attention


def _attention(module: Module, module_name: str) -> tuple[Attention, Dropout] | None:
    """With the dropout of its output."""
    if "output" not in children(module):
        return None if module.is_causal else (describe_attention(module), 0.0)
    own, output = module.attention, module.output
    if not are_stock(module_name, own, output) or own.is_causal:
        return None
    linears = (own.query, own.key, own.value, output.dense)
    attend = attention(own, linears, own.attention_head_size, own.all_head_size)
    rate = own.dropout_prob if own.training else 0.0
    return attend._replace(dropout=rate, scale=own.scaling), dropout(output.dropout)


def _feed_forward(mlp: Module) -> FeedForward:
    if "fc1" in children(mlp):
        function = activation(getattr(mlp, "activation_fn", None) or mlp.activation)
        return FeedForward(linear(mlp.fc1), function, linear(mlp.fc2))
    if "weights_in" in children(mlp):
        return FeedForward(linear(mlp.weights_in), "silu", linear(mlp.weights_out), holds_gate=True)
    up, gate = linear(mlp.gate_proj), linear(mlp.up_proj)
    return FeedForward(up, activation(mlp.act_fn), linear(mlp.down_proj), gate=gate)


def _drop_path(module: Module, module_name: str) -> Dropout:
    """It drops whole images, so it is called unless it does nothing."""
    idle = are_stock(module_name, module) and not (module.training and module.drop_prob)
    return 0.0 if idle or is_fusable(module, nn.Identity) else Called(module)


def _describe_layer(layer: Module, module_name: str) -> tuple[Sublayer, ...] | None:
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
        Sublayer(attend, p or path, norm(parts["norm1"]), True, scale=Weight(scales[0], "lambda1")),
        Sublayer(mix, path, norm(parts["norm2"]), True, scale=Weight(scales[1], "lambda1")),
    )


def _embed(model: Module, arguments: Arguments) -> Tensor:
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
    pool_output=lambda model, states, arguments: states[:, 0],
)
register("dinov2", DINOV2)
register("dinov2_with_registers", DINOV2._replace(base_model="Dinov2WithRegistersModel"))
