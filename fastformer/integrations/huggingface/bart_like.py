"""What BART and the families that were copied from it have in common."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...compat import children
from ...engine.fusable import linear, norm
from ...engine.spec import Attention, FeedForward, Sublayer
from .family import activation, are_stock, count_heads


def _attention(module: Any, cross: bool) -> Attention:
    own = children(module)
    inputs = (linear(own["q_proj"]), linear(own["k_proj"]), linear(own["v_proj"]))
    heads = count_heads(own["q_proj"], module.head_dim, module.embed_dim)
    p = module.dropout if module.training else 0.0
    return Attention(module, inputs, linear(own["out_proj"]), heads, p, module.scaling, cross)


def _clamp(x: Tensor) -> Tensor:
    limit = torch.finfo(torch.float16).max - 1000
    return x.clamp(-limit, limit) if x.dtype == torch.float16 else x


def describe_layer(layer: Any, module_name: str, norm_first: bool) -> tuple[Sublayer, ...] | None:
    parts = children(layer)
    decodes, own = "encoder_attn" in parts, parts["self_attn"]
    if not are_stock(module_name, own) or own.is_causal != decodes:
        return None
    p, inner_p = (layer.dropout, layer.activation_dropout) if layer.training else (0.0, 0.0)
    sublayers = [
        Sublayer(_attention(own, False), p, norm(parts["self_attn_layer_norm"]), norm_first)
    ]
    if decodes:
        cross, cross_norm = parts["encoder_attn"], norm(parts["encoder_attn_layer_norm"])
        if not are_stock(module_name, cross) or cross.is_causal:
            return None
        sublayers.append(Sublayer(_attention(cross, True), p, cross_norm, norm_first))
    up, function = parts["fc1"], activation(parts.get("activation_fn") or layer.activation_fn)
    mix = FeedForward(up, linear(up), function, inner_p, linear(parts["fc2"]))
    last = norm(parts["final_layer_norm"])
    # An encoder's layer clamps its output. That of a norm has no need of it.
    half = getattr(getattr(last, "weight", None), "dtype", torch.float16) is torch.float16
    clamp = _clamp if norm_first and half and not decodes else None
    return (*sublayers, Sublayer(mix, p, last, norm_first, clamp))


def final_norm(stack: Any) -> Any:
    return norm(children(stack)["layer_norm"])


def dropout(stack: Any, x: Tensor) -> Tensor:
    return F.dropout(x, stack.dropout, stack.training)


def shift_tokens(head: Any, *arguments: Any) -> Tensor:
    """Each family has its own copy of this function."""
    return sys.modules[head._stock_head.__module__].shift_tokens_right(*arguments)


def shift(head: Any, labels: Tensor) -> Tensor:
    config = head.config
    return shift_tokens(head, labels, config.pad_token_id, config.decoder_start_token_id)


def logits_bias(head: Any) -> Tensor:
    return head.final_logits_bias
