"""Projection and cross entropy, a chunk of rows at a time.

For a summed loss the gradients are known up to one factor, so forward computes them while a chunk's
logits are at hand, and nothing is projected twice. That fails for per-row losses, and in float16,
where a GradScaler's factor must come first. There backward projects again.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ..reference import cross_entropy as reference
from . import routing
from .arguments import (
    autocast_dtype,
    check_device,
    check_floating,
    check_like,
    check_rate,
    check_tensor,
)
from .host import check_ids, download, read_obstacle, upload
from .library import Gradients, define, trains

# Logits per chunk. A GPU needs tall chunks to keep its matrix products efficient.
CHUNK_LOGITS = {"cuda": 2**26, "other": 2**23}
_FEW_ROWS, _WORDS_PER_SUM = 16, 512


def _scored_rows(
    target: Tensor, words: int, ignore_index: int, device: torch.device
) -> Tensor | None:
    """The rows that count, or None for all of them."""
    (labels,) = download(target)
    check_ids("target", labels, words, "classes", ignore_index)
    scored = labels != ignore_index
    return None if scored.all() else upload(scored.nonzero()[:, 0], device)


def _sum_over_words(d_logits: Tensor, weight: Tensor, out: Tensor) -> None:
    """`d_logits @ weight`, in blocks of words if there are few rows.

    For those a BLAS may add the whole vocabulary in one run, where the many tiny terms are rounded
    against the target's large one. That is up to 14 times the usual error.
    """
    blocks = len(weight) // _WORDS_PER_SUM
    if len(d_logits) >= _FEW_ROWS or blocks < 2 or weight.dtype != torch.float32:
        torch.mm(d_logits, weight, out=out)
        return
    whole, shape = blocks * _WORDS_PER_SUM, (blocks, _WORDS_PER_SUM)
    pieces = d_logits[:, :whole].unflatten(1, shape).transpose(0, 1)
    torch.sum(pieces.bmm(weight[:whole].unflatten(0, shape)), 0, out=out)
    out += d_logits[:, whole:].mm(weight[whole:])


def _forward(
    hidden: Tensor, weight: Tensor, bias: Any, target: Tensor, scales: Any,
    ignore_index: int, smoothing: float, fused: bool, select: bool, per_row: bool,
    hidden_grad: bool, weight_grad: bool, bias_grad: bool, launch: bool = True,
) -> tuple[Any, ...]:  # fmt: skip
    """Returns the loss, and the wanted gradients of its rows' sum under the weights `scales`."""
    wanted = (hidden_grad, weight_grad, bias_grad)
    wide = torch.promote_types(hidden.dtype, torch.float32)
    loss = hidden.new_empty(hidden.shape[:1] if per_row else (), dtype=wide)
    grads: list[Any] = [
        x.new_empty(x.shape) if w else None for x, w in zip((hidden, weight, bias), wanted)
    ]
    if not launch:
        return loss, *grads
    d_hidden, d_weight, d_bias = grads
    words, device = len(weight), hidden.device
    kept = None
    if select and read_obstacle(hidden) is None:
        kept = _scored_rows(target, words, ignore_index, device)
    target = upload(target, device).contiguous()
    if any(wanted):
        scales = loss.new_ones(len(target)) if scales is None else scales.contiguous()
    if kept is not None:
        hidden, target = hidden[kept], target[kept]
        scales = None if scales is None else scales[kept]

    chunk_rows, spare = reference.rows, 0
    if fused:
        # cuBLAS leaves its fastest kernels when rows are not aligned, as 30,522 words are not.
        chunk_rows, spare = kernels.cross_entropy.rows, -words % 16
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    if spare:
        weight, bias = (
            F.pad(weight, (0, 0, 0, spare)),
            bias if bias is None else F.pad(bias, (0, spare)),
        )

    n_rows = len(hidden)
    height = max(CHUNK_LOGITS["cuda" if hidden.is_cuda else "other"] // len(weight), 1)
    height = height if height < 128 else height // 128 * 128
    buffer, losses = hidden.new_empty(min(height, n_rows), len(weight)), loss.new_empty(n_rows)
    d_rows = d_hidden if kept is None or d_hidden is None else torch.empty_like(hidden)
    # Half types would lose the later chunks' share of a long sum.
    sums = [
        x if x is None else (x if n_rows <= height else x.to(loss.dtype)).zero_()
        for x in (d_weight, d_bias)
    ]
    with torch.autocast(device.type, enabled=False):
        for first in range(0, n_rows, height):
            part = slice(first, first + height)
            rows = hidden[part]
            logits = buffer[: len(rows)]
            if bias is None:
                torch.mm(rows, weight.T, out=logits)
            else:
                torch.addmm(bias, rows, weight.T, out=logits)
            part_scales = None if scales is None else scales[part]
            chunk_rows(
                logits, words, target[part], part_scales, ignore_index, smoothing, losses[part]
            )
            if d_rows is not None:
                _sum_over_words(logits, weight, d_rows[part])
            if sums[0] is not None and sums[0].dtype == rows.dtype and not spare:
                sums[0].addmm_(logits.T, rows)
            elif sums[0] is not None:
                sums[0] += logits.T.mm(rows)[:words]
            if sums[1] is not None:
                sums[1] += logits.sum(0, dtype=loss.dtype)[:words]

    for output, total in zip((d_weight, d_bias), sums):
        if output is not total:
            output.copy_(total)
    if d_rows is not d_hidden:
        d_hidden.zero_().index_copy_(0, kept, d_rows)
    if not per_row:
        torch.sum(losses, 0, out=loss)
    elif kept is None:
        loss.copy_(losses)
    else:
        loss.zero_().index_copy_(0, kept, losses)
    return loss, *grads


def _save(
    ctx: Any, outputs: tuple[Any, ...], hidden: Tensor, weight: Tensor, bias: Any, target: Tensor,
    scales: Any, ignore_index: int, smoothing: float, fused: bool, select: bool, per_row: bool,
    *computed: bool,
) -> None:  # fmt: skip
    _, *grads = outputs
    ctx.wanted = (trains(hidden), trains(weight), trains(bias))
    ctx.ready = not per_row and scales is None and computed == ctx.wanted
    ctx.save_for_backward(*(grads if ctx.ready else (hidden, weight, bias, target)))
    ctx.options = (ignore_index, smoothing, fused, select)
    ctx.mark_non_differentiable(*(grad for grad in grads if grad is not None))
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_loss: Tensor | None, *_: None) -> Gradients:
    saved = ctx.saved_tensors
    if d_loss is None:
        return {}
    if ctx.ready:
        grads = [None if grad is None else grad * d_loss for grad in saved]
    else:
        scales = d_loss.expand(saved[0].shape[0])
        _, *grads = _cross_entropy(*saved, scales, *ctx.options, False, *ctx.wanted)
    return dict(zip(("hidden", "weight", "bias"), grads))


_cross_entropy = define(
    "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor target, "
    "Tensor? scales, int ignore_index, float smoothing, bool fused, bool select, bool per_row, "
    "bool d_hidden, bool d_weight, bool d_bias) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    _forward,
    _save,
    _gradients,
)


def projected_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    select: bool,
) -> Tensor:
    """`select=False` is for a caller that has read and checked the labels already."""
    check_floating("hidden", hidden)
    check_floating("weight", weight)
    check_device("weight", weight, hidden.device)
    if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1] or not weight.shape[0]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, expected (classes, {hidden.shape[-1]})"
        )
    check_like("bias", bias, weight.shape[:1], hidden.device)
    check_tensor("target", target)
    if target.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"target must hold integer class indices, got {target.dtype}")
    if target.shape != hidden.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, expected {(*hidden.shape[:-1],)}"
        )
    check_rate(label_smoothing, "label_smoothing")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    low = autocast_dtype(hidden)
    if low is None and weight.dtype != hidden.dtype:
        raise TypeError(f"hidden is {hidden.dtype} and weight is {weight.dtype}, outside autocast")

    fused = routing.use_kernel("linear_cross_entropy", hidden)
    if routing.transform_obstacle() or not routing.is_ordinary(weight):
        options = (ignore_index, label_smoothing, reduction)
        return reference.explicit(hidden, weight, target.to(hidden.device).long(), bias, *options)
    if torch.compiler.is_compiling():  # a copy inside the op would be hidden from its CUDA graphs
        target = target.to(hidden.device)
    elif read_obstacle(hidden):
        target = upload(target, hidden.device)
    rows = hidden.reshape(target.numel(), hidden.shape[-1]).to(low or hidden.dtype)
    per_row = reduction == "none"
    early = torch.is_grad_enabled() and not per_row and rows.dtype != torch.float16
    wanted = [early and trains(x) for x in (rows, weight, bias)]
    loss = _cross_entropy(
        rows, weight, bias, target.flatten().long(), None,
        ignore_index, float(label_smoothing), fused, select, per_row, *wanted,
    )[0]  # fmt: skip
    if reduction == "mean":
        # With every label ignored, torch gives a NaN loss and zero gradients.
        count = upload((target != ignore_index).sum(), loss.device)
        loss = (loss / count.clamp(min=1)).masked_fill(count == 0, torch.nan)
    loss = loss if low else loss.to(hidden.dtype)
    return loss.view(target.shape) if per_row else loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), target)`, without holding all the logits.

    `hidden` is (..., width), `weight` (classes, width) and `target` (...). Ignored rows are not
    projected. Finding them reads `target`, which costs no wait if it is still on the CPU.
    """
    options = (ignore_index, label_smoothing, reduction)
    return projected_loss(hidden, weight, target, bias, *options, select=True)
