"""Describing modules as parts of a spec: as data where that is safe, and else as `Called`.

Fusing means not calling a module. That is invisible only while nothing has been attached to it, so
these questions are asked again on every call, and are written to be quick.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..compat import has_hooks, is_unpatched, weight_and_bias
from ..ops.attention import MAX_HEAD_DIM
from ..ops.layer_norm import MAX_WIDTH, NO_NORM, Norm
from ..ops.routing import KERNEL_DTYPES
from ..ops.vocabulary import project
from .row_wise import works_row_by_row
from .spec import (
    Attention,
    Called,
    Dropout,
    Layer,
    Linear,
    Operands,
    StackSpec,
    Sublayer,
    input_projections,
    parts_of,
)

LAYER_NORMS: list[type[nn.Module]] = [nn.LayerNorm]  # the drop-in adds itself
_ORDINARY = frozenset({nn.Parameter, Tensor, type(None)})


def has_forward_of(module: object, *classes: type[nn.Module]) -> bool:
    kind: Any = type(module)
    if kind not in classes:
        if not isinstance(module, nn.Module) or kind.__call__ is not nn.Module.__call__:
            return False
        if not any(kind.forward is cls.forward for cls in classes):
            return False
    return is_unpatched(kind) and is_unpatched(getattr(kind, "_stock_class", kind))


def is_fusable(module: object, *classes: type[nn.Module]) -> bool:
    """Whether calling `module` would run the `forward` of one of `classes` and nothing else."""
    return has_forward_of(module, *classes) and not has_hooks(module)


def linear(module: Any) -> Linear | Called:
    # A parametrised weight is made anew whenever it is read, which a CUDA graph has to record.
    if type(module) is nn.Linear:
        known = is_unpatched(nn.Linear)
    else:
        known = has_forward_of(module, nn.Linear) and not is_parametrized(module)
    return Linear(*weight_and_bias(module)) if known and not has_hooks(module) else Called(module)


def logits(module: Any, x: Tensor) -> Tensor:
    """`module(x)` for an output layer. The result may have gaps between its rows."""
    part = linear(module)
    return project(x, *part) if isinstance(part, Linear) else module(x)


def norm(module: Any) -> Norm | Called:
    if is_fusable(module, *LAYER_NORMS) and len(module.normalized_shape) == 1:
        return Norm(*weight_and_bias(module), module.eps, module)
    return Called(module)


def dropout(module: Any) -> Dropout:
    if is_fusable(module, nn.Dropout):
        return module.p if module.training else 0.0
    return 0.0 if is_fusable(module, nn.Identity) else Called(module)


def activation(function: Any) -> str | Called:
    """The kernel's name for a function or a module, if it has one."""
    if function is F.gelu:
        return "gelu"
    if function is F.relu or function is torch.relu or is_fusable(function, nn.ReLU):
        return "relu"
    if function is F.silu or is_fusable(function, nn.SiLU):
        return "silu"
    if is_fusable(function, nn.GELU):
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    if isinstance(function, partial) and function.func is F.gelu:
        return "gelu_tanh" if function.keywords.get("approximate") == "tanh" else "gelu"
    return Called(function)


def layer(*sublayers: Sublayer, checkpoint: Callable[..., Tensor] | None = None) -> Layer:
    operands = None if torch.compiler.is_compiling() else _operands(sublayers)
    reason = None if operands is not None else foreign_reason(parts_of(sublayers))
    return Layer(sublayers, operands, reason, None, checkpoint)


def foreign_reason(parts: Iterable[object]) -> str | None:
    """Why these parts of a spec need the padded tensors that stock gives them, if they do."""
    for part in parts:
        if isinstance(part, Called) and not works_row_by_row(part.module):
            is_module = isinstance(part.module, nn.Module)
            name = type(part.module).__name__ if is_module else "sublayer or function"
            return f"a {name} is custom or has hooks, and expects padded tensors"
    return None


def stack(module: nn.Module, layers: Iterable[Layer], final_norm: Any = None) -> StackSpec:
    last = None if final_norm is None else norm(final_norm)
    reason = foreign_reason([last])
    layers = tuple(layers)
    for one in layers:
        reason = one.padded_reason or reason
    return StackSpec(module, layers, last, reason)


def called_layer(module: nn.Module, call: Callable[[Tensor, Any], Tensor]) -> Layer:
    return Layer(
        (), None, "a layer is custom or has hooks, and expects padded tensors", call, None, module
    )


def _operands(sublayers: tuple[Sublayer, ...]) -> Operands | None:
    """None unless the kernels can run the layer with no further checks.

    A layer that fails here runs op by op, and the ops name whatever is wrong with it.
    """
    first: Any = sublayers[0].branch
    if type(first) is Called or type(first.out) is not Linear or not first.out.weight.is_cuda:
        return None
    like = first.out.weight
    operands = Operands(like.device, dtype := like.dtype, like.shape[0])
    if dtype not in KERNEL_DTYPES or not 0 < operands.width <= MAX_WIDTH:
        return None
    for sublayer in sublayers:
        branch: Any
        norm: Any
        p: Any
        branch, p, norm, _, clamp, scale = sublayer
        if type(branch) is Called or clamp is not None:
            return None
        inputs = input_projections(branch)
        if Called in map(type, (*inputs, *branch, *sublayer)):
            return None
        (weights, biases), (out_weight, out_bias) = zip(*inputs), branch.out
        # Torch's own products check the rest of the matrices, and of the biases that they add.
        for tensor in (*weights, *biases, out_weight):
            if type(tensor) not in _ORDINARY or not (tensor is None or tensor.dtype is dtype):
                return None
        if type(branch) is Attention:
            fits = _attention_fits(branch, weights)
        elif branch.gate is not None:
            fits = weights[0].shape == weights[1].shape
        elif branch.holds_gate:
            fits = weights[0].shape[0] == 2 * out_weight.shape[1]
        else:
            fits = _are_vectors(biases, weights[0].shape[0], operands)
        if not (
            fits
            and 0 <= branch.dropout <= 1
            and 0 <= p <= 1
            and out_weight.shape[0] == operands.width
            and _are_vectors((out_bias, scale, *(norm or NO_NORM)[:2]), operands.width, operands)
        ):
            return None
    return operands


def norm_fits(norm: Norm | Called | None, operands: Operands) -> bool:
    """Whether a stack's final norm can join a layer with these operands."""
    return isinstance(norm, Norm) and _are_vectors(norm[:2], operands.width, operands)


def _are_vectors(tensors: Iterable[Any], size: int, operands: Operands) -> bool:
    device, dtype, _ = operands
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in _ORDINARY
            and tensor.dtype is dtype
            and tensor.device == device
            and tensor.shape == (size,)
            and tensor.is_contiguous()
        ):
            return False
    return True


def _attention_fits(attention: Attention, weights: Any) -> bool:
    shape = weights[0].shape
    if len(weights) == 3 and not shape == weights[1].shape == weights[2].shape:
        return False
    head_dim, rest = divmod(shape[0] * len(weights), 3 * attention.heads)
    positive = attention.scale is None or attention.scale > 0
    turns = attention.rotation is None or (len(weights) == 1 and head_dim % 2 == 0)
    return positive and turns and not rest and 0 < head_dim <= MAX_HEAD_DIM
