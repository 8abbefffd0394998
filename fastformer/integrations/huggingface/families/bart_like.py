"""What BART and the families that were copied from it have in common."""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from ....compat import DynamicModule as Module
from ....compat import children
from ....engine.fusable import linear, norm
from ....engine.spec import Attention, Called, FeedForward, Norm, Sublayer
from ..family import activation, are_stock, attention, may_be_float16


def _attention(module: Module, cross: bool) -> Attention:
    linears = (module.q_proj, module.k_proj, module.v_proj, module.out_proj)
    described = attention(module, linears, module.head_dim, module.embed_dim)
    rate = module.dropout if module.training else 0.0
    return described._replace(dropout=rate, scale=module.scaling, cross=cross)


def _clamp(x: Tensor) -> Tensor:
    limit = torch.finfo(torch.float16).max - 1000
    return x.clamp(-limit, limit) if x.dtype == torch.float16 else x


def describe_layer(
    layer: Module, module_name: str, norm_first: bool
) -> tuple[Sublayer, ...] | None:
    own, cross = layer.self_attn, children(layer).get("encoder_attn")
    if not are_stock(module_name, own) or own.is_causal != (cross is not None):
        return None
    rate, inner_rate = (layer.dropout, layer.activation_dropout) if layer.training else (0.0, 0.0)
    sublayers = [
        Sublayer(_attention(own, False), rate, norm(layer.self_attn_layer_norm), norm_first)
    ]
    if cross is not None:
        if not are_stock(module_name, cross) or cross.is_causal:
            return None
        cross_norm = norm(layer.encoder_attn_layer_norm)
        sublayers.append(Sublayer(_attention(cross, True), rate, cross_norm, norm_first))
    mix = FeedForward(
        linear(layer.fc1), activation(layer.activation_fn), linear(layer.fc2), inner_rate
    )
    last = norm(layer.final_layer_norm)
    # An encoder's layer clamps its output. That of a norm has no need of it.
    clamp = _clamp if norm_first and cross is None and may_be_float16(last) else None
    return (*sublayers, Sublayer(mix, rate, last, norm_first, clamp))


def final_norm(stack: Module) -> Norm | Called:
    return norm(children(stack)["layer_norm"])


def dropout(stack: Module, x: Tensor) -> Tensor:
    return F.dropout(x, stack.dropout, stack.training)


def shift_tokens(head: Module, *arguments: object) -> Tensor:
    """Each family has its own copy of this function."""
    return sys.modules[head._stock_head.__module__].shift_tokens_right(*arguments)


def shift(head: Module, labels: Tensor) -> Tensor:
    config = head.config
    return shift_tokens(head, labels, config.pad_token_id, config.decoder_start_token_id)


def logits_bias(head: Module) -> Tensor:
    return head.final_logits_bias
