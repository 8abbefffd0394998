"""A module's description and its plans, kept behind a guard, and bound to its weights per call."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar, overload

import torch
from torch import Tensor, nn

from ..compat import is_replica, own_parameters
from ..ops import routing
from .backends import kernels, torch_ops
from .backends.table import NOTHING_PACKED, Backend, Bound, Section, choose, declines
from .guard import Guard, Memo, remembered
from .lower import Lowered, Variant, lower
from .plan import Block, Plan
from .spec import StackSpec, Weight
from .state import (
    ATTRIBUTE,
    Graphs,
    StackState,
    own_state,
    state_of,
    view_graphs,
    warn_of_padding,
    warn_once,
)

_Module = TypeVar("_Module", bound=nn.Module)
_Result = TypeVar("_Result")


def _is_parameter(weight: Weight) -> bool:
    """Whether reading the attribute simply gives an entry of the module's table of parameters."""
    module, name, third = weight
    shadowed = name in vars(module) or hasattr(type(module), name)
    return third is None and name in own_parameters(module) and not shadowed


def _sections(plan: Plan, weights: Sequence[Tensor], backend: Backend | None) -> list[Section]:
    def kind(numbered: tuple[int, Block]) -> tuple[Backend | None, str | None, object]:
        """Blocks run together if they are of one kind."""
        index, block = numbered
        if lacking := declines(torch_ops.BACKEND, block, weights):  # any block may end up there
            raise NotImplementedError(f"no back end can run this layer: {lacking}")
        chosen, reason = choose(backend, block, weights)
        if block.checkpoint is not None or block.is_state or not block.is_layer:
            return chosen, reason, index
        like = None if chosen is None else weights[block.slots.start]
        return chosen, reason, None if like is None else (like.device, like.dtype, like.shape[-1])

    return [
        Section(tuple(block for _, block in alike), chosen, reason)
        for (chosen, reason, _), alike in groupby(enumerate(plan.blocks), kind)
    ]


class _Program:
    """A lowered stack, with what has been worked out about it since."""

    def __init__(self, lowered: Lowered) -> None:
        self.plan, self.callables = lowered.plan, lowered.callables
        self.readers: list[Callable[[], Tensor]] = []
        # The guard watches the shape and dtype of a parameter, but not those of a computed weight.
        self.has_only_parameters = True
        for weight in lowered.weights:
            if not isinstance(weight, Weight):
                self.readers.append(weight)
            elif _is_parameter(weight):  # ten times as fast as reading the attribute
                self.readers.append(partial(own_parameters(weight.module).__getitem__, weight.name))  # type: ignore[arg-type]
            else:
                self.readers.append(weight.read)
                self.has_only_parameters = False
        self.sections: dict[str | None, list[Section]] = {}  # by the name of the preferred back end
        self.memo: Memo = {}


class Description(NamedTuple):
    guard: Guard
    spec: StackSpec | str  # a string is the reason why the module cannot run on the engine
    programs: dict[Variant, _Program]
    memo: Memo


class Stack(NamedTuple):
    """A module as it is for one call."""

    module: nn.Module
    spec: StackSpec
    state: StackState
    programs: dict[Variant, _Program] | None  # None where nothing may be kept
    variant: Variant = Variant()  # what the caller has settled before it makes its request
    memo: Memo | None = None

    @property
    def graphs(self) -> Graphs | None:
        if torch.compiler.is_compiling():
            return None
        graphs = view_graphs()
        return self.state.graphs if graphs is None else graphs

    @property
    def is_frozen(self) -> bool:
        """Never for a compiler, which has to see the original weights."""
        return not torch.compiler.is_compiling() and self.state.frozen is not None

    def remember(self, function: Callable[["Stack"], _Result]) -> _Result:
        """`function(self)`, which is called again only once the guard has failed."""
        return remembered(self.memo, function, self)

    def warn(self, feature: str, reason: str) -> None:
        warn_once(self.state.warned, feature, reason)

    def warn_of_padding(self, reason: str) -> None:
        warn_of_padding(self.state, reason)

    def weight_refs(self) -> Sequence[object]:
        """Where the weight of each slot is found, in the plan of the stack's own variant.

        Merging adapters changes no slot.
        """
        return lower(self.spec, self.variant).weights

    def bind(self, variant: Variant, backend: Backend | None) -> Bound:
        """`backend` is the one to prefer. What it declines goes to torch's ops."""
        if torch.compiler.is_compiling():
            return _for_a_compiler(lower(self.spec, variant))
        program = None if self.programs is None else self.programs.get(variant)
        if program is None:
            program = _Program(lower(self.spec, variant, self.module))
            if self.programs is not None and not variant.skipped:  # there are too many of those
                self.programs[variant] = program
        weights, name = [read() for read in program.readers], backend and backend.name
        sections = program.sections.get(name)
        if sections is None:
            sections = _sections(program.plan, weights, backend)
            if program.has_only_parameters:
                program.sections[name] = sections
        plan, callables = program.plan, program.callables
        return Bound(self.module, plan, sections, weights, callables, memo=program.memo)


def _for_a_compiler(lowered: Lowered) -> Bound:
    """It has guards of its own, and has to see each op."""
    weights = [one.read() if isinstance(one, Weight) else one() for one in lowered.weights]
    sections = [Section((block,), None, None) for block in lowered.plan.blocks]
    # Dynamo in torch 2.11 can trace this object as a global, but not as a field's default.
    return Bound(None, lowered.plan, sections, weights, lowered.callables, packed=NOTHING_PACKED)


def backend_for(x: Tensor) -> Backend | None:
    """The one to prefer for a model that is not frozen."""
    return kernels.BACKEND if x.is_cuda and routing.obstacle(x) is None else None


# Modules that run as whole stacks, each with a function that prepares it or says why it cannot.
Stacks = dict[nn.Module, Callable[[], Stack | str]]


def stacks_of(model: nn.Module) -> Stacks:
    """Our classes each name their own, in `_stacks`."""
    found: Stacks = {}
    for module in model.modules():
        found |= getattr(module, "_stacks", dict)()
    return found


def unguarded(module: nn.Module, spec: StackSpec) -> Stack:
    """For a spec that holds for one call alone."""
    return Stack(module, spec, state_of(module), None)


@overload
def prepare(module: _Module, describe: Callable[[_Module], StackSpec]) -> Stack: ...
@overload
def prepare(module: _Module, describe: Callable[[_Module], StackSpec | str]) -> Stack | str: ...
def prepare(module: _Module, describe: Callable[[_Module], StackSpec | str]) -> Stack | str:
    """The module as a stack, or the reason that `describe` gave why it is none.

    `describe` runs again only when the module has changed, so it must depend on nothing else. Nor
    may its spec refer to the module itself, which would then be part of a cycle.
    """
    if torch.compiler.is_compiling() or routing.transform_obstacle() or is_replica(module):
        spec = describe(module)
        return spec if isinstance(spec, str) else unguarded(module, spec)
    state = own_state(module)
    found = state.description  # read once, since another thread may replace it
    if found is None or not found.guard.holds(module):
        # The guard comes first, so that a change made meanwhile is seen by the next call.
        found = state.description = Description(Guard(module, ATTRIBUTE), describe(module), {}, {})
    if isinstance(found.spec, str):
        return found.spec
    return Stack(module, found.spec, state, found.programs, memo=found.memo)
