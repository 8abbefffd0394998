"""Bias, dropout, residual add and LayerNorm as one op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..reference import layer_norm as reference
from . import routing
from .arguments import autocast_dtype, check_floating, check_like, check_rate, seed_for
from .library import define, watched

MAX_WIDTH = 16384


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float


def _sum_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    return x.dtype if residual is None or residual.dtype == x.dtype else torch.float32


def _allocate(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor | None, ...]:
    y_dtype, twin_dtype, keep_sum = rest[-3:]
    total = x.new_empty(x.shape, dtype=_sum_dtype(x, residual)) if keep_sum else None
    if y_dtype is None:
        return None, None, total, None
    y = x.new_empty(x.shape, dtype=y_dtype)
    twin = None
    if twin_dtype is not None:
        twin = y.detach() if twin_dtype == y_dtype else x.new_empty(x.shape, dtype=twin_dtype)
    return y, twin, total, x.new_empty((*x.shape[:-1], 2), dtype=torch.float32)


def _launch(outputs: tuple[Any, ...], x: Tensor, residual: Tensor | None, *rest: Any) -> None:
    from ..kernels import layer_norm

    weight, bias, x_bias, seed, p, eps, y_dtype, twin_dtype, _ = rest
    if twin_dtype == y_dtype:
        outputs = (outputs[0], None, *outputs[2:])
    if x.numel():
        vectors = (weight, bias, x_bias)
        layer_norm.forward(outputs, x, residual, vectors, seed, p, eps, _sum_dtype(x, residual))


def _allocate_grads(grad: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    dtypes = rest[-5:]
    shapes = (grad.shape,) * 2 + (grad.shape[-1:],) * 3
    return tuple(None if t is None else grad.new_empty(s, dtype=t) for s, t in zip(shapes, dtypes))


def _launch_grads(
    grads: tuple[Any, ...], grad: Tensor, d_twin: Any, d_sum: Any, *rest: Any
) -> None:
    from ..kernels import layer_norm

    total, stats, weight, seed, p = rest[:5]
    incoming = (None, None, grad) if stats is None else (grad, d_twin, d_sum)
    if grad.shape[-1]:
        layer_norm.backward(grads[:2], grads[2:], incoming, total, stats, weight, seed, p)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, residual, weight, _, x_bias, seed, ctx.p = inputs[:7]
    y, _, total, stats = output
    if y is None:
        total = None
    elif residual is None and x_bias is None and seed is None:
        total = x
    elif total is None:
        raise RuntimeError("add_norm needs keep_sum=True to be differentiated")
    ctx.save_for_backward(total, stats, weight, seed)
    ctx.dtypes = [None if t is None else t.dtype for t in inputs[:5]]
    ctx.set_materialize_grads(False)
    if stats is not None:
        ctx.mark_non_differentiable(stats)


def _backward(ctx: Any, dy: Any, d_twin: Any, d_sum: Any, _: None) -> tuple[Tensor | None, ...]:
    total, stats, weight, seed = ctx.saved_tensors
    dtypes = [dtype if needed else None for dtype, needed in zip(ctx.dtypes, ctx.needs_input_grad)]
    if dy is None:
        dy, d_twin = d_twin, None
    if dy is None:  # only the sum was used
        if d_sum is None:
            return (None,) * 11
        dy, d_sum, total, stats, weight = d_sum, None, None, None, None
        dtypes[2] = dtypes[3] = None
    shared = seed is None and dtypes[0] is not None and dtypes[0] == dtypes[1]
    if shared:
        dtypes[1] = None
    dx, d_residual, *rest = _add_norm_backward(
        dy, d_twin, d_sum, total, stats, weight, seed, ctx.p, *dtypes
    )
    return dx, dx if shared else d_residual, *rest, *(None,) * 6


_add_norm = define(
    "add_norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? x_bias, "
    "Tensor? seed, float dropout_p, float eps, ScalarType? y_dtype, ScalarType? twin_dtype, "
    "bool keep_sum) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _allocate,
    _launch,
    _save,
    _backward,
)
_add_norm_backward = define(
    "add_norm_backward(Tensor grad, Tensor? d_twin, Tensor? d_sum, Tensor? total, Tensor? stats, "
    "Tensor? weight, Tensor? seed, float dropout_p, ScalarType? dx, ScalarType? d_residual, "
    "ScalarType? d_weight, ScalarType? d_bias, ScalarType? d_x_bias)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _allocate_grads,
    _launch_grads,
)


def norm_autocasts_to_float32(device: torch.device) -> bool:
    """CUDA's autocast runs LayerNorm in float32, and the CPU's leaves it alone."""
    return device.type == "cuda"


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
) -> tuple[Tensor, Tensor]:
    """Returns what the next sublayer reads, and what its output is added to.

    The first is the normalised sum, or with no `norm` the sum. The second is the sum if `pre_norm`,
    and else equals the first. `for_matmul` promises that only matrix products read the first, so
    it may come in autocast's dtype.
    """
    weight, bias, eps = norm or (None, None, 0.0)
    check_floating("x", x)
    check_rate(dropout_p)
    device, width = x.device, x.shape[-1:]
    check_like("residual", residual, x.shape, device)
    for name, vector in (("weight", weight), ("bias", bias), ("x_bias", x_bias)):
        check_like(name, vector, width, device)
    limit = None
    if width[0] > MAX_WIDTH:
        limit = f"width {width[0]} is over {MAX_WIDTH}"
    elif any(t is not None and t.dtype == torch.float64 for t in (residual, weight, bias)):
        limit = "the kernels do not take torch.float64"

    if not routing.use_kernel("add_norm", x, limit):
        total = reference.dropout_add(x, residual, x_bias, dropout_p)
        y = total if norm is None else reference.normalize(total, weight, bias, eps)
        return y, total if pre_norm else y

    y_dtype = twin_dtype = None
    keep_sum = True
    if norm is not None:
        low = autocast_dtype(x)
        widened = low is not None and norm_autocasts_to_float32(device)
        y_dtype = full = torch.float32 if widened else _sum_dtype(x, residual)
        training = torch.is_grad_enabled() or torch.compiler.is_exporting()
        if for_matmul:
            y_dtype = low or full
            # A twin of the same dtype is an alias, which a registered op must not return.
            if not pre_norm and (y_dtype != full or (training and not watched(x))):
                twin_dtype = full
        bare = residual is None and x_bias is None and not dropout_p
        keep_sum = not bare and (pre_norm or training)
    weight, bias, x_bias = (t if t is None else t.contiguous() for t in (weight, bias, x_bias))
    y, twin, total, _ = _add_norm(
        x, residual, weight, bias, x_bias, seed_for(dropout_p, seed, device),
        float(dropout_p), float(eps), y_dtype, twin_dtype, keep_sum,
    )  # fmt: skip
    if y is None:
        return total, total
    if pre_norm:
        return y, x if total is None else total
    return y, y if twin is None else twin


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

    With `return_sum`, returns (normalised, sum), as a pre-norm stack needs. Dropout applies
    whenever `dropout_p` is positive. `x_bias` is a Linear's bias, so it does not widen `x`.
    """
    norm = Norm(weight, bias, eps)
    pair = add_norm(x, residual, norm, x_bias=x_bias, dropout_p=dropout_p, pre_norm=return_sum)
    return pair if return_sum else pair[0]
