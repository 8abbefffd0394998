"""norm(residual + dropout(x + x_bias))."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .dropout import Places
from .dropout import dropout as drop


def explicit(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    x_bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dropout: Tensor | None = None,
    rms: bool = False,
) -> tuple[Tensor, Tensor]:
    """The normalised rows, and the sum. `dropout` multiplies each element: 0 or 1 / (1 - p)."""
    total = x if x_bias is None else x + x_bias.to(x.dtype)
    if dropout is not None:
        total = (total * dropout).to(x.dtype)
    if residual is not None:
        total = total + residual
    # As in torch, the statistics of half types are float32.
    y = total.to(torch.promote_types(total.dtype, torch.float32))
    if not rms:
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y.to(total.dtype), total


def dropout_add(
    x: Tensor,
    residual: Tensor | None,
    x_bias: Tensor | None,
    p: float,
    places: Places | None = None,
) -> Tensor:
    if x_bias is not None:
        x = x + x_bias.to(x.dtype)
    x = drop(x, p, places)
    return x if residual is None else residual + x


def normalize(total: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    shape = total.shape[-1:]
    given = weight if weight is not None else bias
    if given is None or given.dtype == total.dtype or torch.is_autocast_enabled(total.device.type):
        return F.layer_norm(total, shape, weight, bias, eps)
    # The kernel takes any mix of types, and torch does not on every device.
    wide = torch.promote_types(total.dtype, given.dtype)
    weight, bias = (None if t is None else t.to(wide) for t in (weight, bias))
    return F.layer_norm(total.to(wide), shape, weight, bias, eps).to(total.dtype)


def with_offset(weight: Tensor) -> Tensor:
    """What Gemma's RMSNorm multiplies by. In half precision, the sum would lose a small weight."""
    return weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1


def rms_normalize(total: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    y = total.to(torch.promote_types(total.dtype, torch.float32))
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    return y.to(total.dtype) if weight is None else y.to(weight.dtype) * weight
