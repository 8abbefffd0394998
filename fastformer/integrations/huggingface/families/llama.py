"""Llama, Qwen2 and Qwen3, as embedders, rerankers and classifiers.

They are pre-norm and gated, with rotary positions and grouped keys. Qwen3 also norms Q's and K's
heads, and either Qwen may have a sliding window.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ....compat import DynamicModule as Module
from ....compat import children, uses_flash_attention
from ....engine.fusable import linear, out_features
from ....engine.spec import Attention, Called, FeedForward, Norm, Sublayer
from ..family import Arguments, Family, activation, are_stock, attention, register, rms_norm
from . import rotary_positions


def config_is_causal(config: object) -> bool:
    return bool(getattr(config, "is_causal", True))


def describe_attention(
    own: Module, module_name: str, norm: Callable[[Module, str], Norm | Called] | None
) -> Attention | None:
    """`norm` describes the norms of Q's and K's heads, in a family that has them."""
    config, dim = own.config, own.head_dim
    linears = (own.q_proj, own.k_proj, own.v_proj, own.o_proj)
    attend = attention(own, linears, dim, config.num_attention_heads * dim)
    kv_heads = out_features(own.k_proj, config.num_key_value_heads * dim) // dim
    if getattr(config, "is_causal", True) is None:  # stock's masks and its SDPA would disagree
        return None
    if kv_heads * own.num_key_value_groups != attend.heads:
        return None
    if norm is not None:
        queries, keys = norm(own.q_norm, module_name), norm(own.k_norm, module_name)
        if isinstance(queries, Called) or isinstance(keys, Called) or queries.eps != keys.eps:
            return None
        attend = attend._replace(head_norms=(queries, keys))
    if getattr(own, "layer_type", None) == "sliding_attention":
        # A causal window counts its own query. Flash attention takes every window in that way.
        if config_is_causal(config):
            attend = attend._replace(window=config.sliding_window - 1)
        elif uses_flash_attention(config):
            return None
        else:
            attend = attend._replace(window=config.sliding_window)
    rate = own.attention_dropout if own.training else 0.0
    return attend._replace(kv_heads=kv_heads, dropout=rate, scale=own.scaling, rotary=0)


def describe_mlp(mlp: Module) -> FeedForward:
    # Our `up` is the one that gets the activation, which transformers calls the gate.
    up, gate, down = linear(mlp.gate_proj), linear(mlp.up_proj), linear(mlp.down_proj)
    return FeedForward(up, activation(mlp.act_fn), down, gate=gate)


def _describe_layer(
    layer: Module, module_name: str, norms_heads: bool = False
) -> tuple[Sublayer, ...] | None:
    own, mlp = layer.self_attn, layer.mlp
    # Where the config is silent, SDPA follows the module in a call without padding.
    if not are_stock(module_name, own, mlp) or not (
        own.is_causal or hasattr(own.config, "is_causal")
    ):
        return None
    if (attend := describe_attention(own, module_name, rms_norm if norms_heads else None)) is None:
        return None
    first, second = (
        rms_norm(one, module_name)
        for one in (layer.input_layernorm, layer.post_attention_layernorm)
    )
    return (
        Sublayer(attend, 0.0, first, norm_first=True),
        Sublayer(describe_mlp(mlp), 0.0, second, norm_first=True),
    )


def _embed(model: Module, arguments: Arguments) -> Tensor:
    embeds = arguments.get("inputs_embeds")
    return model.embed_tokens(arguments["input_ids"]) if embeds is None else embeds


def _in_order(model: Module) -> list[Module]:
    return [*model.layers][: model.config.num_hidden_layers]


def _obstacle(model: Module) -> str | None:
    """Stock takes a layer's mask from the config, by the layer's place."""
    for layer, kind in zip(_in_order(model), getattr(model.config, "layer_types", None) or ()):
        own = children(layer).get("self_attn")
        if getattr(own, "layer_type", kind) != kind or kind not in rotary_positions.LAYER_TYPES:
            return "its config's layer_types are not those of its layers"
    return rotary_positions.obstacle(model)


LLAMA = Family(
    base_model="LlamaModel",
    stack="",
    layers="layers",
    in_order=_in_order,
    describe_layer=_describe_layer,
    embed=_embed,
    ends=("embed_tokens",),
    output="BaseModelOutputWithPast",
    first_token_heads={},
    inputs=frozenset({"input_ids", "position_ids", "inputs_embeds", "attention_mask"}),
    final_norm="norm",
    describe_norm=rms_norm,
    rotary=rotary_positions.only_table,
    obstacle=_obstacle,
    is_causal=lambda model: config_is_causal(model.config),
    is_decoder=True,
    uses_loss_function=True,
)
register("llama", LLAMA)
register("qwen2", LLAMA._replace(base_model="Qwen2Model"))
register(
    "qwen3",
    LLAMA._replace(
        base_model="Qwen3Model", describe_layer=partial(_describe_layer, norms_heads=True)
    ),
)
