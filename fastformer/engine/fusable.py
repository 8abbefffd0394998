"""Describing modules as parts of a spec: as data where that is safe, and else as `Called`.

Fusing means not calling a module. That is invisible only while nothing has been attached to it,
which is what the questions here are about.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..compat import (
    FSDP_HOOKS,
    DynamicModule,
    has_hooks,
    hooks_obstacle,
    is_unpatched,
    own_parameters,
)
from ..ops.vocabulary import project
from . import adapters
from .context import Context
from .row_wise import works_row_by_row
from .spec import (
    Adapted,
    Adapter,
    Attention,
    Called,
    Dropout,
    FeedForward,
    Layer,
    Linear,
    Norm,
    PositionBias,
    Projection,
    StackSpec,
    Sublayer,
    Weight,
    attentions,
    input_projections,
)
from .weights import Matrix

LAYER_NORMS: list[type[nn.Module]] = [nn.LayerNorm]  # the drop-in adds itself


def has_forward_of(module: object, *classes: type[nn.Module]) -> bool:
    if not isinstance(module, nn.Module):
        return False
    kind = type(module)
    if kind not in classes:
        inherits = any(kind.forward is cls.forward for cls in classes)
        if not inherits or kind.__call__ is not nn.Module.__call__:
            return False
    return is_unpatched(kind) and is_unpatched(getattr(kind, "_stock_class", kind))


def is_fusable(module: object, *classes: type[nn.Module]) -> bool:
    """Whether calling `module` would run the `forward` of one of `classes` and nothing else."""
    return has_forward_of(module, *classes) and not has_hooks(module)


def optional_weight(module: nn.Module, name: str) -> Weight | None:
    """A parametrised weight is not read, since that would be a step for a spectral norm."""
    computed = name not in own_parameters(module) and is_parametrized(module, name)
    return Weight(module, name) if computed or getattr(module, name) is not None else None


def weights_of_linear(module: nn.Module) -> Linear:
    return Linear(Weight(module, "weight"), optional_weight(module, "bias"))


def _plain_linear(module: nn.Module) -> Linear | Called:
    # A parametrised weight is made anew whenever it is read, which a CUDA graph has to record.
    plain = type(module) is nn.Linear or not is_parametrized(module)
    return weights_of_linear(module) if plain and is_fusable(module, nn.Linear) else Called(module)


def _lora(layer: DynamicModule) -> Projection:
    if reason := adapters.lora_obstacle(layer):
        return Called(layer, reason=reason)
    base, found = _plain_linear(layer.base_layer), []
    if isinstance(base, Called):
        return Called(layer, reason="the base of its LoRA layer is quantised, custom or has hooks")
    for name in adapters.active_adapters(layer):
        down, up = _plain_linear(layer.lora_A[name]), _plain_linear(layer.lora_B[name])
        rate = dropout(layer.lora_dropout[name])
        if isinstance(down, Called) or isinstance(up, Called) or isinstance(rate, Called):
            return Called(layer, reason="a part of its adapter is custom or has hooks")
        if down.bias is not None or up.bias is not None:
            return Called(layer, reason="its adapter has a bias")
        found.append(Adapter(down.weight, up.weight, float(layer.scaling[name]), rate))
    return Adapted(layer, base, tuple(found)) if found else base


def linear(module: nn.Module) -> Projection:
    module = adapters.unwrapped(module)
    return _lora(module) if adapters.is_lora(module) else _plain_linear(module)


def read(part: Linear) -> Matrix:
    return Matrix(part.weight.read(), None if part.bias is None else part.bias.read())


def matrix(module: nn.Module) -> Matrix | None:
    """The tensors of a Linear outside a stack, or None if it has to be called."""
    part = linear(module)
    return read(part) if isinstance(part, Linear) else None


def logits(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)` for an output layer. The result may have gaps between its rows."""
    found = matrix(module)
    return module(x) if found is None else project(x, found.weight, found.bias)


def out_features(module: nn.Module, usual: int) -> int:
    """Of a projection, which pruning may have narrowed. A custom one may not say."""
    if type(module) is nn.Linear:
        return module.weight.shape[0]
    return getattr(module, "out_features", usual)


def norm(module: nn.Module) -> Norm | Called:
    module = adapters.unwrapped(module)
    fusable = isinstance(module, nn.LayerNorm) and is_fusable(module, *LAYER_NORMS)
    if not (fusable and isinstance(module, nn.LayerNorm) and len(module.normalized_shape) == 1):
        return Called(module)
    weight, bias = optional_weight(module, "weight"), optional_weight(module, "bias")
    return Norm(module, weight, bias, module.eps)


def dropout(module: nn.Module) -> Dropout:
    if isinstance(module, nn.Dropout) and is_fusable(module, nn.Dropout):
        return module.p if module.training else 0.0
    return 0.0 if is_fusable(module, nn.Identity) else Called(module)


def activation(function: Callable[..., Tensor]) -> str | Called:
    """The kernel's name for a function or a module, if it has one."""
    if function is F.gelu:
        return "gelu"
    if function is F.relu or function is torch.relu or is_fusable(function, nn.ReLU):
        return "relu"
    if function is F.silu or is_fusable(function, nn.SiLU):
        return "silu"
    if isinstance(function, nn.GELU) and is_fusable(function, nn.GELU):
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    if isinstance(function, partial) and function.func is F.gelu:
        return "gelu_tanh" if function.keywords.get("approximate") == "tanh" else "gelu"
    return Called(function)


def foreign_reason(parts: Iterable[object]) -> str | None:
    """Why these parts of a spec need the padded tensors that stock gives them, if they do."""
    for part in parts:
        if isinstance(part, Called) and not works_row_by_row(part.function):
            is_module = isinstance(part.function, nn.Module)
            name = type(part.function).__name__ if is_module else "sublayer or function"
            return (
                hooks_obstacle() or f"a {name} is custom or has hooks, and expects padded tensors"
            )
    return None


def _parts(sublayer: Sublayer) -> list[object]:
    branch = sublayer.branch
    parts: list[object] = [branch, sublayer.dropout, sublayer.norm, sublayer.branch_norm]
    if isinstance(branch, Attention):
        parts += [*branch.inputs, branch.dropout, branch.out, *(branch.relative or ())]
    elif isinstance(branch, FeedForward):
        parts += [*input_projections(branch), branch.activation, branch.dropout, branch.down]
    adapted = [part for part in parts if isinstance(part, Adapted)]
    return parts + [adapter.dropout for part in adapted for adapter in part.adapters]


def layer(*sublayers: Sublayer, checkpoint: Callable[..., Tensor] | None = None) -> Layer:
    reason = foreign_reason([part for sublayer in sublayers for part in _parts(sublayer)])
    return Layer(sublayers, reason, checkpoint=checkpoint)


def called_layer(module: nn.Module, call: Callable[[Tensor, Context], Tensor]) -> Layer:
    reason = hooks_obstacle() or "a layer is custom or has hooks, and expects padded tensors"
    return Layer((), reason, Called(call, module, reason))


def _call_with_context(module: nn.Module, x: Tensor, context: Context) -> Tensor:
    return module(x, context) if context.memory is None else module(x, context.memory.x, context)


def hooked_layer(module: nn.Module, described: Layer) -> Layer:
    """A layer of ours that has to be called. Its `forward` takes the context on to `run_layer`.

    FSDP2's hooks only gather weights, so under those alone the tokens may stay packed.
    """
    call = partial(_call_with_context, module)
    if has_hooks(module, FSDP_HOOKS):
        return called_layer(module, call)
    called = Called(call, module, described.padded_reason or "it is sharded")
    return Layer(described.sublayers, described.padded_reason, called)


def holds_active_dropout(module: object) -> bool:
    if not isinstance(module, nn.Module):
        return False
    inside = module.modules()
    return any(isinstance(one, nn.Dropout) and one.training and one.p > 0 for one in inside)


def stack(
    layers: Iterable[Layer],
    norm: Norm | Called | None = None,
    dropout: Dropout = 0.0,
    position_bias: PositionBias | None = None,
) -> StackSpec:
    layers, reason = tuple(layers), foreign_reason([norm, dropout])
    for one in layers:
        reason = one.padded_reason or reason
    sublayers = [sublayer for one in layers for sublayer in one.sublayers]
    parts = [dropout, *[part for sublayer in sublayers for part in _parts(sublayer)]]
    windows = [part.window for one in layers for part in attentions(one) if part.window is not None]
    return StackSpec(
        layers,
        norm,
        dropout,
        position_bias,
        padded_reason=reason,
        drops=any(isinstance(part, float | int) and part != 0 for part in parts),
        calls_dropout=any(
            isinstance(part, Called) and holds_active_dropout(part.function) for part in parts
        ),
        narrowest_window=min(windows) if windows else None,
        is_disentangled=any(part.relative for one in layers for part in attentions(one)),
    )
