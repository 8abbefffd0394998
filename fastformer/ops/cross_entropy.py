"""Projection and cross entropy, a chunk of rows at a time.

For a summed loss the gradients are known up to one factor, so forward computes them while a chunk's
logits are at hand, and nothing is projected twice. That fails for per-row losses, and in float16,
where a GradScaler's factor must come first. There backward projects again.
"""

from functools import wraps
from typing import Any, NamedTuple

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
from .library import Context, Gradients, define, trains
from .vocabulary import ALIGNMENT, with_spare_rows

# Each chunk passes over the weight twice and over its gradient twice, so it has to be tall. It may
# have CHUNK_LOGITS logits, or LEAST_ROWS rows if those are more and fit MOST_BYTES.
CHUNK_LOGITS = {"cuda": 2**26, "other": 2**23}
LEAST_ROWS = {"cuda": 2048, "other": 256}
MOST_BYTES = 2**30
_FEW_ROWS, _TOKENS_PER_SUM = 16, 512
_COLUMNS_OF_ONES = 8  # one would do, but the rows have to stay aligned


class _Settings(NamedTuple):
    shared: tuple[int, float, bool, bool]  # the arguments from ignore_index to select
    wanted: tuple[bool, bool, bool]  # the gradients of hidden, weight and bias
    ready: bool  # whether forward saved those gradients, and not its inputs


_Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
_Context = Context[tuple[Tensor | None, ...], _Settings]


def _chunk_height(n_rows: int, vocab_size: int, like: Tensor) -> int:
    kind = "cuda" if like.is_cuda else "other"
    most = max(CHUNK_LOGITS[kind] // vocab_size, LEAST_ROWS[kind])
    most = max(min(most, MOST_BYTES // (vocab_size * like.itemsize)), 1)
    if most < 128:
        return most
    chunks = max(-(-n_rows // (most // 128 * 128)), 1)
    return max(-(-n_rows // (chunks * 128)), 1) * 128  # alike, so that the last is no sliver


def _scored_rows(
    target: Tensor, vocab_size: int, ignore_index: int, device: torch.device
) -> Tensor | None:
    """The rows that count, or None for all of them."""
    (labels,) = download(target)
    check_ids("target", labels, vocab_size, "classes", ignore_index)
    scored = labels != ignore_index
    return None if scored.all() else upload(scored.nonzero()[:, 0], device)


def _sum_over_vocabulary(d_logits: Tensor, weight: Tensor, out: Tensor) -> None:
    """`d_logits @ weight`, in blocks of the vocabulary if there are few rows.

    For those a BLAS may add the whole vocabulary in one run, where the many tiny terms are rounded
    against the target's large one. That is up to 14 times the usual error.
    """
    blocks = len(weight) // _TOKENS_PER_SUM
    if len(d_logits) >= _FEW_ROWS or blocks < 2 or weight.dtype != torch.float32:
        torch.mm(d_logits, weight, out=out)
        return
    whole, shape = blocks * _TOKENS_PER_SUM, (blocks, _TOKENS_PER_SUM)
    pieces = d_logits[:, :whole].unflatten(1, shape).transpose(0, 1)
    torch.sum(pieces.bmm(weight[:whole].unflatten(0, shape)), 0, out=out)
    out += d_logits[:, whole:].mm(weight[whole:])


def _add_matmul(total: Tensor, a: Tensor, b: Tensor, first: bool, fused: bool) -> None:
    """`total += a @ b`, inside the matmul where that is possible. `first` overwrites."""
    beta = 0 if first else 1
    in_half = a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=beta)
    elif fused and not in_half:
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    else:
        total.copy_(a.mm(b)) if first else total.add_(a.mm(b))


def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    scales: Tensor | None,
    ignore_index: int,
    smoothing: float,
    fused: bool,
    select: bool,
    per_row: bool,
    hidden_grad: bool,
    weight_grad: bool,
    bias_grad: bool,
    class_weight: Tensor | None = None,
    launch: bool = True,
    *,
    tokens: Tensor | None = None,
) -> _Outputs:
    """Returns the loss, and the wanted gradients of its rows' sum under the weights `scales`.

    Any `tokens` receives the likeliest class of each row that is scored.
    """
    (vocab_size, width), device = weight.shape, hidden.device
    wide = torch.promote_types(hidden.dtype, torch.float32)
    spare = -vocab_size % ALIGNMENT if fused else 0
    # Beside columns of ones, the weight's matmul sums the bias's gradient too, which spares a
    # pass over the logits.
    ones = _COLUMNS_OF_ONES if fused and weight_grad and bias_grad else 0
    loss = hidden.new_empty(hidden.shape[:1] if per_row else (), dtype=wide)
    d_hidden = hidden.new_empty(hidden.shape) if hidden_grad else None
    d_bias = bias.new_empty(vocab_size) if bias_grad and bias is not None else None
    d_weight = sums = None
    if weight_grad and weight.dtype == wide:
        sums = weight.new_empty(vocab_size + spare, width + ones)
        d_weight = sums[:vocab_size, :width]
    elif weight_grad:
        d_weight = weight.new_empty(vocab_size, width)
    if not launch:
        return loss, d_hidden, d_weight, d_bias

    kept = None
    if select and read_obstacle(hidden) is None:
        kept = _scored_rows(target, vocab_size, ignore_index, device)
    target = upload(target, device).contiguous()
    if hidden_grad or weight_grad or bias_grad:
        scales = loss.new_ones(len(target)) if scales is None else scales.contiguous()
    if kept is not None:
        hidden, target = hidden[kept], target[kept]
        scales = None if scales is None else scales[kept]
    weight = with_spare_rows(weight, spare, hidden.dtype)
    bias = None if bias is None else with_spare_rows(bias, spare, hidden.dtype)

    n_rows, chunk_rows = len(hidden), kernels.cross_entropy.rows if fused else reference.rows
    height = _chunk_height(n_rows, len(weight), hidden)
    buffer, losses = hidden.new_empty(min(height, n_rows), len(weight)), loss.new_empty(n_rows)
    d_rows = d_hidden if kept is None or d_hidden is None else torch.empty_like(hidden)
    if weight_grad and sums is None:  # a half type would lose the later chunks' share of a sum
        sums = (weight if n_rows <= height else loss).new_empty(vocab_size + spare, width + ones)
    if sums is not None and not n_rows:
        sums.zero_()
    summed = F.pad(hidden, (0, ones), value=1.0) if ones else hidden
    bias_sums = loss.new_zeros(vocab_size) if bias_grad and not ones else None
    with torch.autocast(device.type, enabled=False):
        for first in range(0, n_rows, height):
            part = slice(first, first + height)
            rows = hidden[part]
            logits = buffer[: len(rows)]
            if bias is None:
                torch.mm(rows, weight.T, out=logits)
            else:
                torch.addmm(bias, rows, weight.T, out=logits)
            if tokens is not None:  # before the gradient overwrites the logits
                tokens[part if kept is None else kept[part]] = logits[:, :vocab_size].argmax(1)
            labels = reference.Labels(target[part], ignore_index, smoothing, class_weight)
            own_scales = None if scales is None else scales[part]
            chunk_rows(logits, vocab_size, labels, own_scales, losses[part])
            if d_rows is not None:
                _sum_over_vocabulary(logits, weight, d_rows[part])
            if sums is not None:
                _add_matmul(sums, logits.T, summed[part], first == 0, fused)
            if bias_sums is not None:
                bias_sums += logits.sum(0, dtype=wide)[:vocab_size]

    if sums is not None and d_weight is not None and d_weight.dtype != wide:
        d_weight.copy_(sums[:vocab_size, :width])
    if sums is not None and ones:
        bias_sums = sums[:vocab_size, width]
    if d_bias is not None and bias_sums is not None:
        d_bias.copy_(bias_sums)
    if kept is not None and d_hidden is not None and d_rows is not None:
        d_hidden.zero_().index_copy_(0, kept, d_rows)
    if not per_row:
        torch.sum(losses, 0, out=loss)
    elif kept is None:
        loss.copy_(losses)
    else:
        loss.zero_().index_copy_(0, kept, losses)
    return loss, d_hidden, d_weight, d_bias


@wraps(_forward)  # `define` reads the names of the arguments from the signature
def _forward_with_tokens(hidden: Tensor, *args: Any, launch: bool = True) -> Any:
    tokens = hidden.new_zeros(hidden.shape[:1], dtype=torch.int64)
    return *_forward(hidden, *args, launch=launch, tokens=tokens), tokens  # type: ignore[misc]


def _save(
    ctx: _Context,
    outputs: _Outputs,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    scales: Tensor | None,
    ignore_index: int,
    smoothing: float,
    fused: bool,
    select: bool,
    per_row: bool,
    hidden_grad: bool,
    weight_grad: bool,
    bias_grad: bool,
    class_weight: Tensor | None,
) -> None:
    grads, computed = outputs[1:4], (hidden_grad, weight_grad, bias_grad)
    wanted = (trains(hidden), trains(weight), trains(bias))
    ready = not per_row and scales is None and computed == wanted
    ctx.save_for_backward(*(grads if ready else (hidden, weight, bias, target, class_weight)))
    ctx.settings = _Settings((ignore_index, smoothing, fused, select), wanted, ready)
    ctx.mark_non_differentiable(*(grad for grad in grads if grad is not None))
    ctx.set_materialize_grads(False)


def _gradients(ctx: _Context, d_loss: Tensor | None, *unused: None) -> Gradients:
    saved, (shared, wanted, ready) = ctx.saved_tensors, ctx.settings
    if d_loss is None:
        return {}
    if ready:
        grads = [None if grad is None else grad * d_loss for grad in saved]
    else:
        hidden, *others, class_weight = saved
        assert hidden is not None
        scales = d_loss.expand(hidden.shape[0])
        _, *grads = _cross_entropy(hidden, *others, scales, *shared, False, *wanted, class_weight)
    return dict(zip(("hidden", "weight", "bias"), grads))


_INPUTS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? scales, int ignore_index, "
    "float smoothing, bool fused, bool select, bool per_row, bool d_hidden, bool d_weight, "
    "bool d_bias, Tensor? class_weight=None"
)
_OUTPUTS = "Tensor, Tensor?, Tensor?, Tensor?"
_cross_entropy = define(
    f"linear_cross_entropy({_INPUTS}) -> ({_OUTPUTS})", _forward, _save, _gradients
)
# An op of its own, since exported programs hold the first one's outputs.
_with_tokens = define(
    f"linear_cross_entropy_with_tokens({_INPUTS}) -> ({_OUTPUTS}, Tensor)",
    _forward_with_tokens,
    _save,
    _gradients,
)


def _total_weight(
    target: Tensor, ignore_index: int, class_weight: Tensor | None, device: torch.device
) -> Tensor:
    if class_weight is None:
        return upload((target != ignore_index).sum(), device)
    target = upload(target, device)
    own = class_weight[target.clamp(0, len(class_weight) - 1)]
    return own.masked_fill(target == ignore_index, 0).sum()


def loss_and_tokens(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    select: bool,
    class_weight: Tensor | None = None,
    wide: bool = False,
    predicts: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`select=False` is for a caller that has read and checked the labels already.

    With `wide`, the loss of half types is float32 outside autocast too. With `predicts`, the second
    result has each scored row's likeliest class, and is flat.
    """
    check_floating("hidden", hidden)
    check_floating("weight", weight)
    check_device("weight", weight, hidden.device)
    if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1] or not weight.shape[0]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, expected (classes, {hidden.shape[-1]})"
        )
    check_like("bias", bias, weight.shape[:1], hidden.device)
    check_like("class_weight", class_weight, weight.shape[:1], hidden.device)
    if trains(class_weight) and torch.is_grad_enabled():
        raise ValueError("class_weight requires a gradient, and as in torch it cannot get one")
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
        target = target.to(hidden.device).long()
        options = (ignore_index, label_smoothing, reduction)
        loss = reference.explicit(hidden, weight, target, bias, *options, class_weight=class_weight)
        return loss, F.linear(hidden, weight, bias).argmax(-1).flatten() if predicts else None
    if torch.compiler.is_compiling():  # a copy inside the op would be hidden from its CUDA graphs
        target = target.to(hidden.device)
    elif read_obstacle(hidden):
        target = upload(target, hidden.device)
    rows = hidden.reshape(target.numel(), hidden.shape[-1]).to(low or hidden.dtype)
    per_row = reduction == "none"
    early = torch.is_grad_enabled() and not per_row and rows.dtype != torch.float16
    wanted = [early and trains(x) for x in (rows, weight, bias)]
    if class_weight is not None:
        class_weight = class_weight.to(torch.promote_types(rows.dtype, torch.float32)).contiguous()
    inputs = (rows, weight, bias, target.flatten().long())
    shared = (ignore_index, float(label_smoothing), fused, select)
    op = _with_tokens if predicts else _cross_entropy
    loss, *others = op(*inputs, None, *shared, per_row, *wanted, class_weight)
    if reduction == "mean":
        # With every label ignored, torch gives a NaN loss and zero gradients.
        total = _total_weight(target, ignore_index, class_weight, loss.device)
        loss = (loss / total.masked_fill(empty := total == 0, 1)).masked_fill(empty, torch.nan)
    loss = loss if low or wide else loss.to(hidden.dtype)
    return loss.view(target.shape) if per_row else loss, others[-1] if predicts else None


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    class_weight: Tensor | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), target)`, without holding all the logits.

    Args:
        hidden: (..., width).
        weight: (classes, width).
        target: (...) class indices. It is read on the host, which costs no wait if it is there.
        bias: (classes,), or None.
        ignore_index: Rows with this target are neither projected nor scored.
        label_smoothing, reduction: As in torch's loss.
        class_weight: (classes,), which torch's loss calls `weight`.

    Example:
        >>> loss = linear_cross_entropy(torch.randn(2, 8), torch.randn(50, 8), torch.tensor([3, 7]))
    """
    options = (ignore_index, label_smoothing, reduction)
    return loss_and_tokens(hidden, weight, target, bias, *options, True, class_weight)[0]
