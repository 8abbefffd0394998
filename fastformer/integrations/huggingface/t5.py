"""T5, Flan-T5 and mT5: RMSNorm, no biases, a gate in the later ones, and relative positions."""

import math
from typing import Any

import torch
from torch import Tensor

from ...compat import children, t5_buckets, t5_shift
from ...engine.fusable import dropout, linear
from ...engine.spec import Attention, Called, FeedForward, PositionBias, Sublayer
from ...ops.layer_norm import Norm
from . import relative_positions
from .family import Seq2Seq, activation, are_stock, count_heads, register


def _norm(module: Any, module_name: str) -> Norm | Called:
    if not are_stock(module_name, module):
        return Called(module)
    return Norm(module.weight, None, module.variance_epsilon, module, rms=True)


def _clamp(x: Tensor) -> Tensor:
    if x.dtype != torch.float16:
        return x
    most = torch.finfo(x.dtype).max
    limit = torch.where(x.isinf().any(), most - 1000, most)
    return x.clamp(-limit, limit)


def _attention(module: Any, cross: bool) -> Attention:
    own = children(module)
    inputs = (linear(own["q"]), linear(own["k"]), linear(own["v"]))
    heads = count_heads(own["q"], module.key_value_proj_dim, module.inner_dim)
    p = module.dropout if module.training else 0.0
    return Attention(module, inputs, linear(own["o"]), heads, p, module.scaling, cross)


def _feed_forward(module: Any) -> FeedForward:
    own = children(module)
    up, gate = (own["wi_0"], linear(own["wi_1"])) if "wi_1" in own else (own["wi"], None)
    # In a float16 model this weight stays float32, since its products would overflow.
    weight = getattr(own["wo"], "weight", None)
    dtype = weight.dtype if isinstance(weight, Tensor) and weight.dtype != torch.int8 else None
    function, p = activation(own.get("act") or module.act), dropout(own["dropout"])
    return FeedForward(up, linear(up), function, p, linear(own["wo"]), gate, dtype)


def _describe_layer(block: Any, module_name: str) -> tuple[Sublayer, ...] | None:
    sublayers = []
    for wrapper in children(children(block)["layer"]).values():
        parts = children(wrapper)
        own, cross = parts.get("SelfAttention"), parts.get("EncDecAttention")
        inner: Any = own or cross or parts.get("DenseReluDense")
        if not are_stock(module_name, wrapper, inner):
            return None
        if own is not None or cross is not None:
            if inner.is_causal != (block.is_decoder and cross is None):
                return None
            if cross is not None and cross.has_relative_attention_bias:
                return None
            branch: Any = _attention(inner, own is None)
        else:
            branch = _feed_forward(inner)
        norm = _norm(parts["layer_norm"], module_name)
        half = isinstance(norm, Called) or norm.weight.dtype is torch.float16  # type: ignore[union-attr]
        sublayers.append(
            Sublayer(branch, dropout(parts["dropout"]), norm, True, _clamp if half else None)
        )
    return tuple(sublayers)


def _position_bias(stack: Any) -> PositionBias | str | None:
    """The first layer's serves them all."""
    attention = stack.block[0].layer[0].SelfAttention if len(stack.block) else None
    if attention is None or not attention.has_relative_attention_bias:
        return None
    return relative_positions.describe(
        attention.relative_attention_bias,
        t5_buckets(attention),
        attention.relative_attention_num_buckets,
        attention.relative_attention_max_distance,
        not attention.is_decoder,
    )


def _scaled(head: Any, x: Tensor) -> Tensor:
    return x * head.model_dim**-0.5 if head.config.scale_decoder_outputs else x


T5 = Seq2Seq(
    stacks=("T5Stack",),
    head="T5ForConditionalGeneration",
    describe_layer=_describe_layer,
    embed=lambda stack, ids, x: stack.dropout(stack.embed_tokens(ids) if x is None else x),
    embed_step=lambda stack, ids, step: stack.embed_tokens(ids),
    positions=lambda stack: math.inf,
    shift=t5_shift,
    before_output=_scaled,
    body="T5Model",
    layers="block",
    final_norm=lambda stack: _norm(stack.final_layer_norm, stack._stock_model.__module__),
    final_dropout="dropout",
    position_bias=_position_bias,
)
register("t5", T5)
MT5 = T5._replace(
    stacks=("MT5Stack",),
    head="MT5ForConditionalGeneration",
    before_output=lambda head, x: x,
    body="MT5Model",
)
register("mt5", MT5)
