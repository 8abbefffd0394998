"""The models of a family that `fastformer.families.register` was told about.

Nothing is known of their code, so a layer is fused only if its description accounts for every
module in it.
"""

import inspect
from collections.abc import Iterator
from functools import partial, wraps
from typing import NoReturn

import torch
from torch import Tensor, nn

from .. import families
from ..compat import checkpoint_function, children, has_hooks, has_own_forward, own_parameters
from ..engine import fusable, spec
from ..engine.frozen import refuse_without_originals
from ..engine.layout import Batch
from ..engine.packing import lay_out
from ..engine.run import run_stack
from ..engine.stack import Stack, Stacks, prepare
from ..engine.state import set_options, state_of, warn_once
from ..ops import routing
from .huggingface import calls
from .huggingface.families.rotary_positions import stacked_tables
from .huggingface.family import Arguments, activation
from .subclassing import subclass

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_Part = families.Attention | families.FeedForward


def registration_of(model: nn.Module) -> families.Registration | None:
    return getattr(type(model), families.FAMILY_ATTRIBUTE, None)


def _dropout(given: nn.Module | float, layer: nn.Module) -> spec.Dropout:
    return fusable.dropout(given) if isinstance(given, nn.Module) else float(given * layer.training)


def _norm(module: nn.Module) -> spec.Norm | spec.Called:
    if not (isinstance(module, nn.RMSNorm) and fusable.is_fusable(module, nn.RMSNorm)):
        return fusable.norm(module)
    # Without an epsilon, torch chooses one by the dtype of each call.
    if len(module.normalized_shape) == 1 and module.elementwise_affine and module.eps:
        return spec.Norm(module, spec.Weight(module, "weight"), None, module.eps, rms=True)
    return spec.Called(module)


def _linears(part: families.Attention) -> list[nn.Module]:
    is_one = isinstance(part.qkv, nn.Module) and not isinstance(part.qkv, nn.ModuleList)
    return [part.qkv] if is_one else [*part.qkv]  # type: ignore[list-item,misc]


def _attention(part: families.Attention, layer: nn.Module) -> spec.Attention | str:
    linears, rate = _linears(part), _dropout(part.attention_dropout, layer)
    widths = [fusable.out_features(linear, 0) for linear in linears]
    if isinstance(rate, spec.Called):
        return "its attention's dropout is custom or has hooks"
    if not all(widths):
        return "a projection of its attention has no out_features"
    q, k, v = widths if len(widths) == 3 else [widths[0] // 3] * 3
    head_dim = q // part.heads
    fits = len(widths) in (1, 3) and sum(widths) == q + k + v and k == v
    if not fits or q % part.heads or k % head_dim or q % k:
        raise ValueError(f"qkv has the widths {widths}, which do not make {part.heads} heads")
    return spec.Attention(
        layer,
        tuple([fusable.linear(linear) for linear in linears]),
        fusable.linear(part.out),
        part.heads,
        k // head_dim,
        head_dim,
        rate,
        part.scale,
        window=part.window,
        rotary=0 if part.rotary else None,
    )


def _feed_forward(part: families.FeedForward, layer: nn.Module) -> spec.FeedForward:
    return spec.FeedForward(
        fusable.linear(part.up),
        activation(part.activation),
        fusable.linear(part.down),
        _dropout(part.activation_dropout, layer),
        gate=None if part.multiplier is None else fusable.linear(part.multiplier),
    )


def _forward_is_described(module: nn.Module, family: families.Registration) -> bool:
    """Whether the description stands for its `forward`, and nothing else would run with that."""
    kind = type(module)
    known = kind in _CONTAINERS or family.original_forwards.get(kind) is kind.forward
    has_weights = any(weight is not None for weight in own_parameters(module).values())
    return known and not has_weights and not has_hooks(module)


def _modules_to_name(
    path: str, module: nn.Module, family: families.Registration
) -> Iterator[tuple[str, nn.Module]]:
    """The modules in a layer that its description has to name."""
    if _forward_is_described(module, family):
        for name, child in children(module).items():
            if child is not None:
                yield from _modules_to_name(f"{path}.{name}", child, family)
    elif not fusable.is_fusable(module, nn.Identity):
        yield path, module


def _named_by(part: _Part) -> list[object]:
    if isinstance(part, families.Attention):
        inner: list[object] = [*_linears(part), part.attention_dropout, part.out]
    else:
        inner = [part.up, part.activation, part.multiplier, part.activation_dropout, part.down]
    return [*inner, part.dropout, part.norm]


def _layer(path: str, layer: nn.Module, family: families.Registration) -> spec.Layer | str:
    if not _forward_is_described(layer, family):
        return f"{path} is not of the layer_classes, or is patched, hooked or has its own weights"
    try:
        parts = family.describe(layer)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        # A part may have been replaced, and the original `forward` still knows what to do with it.
        return f"{path} could not be described: {error!r}"
    if not (parts and all(isinstance(part, _Part) for part in parts)):
        raise TypeError("describe must return a list of families.Attention and FeedForward")
    named = [one for part in parts for one in _named_by(part) if isinstance(one, nn.Module)]
    for inner_path, module in _modules_to_name(path, layer, family):
        if not any(module is one for one in named):
            return f"the description leaves out {inner_path}, which is unknown, patched or hooked"
    sublayers = []
    for part in parts:
        attends = isinstance(part, families.Attention)
        branch = _attention(part, layer) if attends else _feed_forward(part, layer)  # type: ignore[arg-type]
        if isinstance(branch, str):
            return f"{path} cannot be fused: {branch}"
        dropout = _dropout(part.dropout, layer)
        sublayers.append(spec.Sublayer(branch, dropout, _norm(part.norm), part.norm_first))
    return fusable.layer(*sublayers, checkpoint=checkpoint_function(layer))  # type: ignore[arg-type]


def _describe(model: nn.Module) -> spec.StackSpec | str:
    family = registration_of(model)
    if family is None:  # as when another process has unpickled the model
        return "its family has not been registered in this process"
    if family.model_class.forward is not family.original_forwards[family.model_class]:
        return "its class's forward has been patched"
    holder = model
    for name in family.layers.split("."):
        if (holder := children(holder).get(name)) is None:  # type: ignore[assignment]
            raise ValueError(f"{type(model).__name__} has no layers at {family.layers!r}")
        if has_hooks(holder):
            return f"its {name} has hooks"
    layers = []
    for name, module in children(holder).items():
        layer = _layer(f"{family.layers}.{name}", module, family)
        if isinstance(layer, str):
            return layer
        layers.append(layer)
    return fusable.stack(layers) if layers else "it has no layers"


def _run_layers(
    stack: Stack,
    x: Tensor,
    attention_mask: Tensor | None = None,
    *,
    causal: bool = False,
    rotary: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`x` is (batch, length, width). In the mask, 1 or True marks a real token."""
    if x.dim() != 3 or (attention_mask is not None and attention_mask.shape != x.shape[:2]):
        given = tuple(x.shape), None if attention_mask is None else tuple(attention_mask.shape)
        raise ValueError(f"run_layers needs (batch, length, width) and (batch, length): {given}")
    if attention_mask is not None and attention_mask.is_floating_point():
        raise TypeError("run_layers needs a mask of bools or integers, and not an additive one")
    skips = stack.state.options.skip_padding
    padding = None if attention_mask is None else attention_mask == 0
    batch = Batch(len(x), x.shape[1], padding=padding, causal=causal, read=not skips)
    (layout,) = lay_out(stack, x, [batch], skips)
    if tables := _rotary_tables(stack, rotary, x.shape[1]):
        layout = layout.with_rotary(stacked_tables(tables))
    return layout.output(run_stack(stack, layout.pack(x), layout))


def _rotated_head_dims(stack: Stack) -> set[int]:
    attentions = [part for layer in stack.spec.layers for part in spec.attentions(layer)]
    return {part.head_dim for part in attentions if part.rotary is not None}


def _rotary_tables(
    stack: Stack, rotary: tuple[Tensor, Tensor] | None, length: int
) -> list[tuple[Tensor, Tensor]]:
    dims = stack.remember(_rotated_head_dims)
    if (rotary is None) != (not dims):
        raise ValueError("rotary tables for run_layers and Attention(rotary=True) go together")
    if rotary is None:
        return []
    cos, sin = (table if table.dim() == 3 else table[None] for table in rotary)
    if any(table.shape[1:] != (length, dim) for table in (cos, sin) for dim in dims):
        expected = f"([batch,] {length}, {min(dims)})"
        raise ValueError(f"rotary needs cosines and sines of {expected}, got {tuple(cos.shape)}")
    return [(cos, sin)]


def _note_fallback(model: nn.Module, reason: str) -> None:
    routing.note("model", "module", reason, model)
    state = state_of(model)
    if not torch.compiler.is_compiling():
        refuse_without_originals(state.frozen, reason)
    feature = "accelerate" if state.frozen is None else "freeze"
    warn_once(state.warned, feature, f"the original forward runs: {reason}")


def _covered(family: families.Registration, arguments: Arguments) -> Arguments:
    return {name: value for name, value in arguments.items() if name in family.covered}


class _ReachedTheLayers(Exception):
    """Carries the mask out of a `forward` that need not run to its end."""


def mask_in(model: nn.Module, arguments: Arguments) -> Tensor | None:
    """The mask that the registered `forward` makes of these arguments, for `compare`."""

    def stop(x: Tensor, attention_mask: Tensor | None = None, **_: object) -> NoReturn:
        raise _ReachedTheLayers(attention_mask)

    family = registration_of(model)
    assert family is not None
    try:
        with torch.no_grad():
            family.forward(model, stop, **_covered(family, arguments))
    except _ReachedTheLayers as reached:
        return reached.args[0]
    return None


def model_mixin(original: type[nn.Module]) -> type:
    """Pickles name this function, so it has to keep its name and its module."""
    names = calls.parameter_names(original.forward)
    parameters = inspect.signature(original.forward).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}

    def uncovered(family: families.Registration, given: Arguments) -> str | None:
        for name, value in given.items():
            if name not in family.covered and value is not defaults.get(name):
                return f"the argument {name} is not covered"
        return None

    @wraps(original.forward)
    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        if (given := calls.by_name(names, args, kwargs)) is None:
            return original.forward(self, *args, **kwargs)
        family, stack = registration_of(self), stack_of(self)
        if family is None or isinstance(stack, str):
            _note_fallback(self, str(stack))
        elif reason := uncovered(family, given):
            _note_fallback(self, reason)
        else:
            return family.forward(self, partial(_run_layers, stack), **_covered(family, given))
        return original.forward(self, *args, **kwargs)

    def stacks(self: nn.Module) -> Stacks:
        return {self: lambda: stack_of(self)}

    return type("RegisteredModel", (), {"forward": forward, "_stacks": stacks})


def stack_of(model: nn.Module) -> Stack | str:
    return prepare(model, _describe)


def convert(model: nn.Module, family: families.Registration, skip_padding: bool) -> str | None:
    """Returns why the model is left alone, if it is."""
    if not hasattr(type(model), "_stacks"):
        if type(model).forward is not family.model_class.forward or has_own_forward(model):
            return "it has its own forward"
        model.__class__ = subclass(type(model), model_mixin, family.model_class)
    if skip_padding:
        set_options(model, skip_padding=True)
    return None
