"""Bias, dropout, residual add and LayerNorm or RMSNorm as one op."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..reference import layer_norm as reference
from ..reference.dropout import Places
from . import hand_offs, routing
from .arguments import (
    autocast_dtype,
    check_floating,
    check_like,
    check_places,
    check_rate,
    places_for,
    seed_for,
)
from .library import Context, Gradients, define, needs_dispatcher, trains

MAX_WIDTH = 16384
DType = torch.dtype | None  # of a result. None leaves that result out.


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    rms: bool = False  # T5's norm: no mean, and a result in the weight's dtype, under autocast too


NO_NORM = Norm(None, None, 0.0)


class _Settings(NamedTuple):
    dropout_p: float
    rms: bool
    dtypes: list[DType]  # of the gradients of x, residual, weight, bias and x_bias


_Outputs = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
_Context = Context[tuple[Tensor | None, ...], _Settings]


def _sum_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    return x.dtype if residual is None or residual.dtype == x.dtype else torch.float32


def _as_matrix(x: Tensor | None) -> tuple[Tensor | None, tuple[int, ...] | None]:
    """With its strides as a matrix. Only leading axes that do not merge cost a copy."""
    if x is None:
        return None, None
    if x.is_contiguous():
        return x, (x.shape[-1], 1)
    x = x.reshape(-1, x.shape[-1])
    return x, x.stride()


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    x_bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    eps: float,
    y_dtype: DType,
    copy_dtype: DType,
    keep_sum: bool,
    rms: bool = False,
    places: Tensor | None = None,
    launch: bool = True,
) -> _Outputs:
    """Returns the normalised rows, a copy of them for the next residual add, the sum, and stats.

    A copy of the same dtype is an alias. It still gets a gradient of its own, which spares an add.
    """
    shape, sum_dtype = x.shape, _sum_dtype(x, residual)
    total = x.new_empty(shape, dtype=sum_dtype) if keep_sum else None
    y = y_copy = stats = None
    if y_dtype is not None:
        y = x.new_empty(shape, dtype=y_dtype)
        stats = x.new_empty((*shape[:-1], 2), dtype=torch.float32)
        if copy_dtype is not None and copy_dtype != y_dtype:
            y_copy = x.new_empty(shape, dtype=copy_dtype)
    if launch and x.numel():
        (rows, x_strides), (residual, strides) = _as_matrix(x), _as_matrix(residual)
        matrix = kernels.layer_norm.Rows(x.device, x.numel() // shape[-1], shape[-1])
        settings = (dropout_p, eps, sum_dtype, rms)
        run = kernels.layer_norm.forward_launch(matrix, x_strides, strides, *settings)
        run(y, y_copy, total, stats, rows, residual, weight, bias, x_bias, None, seed, places)
    return y, y.detach() if y is not None and copy_dtype == y_dtype else y_copy, total, stats


def backward(
    grad: Tensor,
    dy_copy: Tensor | None,
    d_sum: Tensor | None,
    total: Tensor | None,
    stats: Tensor | None,
    weight: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    x_dtype: DType,
    residual_dtype: DType,
    weight_dtype: DType,
    bias_dtype: DType,
    x_bias_dtype: DType,
    rms: bool = False,
    places: Tensor | None = None,
    launch: bool = True,
) -> tuple[Tensor | None, ...]:
    """Returns the five inputs' gradients. `grad` is that of `y`, or without `stats` the sum's."""
    shape = grad.shape
    rows = [t if t is None else grad.new_empty(shape, dtype=t) for t in (x_dtype, residual_dtype)]
    vectors = [
        t if t is None else grad.new_empty(shape[-1], dtype=t)
        for t in (weight_dtype, bias_dtype, x_bias_dtype)
    ]
    if launch and shape[-1]:
        incoming = (None, None, grad) if stats is None else (grad, dy_copy, d_sum)
        matrices, strides = zip(*map(_as_matrix, (*incoming, total)))
        wanted = (*(vector is not None for vector in vectors), False)
        matrix = kernels.layer_norm.Rows(grad.device, grad.numel() // shape[-1], shape[-1])
        settings = (dropout_p, wanted, rms)
        run, reduce, programs = kernels.layer_norm.backward_launches(matrix, strides, *settings)
        sums = (programs, kernels.layer_norm.SUMS, shape[-1])
        partials = None if reduce is None else grad.new_empty(sums, dtype=torch.float32)
        run(*rows, partials, *matrices, stats, weight, seed, None, None, None, places)
        if reduce is not None:
            reduce(partials, *vectors, None)
    return *rows, *vectors


def _save(
    ctx: _Context,
    outputs: _Outputs,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    x_bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    eps: float,
    y_dtype: DType,
    copy_dtype: DType,
    keep_sum: bool,
    rms: bool,
    places: Tensor | None,
) -> None:
    y, _, total, stats = outputs
    if y is None:
        total = None
    elif residual is None and x_bias is None and seed is None:
        total = x
    elif total is None:
        raise RuntimeError("add_norm needs keep_sum=True to be differentiated")
    ctx.save_for_backward(total, stats, weight, seed, places)
    inputs = (x, residual, weight, bias, x_bias)
    dtypes = [t.dtype if t is not None and t.requires_grad else None for t in inputs]
    ctx.settings = _Settings(dropout_p, rms, dtypes)
    ctx.set_materialize_grads(False)
    if stats is not None:
        ctx.mark_non_differentiable(stats)


def _gradients(
    ctx: _Context, dy: Tensor | None, dy_copy: Tensor | None, d_sum: Tensor | None, _: None
) -> Gradients:
    total, stats, weight, seed, places = ctx.saved_tensors
    dropout_p, rms, (x_dtype, residual_dtype, weight_dtype, bias_dtype, x_bias_dtype) = ctx.settings
    if dy is None:
        dy, dy_copy = dy_copy, None
    if dy is None:  # only the sum was used
        if d_sum is None:
            return {}
        dy = d_sum
        d_sum = total = stats = weight = weight_dtype = bias_dtype = None
    alike = seed is None and x_dtype == residual_dtype  # then one tensor is both gradients
    dtypes = (x_dtype, None if alike else residual_dtype, weight_dtype, bias_dtype, x_bias_dtype)
    dx, d_residual, d_weight, d_bias, d_x_bias = _backward_op(
        dy, dy_copy, d_sum, total, stats, weight, seed, dropout_p, *dtypes, rms, places
    )
    d_residual = dx if alike else d_residual
    return {"x": dx, "residual": d_residual, "weight": d_weight, "bias": d_bias, "x_bias": d_x_bias}


_forward_op = define(
    "add_norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? x_bias, "
    "Tensor? seed, float dropout_p, float eps, ScalarType? y_dtype, ScalarType? twin_dtype, "
    "bool keep_sum, bool rms=False, Tensor? places=None) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    forward,
    _save,
    _gradients,
)
_backward_op = define(
    "add_norm_backward(Tensor grad, Tensor? d_twin, Tensor? d_sum, Tensor? total, Tensor? stats, "
    "Tensor? weight, Tensor? seed, float dropout_p, ScalarType? dx, ScalarType? d_residual, "
    "ScalarType? d_weight, ScalarType? d_bias, ScalarType? d_x_bias, bool rms=False, "
    "Tensor? places=None) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    backward,
)


def hand_off_reason(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> str | None:
    """Why torch should take this LayerNorm, which has nothing to fuse."""
    if not hand_offs.are_open(x):
        return None
    learns = torch.is_grad_enabled() and any(map(trains, (x, weight, bias)))
    rule = hand_offs.find(hand_offs.LAYER_NORM, x.numel(), x, learns)
    return rule and hand_offs.reason(rule)


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm | None,
    *,
    x_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
    pre_norm: bool = False,
    for_matmul: bool = False,
    places: Places | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns what the next sublayer reads, and what its output is added to.

    The first is the normalised sum, or with no `norm` the sum. The second is the sum if `pre_norm`,
    and else equals the first. `for_matmul` promises that only matmuls read the first, so
    it may come in autocast's dtype. With `places`, each row is dropped as in the whole batch.
    """
    weight, bias, eps, rms = norm or NO_NORM
    check_floating("x", x)
    check_rate(dropout_p)
    check_places(places, x)
    device, width = x.device, x.shape[-1:]
    check_like("residual", residual, x.shape, device)
    for name, vector in (("weight", weight), ("bias", bias), ("x_bias", x_bias)):
        check_like(name, vector, width, device)
    limit = None
    if width[0] > MAX_WIDTH:
        limit = f"width {width[0]} is over {MAX_WIDTH}"
    elif any(t is not None and t.dtype == torch.float64 for t in (residual, weight, bias)):
        limit = "the kernels do not take torch.float64"
    bare = residual is None and x_bias is None and not dropout_p
    if bare and not (limit or norm is None or rms or for_matmul):
        limit = hand_off_reason(x, weight, bias)

    y: Tensor | None
    total: Tensor | None
    if not routing.use_kernel("add_norm", x, limit):
        total = reference.dropout_add(x, residual, x_bias, dropout_p, places)
        if rms:
            y = reference.rms_normalize(total, weight, eps)
        else:
            y = total if norm is None else reference.normalize(total, weight, bias, eps)
        return y, total if pre_norm else y

    y_dtype = copy_dtype = None
    keep_sum = True
    if norm is not None:
        low = autocast_dtype(x)
        # CUDA's autocast runs LayerNorm in float32.
        y_dtype = full = _sum_dtype(x, residual) if low is None else torch.float32
        if rms and weight is not None:
            y_dtype = full = weight.dtype
        training = torch.is_grad_enabled() or torch.compiler.is_exporting()
        if for_matmul:
            y_dtype = low or full
            # A registered op must not return an alias.
            if not pre_norm and (y_dtype != full or (training and not needs_dispatcher(x))):
                copy_dtype = full
        keep_sum = not bare and (pre_norm or training)
    weight, bias, x_bias = (t if t is None else t.contiguous() for t in (weight, bias, x_bias))
    seed, rows = seed_for(dropout_p, seed, device), places_for(dropout_p, places)
    settings = (float(dropout_p), float(eps), y_dtype, copy_dtype, keep_sum, rms)
    y, y_copy, total, _ = _forward_op(x, residual, weight, bias, x_bias, seed, *settings, rows)
    if y is None:
        assert total is not None
        return total, total
    if pre_norm:
        return y, x if total is None else total
    return y, y if y_copy is None else y_copy


def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    dropout_p: float = 0.0,
    eps: float = 1e-5,
    x_bias: Tensor | None = None,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`layer_norm(residual + dropout(x + x_bias))` over the last axis.

    Args:
        x: (..., width).
        residual: Of the shape of `x`, or None.
        weight, bias: The norm's, each (width,) or None.
        dropout_p: It applies whenever it is positive, so pass 0 outside training.
        eps: Is added to the variance.
        x_bias: (width,), or None. It is a Linear's bias, so it does not widen the dtype of `x`.
        return_sum: Return (normalised, sum), as a pre-norm stack needs.

    Example:
        >>> x, residual = torch.randn(2, 4, 8)
        >>> y = dropout_add_layer_norm(x, residual, torch.ones(8), None, dropout_p=0.1)
    """
    norm = Norm(weight, bias, eps)
    pair = add_norm(x, residual, norm, x_bias=x_bias, dropout_p=dropout_p, pre_norm=return_sum)
    return pair if return_sum else pair[0]
