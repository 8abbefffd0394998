"""What a back end is, what it works on, and how it comes to decline a block."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from ...ops import routing
from ...reference.dropout import Places
from ..context import Context, Projected
from ..guard import Memo, remembered
from ..plan import (
    BRANCH,
    KEYS,
    MEMORY,
    RESIDUAL,
    VALUE_COUNT,
    VALUES,
    Attend,
    Block,
    Call,
    Dropout,
    LowRank,
    Op,
    Plan,
    Project,
    Rotate,
    Value,
    reads_memory,
)
from ..weights import Matrix

_Result = TypeVar("_Result")


class PackedMatrix(Protocol):
    """A frozen Project's weights on the CPU, in a form that is its library's own."""

    library: str  # as `explain` names it
    gated: bool  # whether it has to be given the activation, since it applies the gate itself

    def __call__(
        self, x: Tensor, activation: str | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + activation(x @ weight.T + bias)`."""

    def logits(self, x: Tensor, original: Tensor) -> Tensor:
        """As an output layer, which may score its best candidates from the `original` weight."""


class PackedWeights(dict[int, PackedMatrix]):
    """By `Project.number`. What a back end compiles on top of them lasts as long as they do."""

    def __init__(self, matrices: Mapping[int, PackedMatrix]) -> None:
        super().__init__(matrices)
        self.programs: dict[Hashable, object] = {}


NOTHING_PACKED = PackedWeights({})
# Takes the ops, the matrix of each Project among them, and a dtype or else None for their own.
Pack = Callable[
    [Sequence[Op], Mapping[int, Matrix], torch.dtype | None], Mapping[int, PackedMatrix]
]


class Implementation(NamedTuple):
    run: Callable[..., object]  # only the back end calls it, with the op and its own state
    options: tuple[str, ...] = ()  # the op's fields with a default that `run` heeds


Table = Mapping[type, Implementation]


class Backend(NamedTuple):
    name: str
    table: Table
    run: Callable[[Sequence[Block], "Frame"], None]
    # Why it cannot take a block with weights of these forms. This is asked once for each plan.
    misfit: Callable[[Block, Sequence[Tensor]], str | None] = lambda block, weights: None
    # Why it cannot take blocks that fit in this one call.
    obstacle: Callable[[Sequence[Block], "Frame"], str | None] = lambda blocks, frame: None
    pack: Pack | None = None  # set for a back end of frozen models on the CPU
    fallback: "Backend | None" = None  # takes what it declines, on the same packed weights


class Section(NamedTuple):
    """Neighbouring blocks that run together, and so share their casts and their launches' setup."""

    blocks: tuple[Block, ...]
    backend: Backend | None  # None stands for torch's ops
    reason: str | None  # why the preferred back end declines, if it does


class Bound(NamedTuple):
    """A plan with all that its slots stand for, ready to run."""

    module: nn.Module | None  # from which the ops' names lead
    plan: Plan
    sections: Sequence[Section]
    weights: Sequence[Tensor]
    callables: Sequence[Callable[..., Tensor]]
    # By `Project.number`, copies that outlast the call, as a frozen model's and a search's do.
    matrices: Mapping[int, Matrix] = MappingProxyType({})
    packed: PackedWeights = NOTHING_PACKED
    memo: Memo | None = None  # None where nothing may be kept

    def remember(self, function: Callable[..., _Result], *args: Hashable) -> _Result:
        """`function(self, *args)`, which is called again only once the stack's guard has failed."""
        return remembered(self.memo, function, self, *args)


class Randomness(NamedTuple):
    """What decides a call's dropout masks, whichever back end draws them."""

    seeds: Sequence[Tensor] = ()  # one for each site. Torch's own ops go without.
    places: Places | None = None  # of the tokens, unless they are simply their rows
    selected_places: Places | None = None  # of the request's rows
    memory_places: Places | None = None

    def of(self, dropout: Dropout | None) -> tuple[float, Tensor | None, Places | None]:
        if dropout is None:
            return 0.0, None, None
        seed = self.seeds[dropout.site] if len(self.seeds) else None
        if dropout.of_memory:
            return dropout.rate, seed, self.memory_places
        return dropout.rate, seed, self.selected_places if dropout.selected else self.places


class Frame:
    """The values of one run of a plan, as they pass from op to op and from back end to back end."""

    def __init__(self, bound: Bound, context: Context, random: Randomness, x: Tensor) -> None:
        self.bound, self.context, self.random = bound, context, random
        self.values: list[Tensor | None] = [None] * VALUE_COUNT
        self.values[RESIDUAL] = x
        self.values[MEMORY] = None if context.memory is None else context.memory.x

    def __getitem__(self, value: Value) -> Tensor:
        tensor = self.values[value]
        assert tensor is not None, f"the plan reads value {value} before it writes it"
        return tensor

    def take(self, value: Value) -> Tensor | None:
        """For a value that no later op reads. It is freed, and cannot pass for a later one."""
        tensor, self.values[value] = self.values[value], None
        return tensor

    def take_projected(self) -> Projected:
        return self[BRANCH], self.take(KEYS), self.take(VALUES)


def unsupported(op: Op, table: Table) -> str | None:
    """What of an op a table does not implement, if anything."""
    kind = type(op)
    if isinstance(op, Project) and op.has_adapters and LowRank not in table:
        return "an adapter's dropout is active, so it cannot be merged"
    if kind not in table:
        return op.reason if isinstance(op, Call) else f"it has no {kind.__name__} op"
    defaults = kind._field_defaults
    if isinstance(op, Attend | Rotate):  # fewer heads of keys than of queries are an option too
        defaults = {**defaults, "kv_heads": op.heads}
    for option, default in defaults.items():
        if getattr(op, option) != default and option not in table[kind].options:
            return f"its {kind.__name__} op has no {option} option"
    return None


def declines(backend: Backend, block: Block, weights: Sequence[Tensor]) -> str | None:
    for op in block.ops:
        if reason := unsupported(op, backend.table):
            return reason
    return backend.misfit(block, weights)


def choose(
    backend: Backend | None, block: Block, weights: Sequence[Tensor]
) -> tuple[Backend | None, str | None]:
    """The first of it and its fallbacks that takes the block, and why the one before declines."""
    reason = None
    while backend is not None and (why := declines(backend, block, weights)):
        backend, reason = backend.fallback, why
    return backend, reason


def run_ops(table: Table, ops: Sequence[Op], frame: Frame, state: object) -> None:
    """The loop of the back ends that run in Python. Each implementation is given `state`."""
    if frame.context.cache is not None:
        ops = [op for op in ops if not reads_memory(op)]
    if not routing.observers:
        for op in ops:
            table[type(op)].run(op, state)
        return
    for op in ops:
        with routing.inside(frame.bound.module, op.name):
            table[type(op)].run(op, state)
