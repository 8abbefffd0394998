"""The user's call, made repeatable: the same inputs, buffers and random numbers each time."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...graphs import unwrapped
from ..explanation import owner_of
from .outputs import Path, leaves
from .padding import Paddings, without_padding
from .sides import keeping_buffers, keeping_random_state

Function = Callable[..., object]


class Results(NamedTuple):
    outputs: dict[Path, object]
    gradients: dict[str, Tensor]  # by the name of the parameter or of the input
    is_tuple: bool  # whether the call returns one


def _fresh(value: object) -> object:
    """A copy of an input that a call may change, or take gradients for, unnoticed by its owner."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.detach().clone().requires_grad_(value.requires_grad)
    if isinstance(value, MutableMapping):
        copied = copy.copy(value)
        for key in [*value.keys()]:
            copied[key] = _fresh(value[key])
        return copied
    if type(value) in (list, tuple):
        return type(value)(map(_fresh, value))  # type: ignore[call-overload,call-arg]
    if isinstance(value, torch.Generator):
        return value.clone_state()
    is_cache = hasattr(value, "get_seq_length")  # of transformers, which a call appends to
    return copy.deepcopy(value) if is_cache else value


def _following_the_class(function: Function) -> Callable[[], Function]:
    """Gives the function anew, since a bound method stays ours when its model's class changes."""
    if isinstance(function, partial):
        inner, args, keywords = (
            _following_the_class(function.func),
            function.args,
            function.keywords,
        )
        return lambda: partial(inner(), *args, **keywords)
    if inspect.ismethod(function):
        owner, name = function.__self__, function.__name__
        if getattr(owner, name, None) == function:
            return lambda: getattr(owner, name)
    return lambda: function


def _models_used_by(
    work: Callable[[], object], protect: Callable[[nn.Module], None]
) -> nn.ModuleList:
    """The outermost modules whose methods `work` calls. Each is protected before it first runs.

    A profiler's hook finds them. A module's hook would miss `generate`, and unfuse the layers.
    """
    found: list[nn.Module] = []
    seen: set[nn.Module] = set()

    def notice(frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if event != "call" or code.co_varnames[:1] != ("self",) or code.co_name.startswith("_"):
            return
        if not isinstance(module := frame.f_locals.get("self"), nn.Module):
            return
        if (module := unwrapped(module)) not in seen and any(True for _ in module.parameters()):
            protect(module)
            inside = {*module.modules()}
            found[:] = [*(one for one in found if one not in inside), module]
            seen.update(inside)

    previous = sys.getprofile()
    with keeping_random_state(), torch.compiler.set_stance("force_eager"):
        sys.setprofile(notice)
        try:
            work()
        finally:
            sys.setprofile(previous if callable(previous) else None)
    return nn.ModuleList(found)


class Call:
    """`protect` is given each model that the call uses, before anything can have changed it."""

    def __init__(
        self,
        function: Function,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        protect: Callable[[nn.Module], None],
    ) -> None:
        self._function, self._args, self._kwargs = _following_the_class(function), args, kwargs
        self.paddings: Paddings = []
        if (owner := owner_of(function)) is None:
            self.models = _models_used_by(self._with_fresh_inputs(), protect)
        else:
            protect(owner)
            self.models = nn.ModuleList([owner])
        self.root = self.models[0] if len(self.models) == 1 else self.models  # of the names
        tensors = [*self.models.parameters(), *leaves((args, kwargs)).values()]
        on_gpu = (x.device for x in tensors if isinstance(x, Tensor) and x.is_cuda)
        self.device = next(on_gpu, torch.device("cpu"))

    def _with_fresh_inputs(self) -> partial[object]:
        kwargs = {name: _fresh(value) for name, value in self._kwargs.items()}
        return partial(self._function(), *map(_fresh, self._args), **kwargs)

    @contextmanager
    def prepared(self) -> Iterator[partial[object]]:
        """Gives a function that makes the call. In eval mode, it runs without gradients."""
        self.models.zero_grad()
        trains = any(model.training for model in self.models) or not len(self.models)
        with (
            keeping_random_state(),
            keeping_buffers(self.models),
            torch.set_grad_enabled(trains and torch.is_grad_enabled()),
        ):
            yield self._with_fresh_inputs()

    def step(self, prepared: Callable[[], object]) -> object:
        """The call, and the backward pass of its loss, or else of a random mix of its outputs."""
        output = prepared()
        if not torch.is_grad_enabled():
            return output
        trained = [x for x in leaves(output).values() if isinstance(x, Tensor) and x.requires_grad]
        if losses := [x for x in trained if x.dim() == 0]:
            _backward_unless_done(self.models, losses[0], None)
        elif trained:
            weights = [without_padding(_noise_like(x), self.paddings) for x in trained]
            _backward_unless_done(self.models, trained, weights)
        return output

    def results(self) -> Results:
        with self.prepared() as prepared:
            given = leaves({"input": prepared.args, **prepared.keywords}).items()
            inputs = {".".join(map(str, path)): x for path, x in given if isinstance(x, Tensor)}
            outputs = leaves(output := self.step(prepared))
        # A model may hand its inputs back, as sentence-transformers does.
        echoed = {id(x) for x in inputs.values() if not x.is_floating_point()}
        outputs = {
            path: x.detach().cpu() if isinstance(x, Tensor) else x
            for path, x in outputs.items()
            if id(x) not in echoed
        }
        trained = [
            *self.root.named_parameters(),
            *[one for one in inputs.items() if one[1].is_leaf],
        ]
        gradients = {name: x.grad.to_dense().cpu() for name, x in trained if x.grad is not None}
        return Results(outputs, gradients, isinstance(output, tuple))


def _noise_like(x: Tensor) -> Tensor:
    """The same on both sides. Equal weights would not do, since a LayerNorm's sum is constant."""
    generator = torch.Generator(x.device).manual_seed(0)
    return torch.randn(x.shape, generator=generator, device=x.device, dtype=x.dtype)


def _backward_unless_done(
    models: nn.Module, outputs: Tensor | list[Tensor], weights: list[Tensor] | None
) -> None:
    """A function may have called `backward` itself."""
    if all(parameter.grad is None for parameter in models.parameters()):
        torch.autograd.backward(outputs, weights)
