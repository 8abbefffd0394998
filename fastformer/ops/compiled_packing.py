"""Skipping padding under a compiler, whose shapes cannot depend on a mask.

The real tokens are moved to the front of a matrix that keeps the padded batch's size. Only these
ops know where they end, and a compiler does not look inside them. Inside a CUDA graph the host
cannot know it either, so there they compute all rows.
"""

import weakref

import torch
import torch.nn.functional as F
from torch import Tensor

from .arguments import autocast
from .host import is_capturing
from .library import Context, Gradients, define, trains

# The last entry of each `starts` that `pack_tokens` has made, so that no matmul waits to read it.
_counts: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def _pack(kept: Tensor, launch: bool = True) -> tuple[Tensor, Tensor]:
    """From (sequences, length) flags, all flattened positions with the kept ones first.

    The second result has each sequence's start among those, and the count of the kept ones.
    """
    if not launch:
        order = kept.new_empty(kept.numel(), dtype=torch.int64)
        return order, kept.new_empty(kept.shape[0] + 1, dtype=torch.int32)
    order = kept.flatten().logical_not().to(torch.uint8).argsort(stable=True)
    starts = F.pad(kept.sum(1).cumsum(0), (1, 0)).int()
    if not is_capturing():
        _counts[starts.untyped_storage()] = int(starts[-1])
    return order, starts


pack_tokens = define("pack_tokens(Tensor kept) -> (Tensor, Tensor)", _pack)


def _real_rows(x: Tensor, starts: Tensor) -> int:
    if is_capturing():
        return len(x)
    count = _counts.get(starts.untyped_storage())
    return int(starts[-1]) if count is None else count  # as after offloading, which copies it


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor, launch: bool = True
) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[0])
    if launch:
        rows = _real_rows(x, starts)
        if bias is None:
            torch.mm(x[:rows], weight.T, out=out[:rows])
        else:
            torch.addmm(bias, x[:rows], weight.T, out=out[:rows])
        out[rows:].zero_()
    return out


def _backward(
    d_out: Tensor, x: Tensor | None, weight: Tensor | None, starts: Tensor, launch: bool = True
) -> tuple[Tensor | None, Tensor | None]:
    """The input's gradient if `weight` is given, and the weight's if `x` is."""
    dx = None if weight is None else d_out.new_empty(d_out.shape[0], weight.shape[1])
    d_weight = None if x is None else d_out.new_empty(d_out.shape[1], x.shape[1])
    rows = _real_rows(d_out, starts) if launch else 0
    if launch and dx is not None and weight is not None:
        torch.mm(d_out[:rows], weight, out=dx[:rows])
        dx[rows:].zero_()
    if launch and x is not None:
        torch.mm(d_out[:rows].T, x[:rows], out=d_weight)
    return dx, d_weight


_Context = Context[tuple[Tensor | None, Tensor | None, Tensor], bool]


def _save(
    ctx: _Context, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor
) -> None:
    ctx.save_for_backward(x if trains(weight) else None, weight if trains(x) else None, starts)
    ctx.settings = trains(bias)


def _gradients(ctx: _Context, d_out: Tensor) -> Gradients:
    (x, weight, starts), bias_trains = ctx.saved_tensors, ctx.settings
    dx, d_weight = (None, None) if x is weight is None else _backward_op(d_out, x, weight, starts)
    # No one reads the rows past the real ones, so their gradient is zero.
    return {"x": dx, "weight": d_weight, "bias": d_out.sum(0) if bias_trains else None}


_forward_op = define(
    "token_linear(Tensor x, Tensor weight, Tensor? bias, Tensor starts) -> Tensor",
    _forward,
    _save,
    _gradients,
)
_backward_op = define(
    "token_linear_backward(Tensor d_out, Tensor? x, Tensor? weight, Tensor starts)"
    " -> (Tensor?, Tensor?)",
    _backward,
)


def token_linear(x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor) -> Tensor:
    """`F.linear` for the rows of `x` before `starts[-1]`. The others are of no use afterwards."""
    if type(weight) not in (Tensor, torch.nn.Parameter):  # such as a DTensor
        return F.linear(x, weight, bias)
    bias = None if bias is None else autocast(bias)
    return _forward_op(autocast(x), autocast(weight), bias, starts)
