"""Dropout for the fallbacks."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import compat
from .rates import dropout_constants


class Places(NamedTuple):
    """Where the rows of a packed or narrowed batch stand in the whole one.

    Dropout gives each row the mask of its place, so one seed drops the same elements of a token
    however the batch is laid out.
    """

    rows: Tensor  # int64: for each row of the flattened input, its row in the whole batch
    total: int  # the rows of the whole batch


def draws_cheaply(x: Tensor) -> bool:
    """Whether `dropout` has something better than torch's for `x`."""
    return (
        x.device.type == "cpu"
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not compat.in_func_transform()
    )


def _cheap_factors(x: Tensor, p: float, places: Places | None) -> Tensor:
    """Torch's CPU dropout draws one number per element, which takes a sixth of a training step.

    Here a 64-bit draw serves four elements, with the rate exact to 2^-16 as in the kernels.
    """
    threshold, rescale = dropout_constants(p)
    count = x.numel() if places is None else places.total * x.shape[-1]
    draws = torch.empty((count + 3) // 4, dtype=torch.int64, device=x.device)
    bits = draws.random_(-(2**63), None).view(torch.int16)[:count]
    if places is not None:
        bits = bits.view(places.total, x.shape[-1]).index_select(0, places.rows)
    return bits.view(x.shape).ge_(threshold - 2**15).to(x.dtype).mul_(rescale)


def _laid_out_afresh(x: Tensor) -> Tensor:
    """On a GPU, torch's mask follows the order of `x` in memory, and the alignment of its start."""
    if not torch.compiler.is_compiling() and x.storage_offset():
        return x.clone(memory_format=torch.contiguous_format)
    return x.contiguous()


def dropout(x: Tensor, p: float, places: Places | None = None) -> Tensor:
    """With `places`, it draws the whole batch's mask, so the generator advances as without them."""
    if not p:
        return x
    if draws_cheaply(x):
        return x * _cheap_factors(x, p, places)
    if places is None:
        return F.dropout(_laid_out_afresh(x), p)
    # In the dtype of `x`, because on a GPU the mask depends on the size of an element too.
    kept = F.dropout(x.new_ones(places.total, x.shape[-1]), p) != 0
    return x * kept.index_select(0, places.rows).view(x.shape) * (1 / (1 - p) if p < 1 else 0.0)
