"""The user's call, made repeatable: the same inputs, buffers and random numbers each time."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...freeing import refuse_if_freed
from ...graphs import unwrapped
from ..explanation import owner_of
from .outputs import Path, leaves
from .padding import Paddings, without_padding
from .sides import keeping_buffers, keeping_gradients, keeping_random_state, unchanged

Function = Callable[..., object]


class Results(NamedTuple):
    outputs: dict[Path, object]
    gradients: dict[str, Tensor]  # by the name of the parameter or of the input
    is_tuple: bool  # whether the call returns one


def _fresh(value: object) -> object:
    """A copy of an input that a call may change, or take gradients for, unnoticed by its owner."""
    if isinstance(value, Tensor):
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
    if isinstance(value, Iterator):
        raise TypeError("compare repeats the call, so give it a list in place of an iterator")
    is_cache = hasattr(value, "get_seq_length")  # of transformers, which a call appends to
    return copy.deepcopy(value) if is_cache else value


def _rebinding(function: Function) -> Callable[[], Function]:
    """Looks a method up again for each call, since a new class does not change a bound method."""
    if isinstance(function, partial):
        inner, args, keywords = (
            _rebinding(function.func),
            function.args,
            function.keywords,
        )
        return lambda: partial(inner(), *args, **keywords)
    if inspect.ismethod(function):
        owner, name = function.__self__, function.__name__
        if isinstance(owner, nn.Module) and function == owner.forward:
            return lambda: owner  # whose hooks show us the masks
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
        module = frame.f_locals.get("self")
        if not (isinstance(module, nn.Module) and hasattr(module, "training")):  # or is being built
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


def _trained_tensors(outputs: list[Tensor]) -> list[Tensor]:
    """The leaves whose `grad` a backward pass from `outputs` would add to."""
    found, seen, waiting = [], set(), [x.grad_fn for x in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def _differentiable(output: object) -> list[Tensor]:
    found = leaves(output).values() if torch.is_grad_enabled() else ()
    return [x for x in found if isinstance(x, Tensor) and x.requires_grad]


class Call:
    """The user's call, which can be repeated on either side.

    Whatever it might change is saved before its first run, and is put back when `undo` closes.
    """

    def __init__(
        self,
        function: Function,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        undo: ExitStack,
    ) -> None:
        self._function, self._args, self._kwargs = _rebinding(function), args, kwargs
        self._undo = undo
        self._outsiders: list[Tensor] = []  # trained and in no model, as a learned temperature is
        self.paddings: Paddings = []
        if (owner := owner_of(function)) is None:
            self.models = _models_used_by(self._with_fresh_inputs(), self._protect)
        else:
            self._protect(owner)
            self.models = nn.ModuleList([owner])
        self.root = self.models[0] if len(self.models) == 1 else self.models  # names lead from it
        tensors = [*self.models.parameters(), *leaves((args, kwargs)).values()]
        elsewhere = (x.device for x in tensors if isinstance(x, Tensor) and not x.is_cpu)
        self.device = next(elsewhere, torch.device("cpu"))

    def _protect(self, model: nn.Module) -> None:
        refuse_if_freed(model, "comparing this model with stock")
        self._undo.enter_context(unchanged(model))

    def _protect_outsiders(self, output: object, inputs: Iterable[Tensor]) -> None:
        known = {*map(id, (*self.models.parameters(), *self._outsiders, *inputs))}
        new = [x for x in _trained_tensors(_differentiable(output)) if id(x) not in known]
        self._undo.enter_context(keeping_gradients(new))
        self._outsiders += new

    def _with_fresh_inputs(self) -> partial[object]:
        kwargs = {name: _fresh(value) for name, value in self._kwargs.items()}
        return partial(self._function(), *map(_fresh, self._args), **kwargs)

    @property
    def is_training(self) -> bool:
        return any(model.training for model in self.models)

    @contextmanager
    def fresh_forward(self) -> Iterator[partial[object]]:
        """Gives a function that makes the call once. In eval mode, it runs without gradients."""
        for trained in (*self.models.parameters(), *self._outsiders):
            trained.grad = None
        wants_gradients = self.is_training or not len(self.models)
        with (
            keeping_random_state(),
            keeping_buffers(self.models),
            torch.set_grad_enabled(wants_gradients and torch.is_grad_enabled()),
        ):
            yield self._with_fresh_inputs()

    def backward(self, output: object) -> None:
        """From the loss, or without one from a random gradient for each output."""
        tensors = _differentiable(output)
        # The user's function may have called `backward` itself.
        if not tensors or any(weight.grad is not None for weight in self.models.parameters()):
            return
        if losses := [x for x in tensors if x.dim() == 0]:
            losses[0].backward()
        else:
            incoming = [without_padding(_noise_like(x), self.paddings) for x in tensors]
            torch.autograd.backward(tensors, incoming)

    def results(self) -> Results:
        with self.fresh_forward() as forward:
            given = leaves({"input": forward.args, **forward.keywords}).items()
            inputs = {".".join(map(str, path)): x for path, x in given if isinstance(x, Tensor)}
            self._protect_outsiders(output := forward(), inputs.values())
            self.backward(output)
        # A model may hand its inputs back, as sentence-transformers does.
        echoed = {id(x) for x in inputs.values() if not x.is_floating_point()}
        outputs = {
            path: _copy(x) if isinstance(x, Tensor) else x
            for path, x in leaves(output).items()
            if id(x) not in echoed
        }
        trained: dict[str, Tensor] = dict(self.root.named_parameters())
        trained |= {name: x for name, x in inputs.items() if x.is_leaf}
        trained |= {f"other tensor {index}": x for index, x in enumerate(self._outsiders)}
        gradients = {name: _copy(x.grad) for name, x in trained.items() if x.grad is not None}
        return Results(outputs, gradients, isinstance(output, tuple))


def _copy(x: Tensor) -> Tensor:
    """The other side may write to the same memory, as DDP does to its buckets of gradients."""
    return x.detach().to_dense().to("cpu", copy=True)


def _noise_like(x: Tensor) -> Tensor:
    """The same on both sides. Equal weights would not do, since a LayerNorm's sum is constant."""
    generator = torch.Generator(x.device).manual_seed(0)
    return torch.randn(x.shape, generator=generator, device=x.device, dtype=x.dtype)
