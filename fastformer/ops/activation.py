"""Bias, activation and dropout as one op of the CUDA extension."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import extension
from ..reference import activation as reference
from . import routing
from .arguments import check_floating, check_like, check_rate, seed_for
from .library import define, first_order, watched


def _allocate(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _launch(y: Tensor, x: Tensor, *rest: Any) -> None:
    if x.numel():
        extension.bias_activation(y, x, *rest)


def _allocate_grads(
    dy: Tensor, bias_grad: bool, recompute: bool, x: Tensor, bias: Any, *rest: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    d_bias = bias.new_empty(bias.shape) if bias_grad else None
    return x.new_empty(x.shape), d_bias, x.new_empty(x.shape) if recompute else None


def _launch_grads(
    outputs: tuple[Any, ...], dy: Tensor, bias_grad: bool, recompute: bool, x: Tensor, *rest: Any
) -> None:
    dx, d_bias, y = outputs
    bias, seed, activation, p = rest
    if x.numel():
        extension.bias_activation(y, x, bias, seed, activation, p, (dy, dx, d_bias))
    elif bias_grad:
        d_bias.zero_()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    bias_grad = ctx.needs_input_grad[1]
    dx, d_bias, _ = _activation_backward(dy, bias_grad, False, *ctx.saved_tensors, *ctx.options)
    return dx, d_bias, None, None, None


_INPUTS = "Tensor x, Tensor? bias, Tensor? seed, str activation, float dropout_p"
_activation = define(f"bias_activation({_INPUTS}) -> Tensor", _allocate, _launch, _save, _backward)
_activation_backward = define(
    f"bias_activation_backward(Tensor dy, bool bias_grad, bool recompute, {_INPUTS})"
    " -> (Tensor, Tensor?, Tensor?)",
    _allocate_grads,
    _launch_grads,
)


class _ActivationLinear(torch.autograd.Function):
    """The op and the matrix product after it, which lets backward recompute what lies between.

    That tensor is the widest of a layer, and keeping it would add a third to the layer's memory.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor, *rest: Any) -> Tensor:
        if weight.dtype != x.dtype:  # autocast; autograd casts the gradient back
            weight = weight.to(x.dtype)
        ctx.save_for_backward(weight, x, *rest[:2])
        ctx.options = rest[2:]
        return F.linear(_activation(x, *rest), weight)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs = ctx.saved_tensors
        weight_grad, _, bias_grad = ctx.needs_input_grad[:3]
        d_out = d_out.reshape(-1, d_out.shape[-1])
        # With `out=`, an autocast block around the backward pass cannot change the dtype.
        dy = torch.mm(d_out, weight, out=d_out.new_empty(len(d_out), weight.shape[1]))
        dx, d_bias, y = _activation_backward(dy, bias_grad, weight_grad, *inputs, *ctx.options)
        d_weight = d_out.T.mm(y.view(-1, y.shape[-1])) if weight_grad else None
        return d_weight, dx, d_bias, None, None, None


def activate(
    x: Tensor,
    bias: Tensor | None,
    activation: str,
    *,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
    weight: Tensor | None = None,
) -> Tensor:
    """The op, followed by `F.linear` with `weight` if one is given."""
    if activation not in reference.FUNCTIONS:
        raise ValueError(f"activation must be one of {[*reference.FUNCTIONS]}, got {activation!r}")
    check_floating("x", x)
    check_like("bias", bias, x.shape[-1:], x.device)
    check_rate(dropout_p)
    if routing.use_kernel("bias_activation", x, cuda_cpp=True):
        if bias is not None:
            bias = (bias if bias.dtype in (x.dtype, torch.float32) else bias.float()).contiguous()
        inputs = (x, bias, seed_for(dropout_p, seed, x.device), activation, float(dropout_p))
        if weight is not None and not watched(x) and torch.is_grad_enabled():
            return _ActivationLinear.apply(weight, *inputs)
        y = _activation(*inputs)
    else:
        y = reference.fallback(x, bias, activation, dropout_p)
    return y if weight is None else F.linear(y, weight)


def bias_activation_dropout(
    x: Tensor, bias: Tensor | None, activation: str, *, dropout_p: float = 0.0
) -> Tensor:
    """`dropout(activation(x + bias))`, for "relu", "gelu", "gelu_tanh" or "silu".

    Dropout applies whenever `dropout_p` is positive. `bias` is a Linear's bias, so the result has
    the dtype of `x`, also under autocast.
    """
    return activate(x, bias, activation, dropout_p=dropout_p)
