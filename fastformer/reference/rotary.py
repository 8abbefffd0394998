"""Rotary positions on Q and K, which stand side by side with V in the last axis."""

import torch
from torch import Tensor

from .layer_norm import rms_normalize, with_offset


def norm_heads(
    qkv: Tensor, query_weight: Tensor, key_weight: Tensor, heads: int, eps: float, offset: bool
) -> Tensor:
    """The RMSNorm over each of Q's `heads` and of K's, which Qwen3 and Gemma 3 apply first."""
    split = qkv.unflatten(-1, (-1, len(query_weight)))
    kv_heads = (split.shape[-2] - heads) // 2
    q, k, v = split.split([heads, kv_heads, kv_heads], -2)
    normed = [
        rms_normalize(x, with_offset(weight) if offset else weight, eps).to(v.dtype)
        for x, weight in ((q, query_weight), (k, key_weight))
    ]
    return torch.cat([*normed, v], -2).flatten(-2)


def explicit(qkv: Tensor, table: Tensor, kind: int, group: int = 1) -> Tensor:
    """`table` is (..., kinds, dim): for each token, half a head's cosines and then its sines.

    Q has `group` times as many heads as K and V.
    """
    cos, sin = table[..., kind, None, :].chunk(2, -1)
    inner = qkv.shape[-1] // (group + 2)
    qk, v = qkv.split([(group + 1) * inner, inner], -1)
    wide = qk.to(torch.promote_types(qkv.dtype, torch.float32))
    a, b = wide.unflatten(-1, (-1, table.shape[-1])).chunk(2, -1)
    turned = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    return torch.cat([turned.flatten(-2).to(qkv.dtype), v], -1)


def without_temporaries(qkv: Tensor, table: Tensor, kind: int, group: int = 1) -> Tensor:
    """The same in a third of the passes, outside autograd and for operands of one dtype."""
    cos, sin = table[..., kind, None, :].chunk(2, -1)
    out, end = qkv.new_empty(qkv.shape), (group + 1) * qkv.shape[-1] // (group + 2)
    (a, b), (first, second) = (
        x[..., :end].unflatten(-1, (-1, table.shape[-1])).chunk(2, -1) for x in (qkv, out)
    )
    torch.mul(a, cos, out=first).addcmul_(b, sin, value=-1)
    torch.mul(b, cos, out=second).addcmul_(a, sin)
    out[..., end:] = qkv[..., end:]
    return out
