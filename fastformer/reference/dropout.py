"""Dropout for the fallbacks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import compat
from .rates import dropout_constants


def draws_cheaply(x: Tensor) -> bool:
    """Whether `dropout` has something better than torch's for `x`."""
    return (
        x.device.type == "cpu"
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not compat.in_func_transform()
    )


def dropout(x: Tensor, p: float) -> Tensor:
    """Torch's CPU dropout draws one number per element, which takes a sixth of a training step.

    Here a 64-bit draw serves four elements, with the rate exact to 2^-16 as in the kernels.
    """
    if not p:
        return x
    if not draws_cheaply(x):
        return F.dropout(x, p)
    threshold, rescale = dropout_constants(p)
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64, device=x.device)
    bits = words.random_(-(2**63), None).view(torch.int16)[: x.numel()].view(x.shape)
    return x * bits.ge_(threshold - 2**15).to(x.dtype).mul_(rescale)
