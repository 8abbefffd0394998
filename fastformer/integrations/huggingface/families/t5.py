"""T5, Flan-T5 and mT5: RMSNorm, no biases, a gate in the later ones, and relative positions."""

import math

import torch
from torch import Tensor

from ....compat import DynamicModule as Module
from ....compat import children, t5_buckets, t5_shift
from ....engine.fusable import dropout, linear
from ....engine.spec import Attention, FeedForward, PositionBias, Sublayer
from ..family import Seq2Seq, activation, are_stock, attention, may_be_float16, register, rms_norm
from . import relative_positions


def _clamp(x: Tensor) -> Tensor:
    if x.dtype != torch.float16:
        return x
    most = torch.finfo(x.dtype).max
    limit = torch.where(x.isinf().any(), most - 1000, most)
    return x.clamp(-limit, limit)


def _attention(own: Module, cross: bool) -> Attention:
    described = attention(own, (own.q, own.k, own.v, own.o), own.key_value_proj_dim, own.inner_dim)
    rate = own.dropout if own.training else 0.0
    return described._replace(dropout=rate, scale=own.scaling, cross=cross)


def _feed_forward(own: Module) -> FeedForward:
    up, gate = (own.wi_0, linear(own.wi_1)) if "wi_1" in children(own) else (own.wi, None)
    # In a float16 model this weight stays float32, since its matmul would overflow.
    weight = getattr(own.wo, "weight", None)
    dtype = weight.dtype if isinstance(weight, Tensor) and weight.dtype != torch.int8 else None
    function, rate = activation(own.act), dropout(own.dropout)
    return FeedForward(linear(up), function, linear(own.wo), rate, gate, down_dtype=dtype)


def _branch(block: Module, wrapper: Module, module_name: str) -> Attention | FeedForward | None:
    parts = children(wrapper)
    cross = parts.get("EncDecAttention")
    inner = parts.get("SelfAttention") or cross or parts.get("DenseReluDense")
    if inner is None or not are_stock(module_name, wrapper, inner):
        return None
    if "DenseReluDense" in parts:
        return _feed_forward(inner)
    if inner.is_causal != (block.is_decoder and cross is None):
        return None
    if cross is not None and cross.has_relative_attention_bias:
        return None
    return _attention(inner, cross is not None)


def _describe_layer(block: Module, module_name: str) -> tuple[Sublayer, ...] | None:
    sublayers = []
    for wrapper in block.layer:
        if (branch := _branch(block, wrapper, module_name)) is None:
            return None
        norm = rms_norm(wrapper.layer_norm, module_name)
        clamp = _clamp if may_be_float16(norm) else None
        sublayers.append(Sublayer(branch, dropout(wrapper.dropout), norm, True, clamp))
    return tuple(sublayers)


def _position_bias(stack: Module) -> PositionBias | str | None:
    """The first layer's serves them all."""
    first = stack.block[0].layer[0].SelfAttention if len(stack.block) else None
    if first is None or not first.has_relative_attention_bias:
        return None
    return relative_positions.describe(
        first.relative_attention_bias,
        t5_buckets(first),
        first.relative_attention_num_buckets,
        first.relative_attention_max_distance,
        not first.is_decoder,
    )


def _output_scale(head: Module) -> float:
    return head.model_dim**-0.5 if head.config.scale_decoder_outputs else 1.0


T5 = Seq2Seq(
    stacks=("T5Stack",),
    head="T5ForConditionalGeneration",
    describe_layer=_describe_layer,
    embed=lambda stack, ids, x: stack.dropout(stack.embed_tokens(ids) if x is None else x),
    embed_step=lambda stack, ids, step: stack.embed_tokens(ids),
    positions=lambda stack: math.inf,
    shift=t5_shift,
    output_scale=_output_scale,
    headless_class="T5Model",
    encoder_output="BaseModelOutputWithPastAndCrossAttentions",
    layers="block",
    final_norm=lambda stack: rms_norm(stack.final_layer_norm, stack._stock_model.__module__),
    final_dropout="dropout",
    position_bias=_position_bias,
)
register("t5", T5)
MT5 = T5._replace(
    stacks=("MT5Stack",),
    head="MT5ForConditionalGeneration",
    output_scale=lambda head: 1.0,
    headless_class="MT5Model",
)
register("mt5", MT5)
