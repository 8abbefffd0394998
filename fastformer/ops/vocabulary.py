"""Matrix products over a vocabulary, kept on cuBLAS's fastest kernels.

Those need rows of a multiple of 16 bytes, and logits of 30,522 or 50,265 words have no such rows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import routing
from .arguments import autocast, autocast_dtype
from .library import needs_dispatcher

ALIGNMENT = 16  # elements
_FEW_WORDS = 1024  # below this, another launch costs more than it saves


def with_spare_rows(x: Tensor, spare: int, dtype: torch.dtype) -> Tensor:
    """A weight or a bias in `dtype`, with rows of zeros after it. It is copied at most once."""
    if not spare:
        return x.to(dtype)
    padded = x.new_empty(len(x) + spare, *x.shape[1:], dtype=dtype)
    padded[len(x) :].zero_()
    padded[: len(x)].copy_(x)
    return padded


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, whose result on a GPU may have gaps between its rows."""
    words, dtype = len(weight), autocast_dtype(x) or x.dtype
    spare = -words % ALIGNMENT
    unaligned = x.is_cuda and words >= _FEW_WORDS and words * dtype.itemsize % 16
    if not unaligned or needs_dispatcher(x) or routing.obstacle(x):
        return F.linear(x, weight, bias)
    if not routing.is_ordinary(weight) or (autocast_dtype(weight) or weight.dtype) != dtype:
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled():
        bias = None if bias is None else with_spare_rows(bias, spare, dtype)
        return F.linear(x, with_spare_rows(weight, spare, dtype), bias)[..., :words]
    # A search has few rows, and a padded copy of the weight would cost more than its product.
    rows, weight = autocast(x).reshape(-1, x.shape[-1]), autocast(weight)
    logits, whole = rows.new_empty(len(rows), words + spare), words + spare - ALIGNMENT
    for part in (slice(whole), slice(whole, words)):
        if bias is None:
            torch.mm(rows, weight[part].T, out=logits[:, part])
        else:
            torch.addmm(bias[part].to(dtype), rows, weight[part].T, out=logits[:, part])
    return logits[:, :words].unflatten(0, x.shape[:-1]) if x.dim() > 1 else logits[0, :words]


def with_dense_rows(logits: Tensor) -> Tensor:
    """As the search's kernels read them: with any gaps between the rows, and none within."""
    return logits if logits.stride(1) == 1 else logits.contiguous()
