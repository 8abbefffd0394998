"""Gemma 3's text model: Qwen3's layers with a norm on both sides of each branch.

Most layers have a sliding window, and those have rotary positions of their own.
"""

from ....compat import DynamicModule as Module
from ....compat import constant_when_compiled
from ....engine.spec import Attention, Called, FeedForward, Norm, Sublayer
from ..family import are_stock, register, rms_norm
from . import llama, rotary_positions


def _norm(module: Module, module_name: str) -> Norm | Called:
    return rms_norm(module, module_name, offset=True)


@constant_when_compiled
def _excess_of_a_window() -> int:
    """Some versions store a bidirectional window as its radius plus 1. A config shows which."""
    from transformers import Gemma3TextConfig

    of_radius_2 = Gemma3TextConfig(use_bidirectional_attention=True, sliding_window=4)
    return (of_radius_2.sliding_window or 0) - 2


def _describe_layer(layer: Module, module_name: str) -> tuple[Sublayer, ...] | None:
    own, mlp = layer.self_attn, layer.mlp
    if not are_stock(module_name, own, mlp):
        return None
    config = own.config
    if own.is_causal == bool(config.use_bidirectional_attention):
        return None
    if (attend := llama.describe_attention(own, module_name, _norm)) is None:
        return None
    if (
        attend.window is not None
        and config.use_bidirectional_attention
        and llama.config_is_causal(config)
    ):
        attend = attend._replace(window=config.sliding_window - _excess_of_a_window())
    attend = attend._replace(rotary=rotary_positions.LAYER_TYPES.index(own.layer_type))

    def sublayer(branch: Attention | FeedForward, before: Module, after: Module) -> Sublayer:
        return Sublayer(
            branch, 0.0, _norm(before, module_name), True, branch_norm=_norm(after, module_name)
        )

    return (
        sublayer(attend, layer.input_layernorm, layer.post_attention_layernorm),
        sublayer(
            llama.describe_mlp(mlp),
            layer.pre_feedforward_layernorm,
            layer.post_feedforward_layernorm,
        ),
    )


def _lasting_obstacle(model: Module) -> str | None:
    capped = any(vars(one).get("attn_logit_softcapping") is not None for one in model.modules())
    return "its attention has attn_logit_softcapping" if capped else None


GEMMA3 = llama.LLAMA._replace(
    base_model="Gemma3TextModel",
    describe_layer=_describe_layer,
    describe_norm=_norm,
    lasting_obstacle=_lasting_obstacle,
    rotary=rotary_positions.table_for_each_layer_type,
    is_causal=lambda model: (
        llama.config_is_causal(model.config) and not model.config.use_bidirectional_attention
    ),
)
register("gemma3", GEMMA3)
