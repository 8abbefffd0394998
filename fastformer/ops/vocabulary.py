"""Matmuls over a vocabulary, kept on cuBLAS's fastest kernels.

Those need rows of a multiple of 16 bytes, and logits of 30,522 or 50,265 tokens have no such rows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import routing
from .arguments import autocast, autocast_dtype
from .library import needs_dispatcher

ALIGNMENT = 16  # elements
_SMALL_VOCABULARY = 1024  # below this, another launch costs more than it saves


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
    vocab_size, dtype = len(weight), autocast_dtype(x) or x.dtype
    spare = -vocab_size % ALIGNMENT
    unaligned = x.is_cuda and vocab_size >= _SMALL_VOCABULARY and vocab_size * dtype.itemsize % 16
    if not unaligned or needs_dispatcher(x) or routing.obstacle(x):
        return F.linear(x, weight, bias)
    if not routing.is_ordinary(weight) or (autocast_dtype(weight) or weight.dtype) != dtype:
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled():
        bias = None if bias is None else with_spare_rows(bias, spare, dtype)
        return F.linear(x, with_spare_rows(weight, spare, dtype), bias)[..., :vocab_size]
    # A search has few rows, and a padded copy of the weight would cost more than its matmul.
    rows, weight = autocast(x).reshape(-1, x.shape[-1]), autocast(weight)
    logits, whole = rows.new_empty(len(rows), vocab_size + spare), vocab_size + spare - ALIGNMENT
    for part in (slice(whole), slice(whole, vocab_size)):
        if bias is None:
            torch.mm(rows, weight[part].T, out=logits[:, part])
        else:
            torch.addmm(bias[part].to(dtype), rows, weight[part].T, out=logits[:, part])
    return (
        logits[:, :vocab_size].unflatten(0, x.shape[:-1]) if x.dim() > 1 else logits[0, :vocab_size]
    )


def with_dense_rows(logits: Tensor) -> Tensor:
    """As the search's kernels read them: with any gaps between the rows, and none within."""
    return logits if logits.stride(1) == 1 else logits.contiguous()
