"""Bias, activation and dropout as one op of the CUDA extension.

With `gated` there is no bias, and the activation of the first half of `x` multiplies the second.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import extension
from ..reference import activation as reference
from ..reference.dropout import Places
from . import routing
from .arguments import check_floating, check_like, check_places, check_rate, places_for, seed_for
from .library import Context, Gradients, define, first_order, needs_dispatcher


class _Settings(NamedTuple):
    activation: str
    dropout_p: float
    gated: bool


_Inputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # x, bias, seed and places


def _empty_result(x: Tensor, gated: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2 if gated else x.shape[-1])


def forward(
    x: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    activation: str,
    dropout_p: float,
    gated: bool = False,
    places: Tensor | None = None,
    launch: bool = True,
) -> Tensor:
    y = _empty_result(x, gated)
    if launch and x.numel() and gated:
        extension.gated_activation(y, x.contiguous(), seed, activation, dropout_p, places=places)
    elif launch and x.numel():
        extension.bias_activation(y, x, bias, seed, activation, dropout_p, places=places)
    return y


def backward(
    dy: Tensor,
    bias_grad: bool,
    recompute: bool,
    x: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    activation: str,
    dropout_p: float,
    gated: bool = False,
    places: Tensor | None = None,
    launch: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the gradients of `x` and `bias`, and with `recompute` the forward's result again."""
    dx, y = x.new_empty(x.shape), _empty_result(x, gated) if recompute else None
    d_bias = bias.new_empty(bias.shape) if bias_grad and bias is not None else None
    if launch and x.numel() and gated:
        grads = (dy.contiguous(), dx)
        extension.gated_activation(
            y, x.contiguous(), seed, activation, dropout_p, grads, places=places
        )
    elif launch and x.numel():
        extension.bias_activation(
            y, x, bias, seed, activation, dropout_p, (dy, dx, d_bias), places=places
        )
    elif launch and d_bias is not None:
        d_bias.zero_()
    return dx, d_bias, y


def _save(
    ctx: Context[_Inputs, _Settings],
    y: Tensor,
    x: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    activation: str,
    dropout_p: float,
    gated: bool,
    places: Tensor | None,
) -> None:
    ctx.save_for_backward(x, bias, seed, places)
    ctx.settings = _Settings(activation, dropout_p, gated)


def _gradients(ctx: Context[_Inputs, _Settings], dy: Tensor) -> Gradients:
    x, bias, seed, places = ctx.saved_tensors
    bias_grad = ctx.needs_input_grad[1]
    dx, d_bias, _ = _backward_op(dy, bias_grad, False, x, bias, seed, *ctx.settings, places)
    return {"x": dx, "bias": d_bias}


_INPUTS = (
    "Tensor x, Tensor? bias, Tensor? seed, str activation, float dropout_p, bool gated=False, "
    "Tensor? places=None"
)
_forward_op = define(f"bias_activation({_INPUTS}) -> Tensor", forward, _save, _gradients)
_backward_op = define(
    f"bias_activation_backward(Tensor dy, bool bias_grad, bool recompute, {_INPUTS})"
    " -> (Tensor, Tensor?, Tensor?)",
    backward,
)


_WithWeight = Context[tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None], _Settings]


class _ActivationLinear(torch.autograd.Function):
    """The op and the matmul after it, which lets backward recompute what lies between.

    That tensor is the widest of a layer, and keeping it would add a third to the layer's memory.
    """

    @staticmethod
    def forward(
        ctx: _WithWeight,
        weight: Tensor,
        x: Tensor,
        bias: Tensor | None,
        seed: Tensor | None,
        places: Tensor | None,
        settings: _Settings,
    ) -> Tensor:
        weight = weight.to(x.dtype)  # for autocast; autograd casts the gradient back
        ctx.save_for_backward(weight, x, bias, seed, places)
        ctx.settings = settings
        return F.linear(_forward_op(x, bias, seed, *settings, places), weight)

    @staticmethod
    @first_order
    def backward(ctx: _WithWeight, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs, places = ctx.saved_tensors
        weight_grad, _, bias_grad, *_ = ctx.needs_input_grad
        d_out = d_out.reshape(-1, d_out.shape[-1])
        # With `out=`, an autocast block around the backward pass cannot change the dtype.
        dy = torch.mm(d_out, weight, out=d_out.new_empty(len(d_out), weight.shape[1]))
        dx, d_bias, y = _backward_op(dy, bias_grad, weight_grad, *inputs, *ctx.settings, places)
        d_weight = None if y is None else d_out.T.mm(y.view(-1, y.shape[-1]))
        return d_weight, dx, d_bias, None, None, None


def activate(
    x: Tensor,
    bias: Tensor | None,
    activation: str,
    *,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
    weight: Tensor | None = None,
    gated: bool = False,
    places: Places | None = None,
) -> Tensor:
    """The op, followed by `F.linear` with `weight` if one is given.

    With `places`, each row is dropped as in the whole batch.
    """
    if activation not in reference.FUNCTIONS:
        raise ValueError(f"activation must be one of {[*reference.FUNCTIONS]}, got {activation!r}")
    check_floating("x", x)
    check_like("bias", bias, x.shape[-1:], x.device)
    check_rate(dropout_p)
    check_places(places, x)
    if gated and (bias is not None or x.shape[-1] % 2):
        raise ValueError(f"a gated activation takes an even width and no bias, got {x.shape[-1]}")
    if routing.use_kernel("bias_activation", x, cuda_cpp=True):
        if bias is not None:
            bias = (bias if bias.dtype in (x.dtype, torch.float32) else bias.float()).contiguous()
        seed, rows = seed_for(dropout_p, seed, x.device), places_for(dropout_p, places)
        settings = _Settings(activation, float(dropout_p), gated)
        if weight is not None and not needs_dispatcher(x) and torch.is_grad_enabled():
            return _ActivationLinear.apply(weight, x, bias, seed, rows, settings)
        y = _forward_op(x, bias, seed, *settings, rows)
    else:
        y = reference.fallback(x, bias, activation, dropout_p, gated, places)
    return y if weight is None else F.linear(y, weight)


def bias_activation_dropout(
    x: Tensor, bias: Tensor | None, activation: str, *, dropout_p: float = 0.0
) -> Tensor:
    """`dropout(activation(x + bias))`, in the dtype of `x`, also under autocast.

    Args:
        x: (..., width).
        bias: (width,), or None.
        activation: "relu", "gelu", "gelu_tanh", "silu" or "quick_gelu".
        dropout_p: It applies whenever it is positive, so pass 0 outside training.

    Example:
        >>> y = bias_activation_dropout(torch.randn(4, 8), torch.randn(8), "gelu", dropout_p=0.1)
    """
    return activate(x, bias, activation, dropout_p=dropout_p)
