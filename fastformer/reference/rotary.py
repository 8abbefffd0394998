"""Rotary positions on Q and K, which stand side by side with V in the last axis."""

import torch
from torch import Tensor


def explicit(qkv: Tensor, table: Tensor, kind: int) -> Tensor:
    """`table` is (..., kinds, dim): for each token, half a head's cosines and then its sines."""
    cos, sin = table[..., kind, None, :].chunk(2, -1)
    inner = qkv.shape[-1] // 3
    qk, v = qkv.split([2 * inner, inner], -1)
    wide = qk.to(torch.promote_types(qkv.dtype, torch.float32))
    a, b = wide.unflatten(-1, (-1, table.shape[-1])).chunk(2, -1)
    turned = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    return torch.cat([turned.flatten(-2).to(qkv.dtype), v], -1)
