"""All that fastformer keeps on a stack's module, under one attribute."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn

from ..compat import (
    constant_when_compiled,
    has_been_reported,
    recomputation_scope,
    remove_load_hooks,
)
from ..ops import routing
from .frozen import FrozenWeights
from .ledger import Ledger

if TYPE_CHECKING:
    from .run import Pass
    from .stack import Description

ATTRIBUTE = "_fastformer"
_MOSTLY_EAGER = "mostly eager"  # stands among a stack's warnings once that one has been given


class Graphs(Protocol):
    """Where CUDA graphs plug into the engine, which knows nothing else about them."""

    def replay(self, passes: "Sequence[Pass]") -> Tensor | None:
        """The last pass's whole output, or None if the passes have to run eagerly."""


@dataclass(frozen=True)
class Options:
    """What `accelerate` was asked for, and what it found out about the stack's readers."""

    skip_padding: bool = False
    always_skips: bool = False  # even under a head that would read the padding
    padding_is_read: bool = False  # by a head
    first_is_read: bool = False  # position 0, even where it is padding
    cache_is_read: bool = False  # by a head that generates, and does not tell its decoder so

    @property
    def skips(self) -> bool:
        return self.skip_padding and not self.padding_is_read


class StackState:
    """Pickles name this class, so it has to keep its name and its module."""

    def __init__(
        self,
        options: Options = Options(),
        graphs: Graphs | None = None,
        frozen: FrozenWeights | None = None,
    ) -> None:
        self.options, self.graphs, self.frozen = options, graphs, frozen
        self.description: Description | None = None  # with its guard and its plans
        self.warned: set[str] = set()
        self.ledger = Ledger()

    def __reduce__(self) -> tuple[object, ...]:
        """A copy keeps the options alone. Graphs and frozen weights copy as empty ones."""
        settings = (self.options, self.graphs, self.frozen)
        if settings == (Options(), None, None):  # so a stock module's pickle needs no fastformer
            return type(None), ()
        return StackState, settings


_NO_STATE = StackState()


def state_of(module: nn.Module) -> StackState:
    """For reading. A module that has none gets one that all such modules share."""
    return module.__dict__.get(ATTRIBUTE) or _NO_STATE


def own_state(module: nn.Module) -> StackState:
    """For writing."""
    if module.__dict__.get(ATTRIBUTE) is None:
        module.__dict__[ATTRIBUTE] = StackState()
    return module.__dict__[ATTRIBUTE]


def set_options(module: nn.Module, **changes: bool) -> None:
    state = own_state(module)
    state.options = replace(state.options, **changes)


def freeze_stack(module: nn.Module, dtype: torch.dtype | None) -> None:
    thaw_stack(module)
    own_state(module).frozen = weights = FrozenWeights(dtype)
    # Torch does not count the changes to a tensor that was made in inference mode.
    module.register_load_state_dict_post_hook(weights.forget)


def thaw_stack(module: nn.Module) -> None:
    """This also frees the stack's graphs, which may read the frozen weights."""
    if (state := state_of(module)) is _NO_STATE:
        return
    state.ledger.release()
    state.ledger = Ledger()
    if state.frozen is not None:
        remove_load_hooks(module, state.frozen)
        state.frozen = None


_warned_while_compiling: set[str] = set()


@constant_when_compiled
def _warn_while_compiling(message: str) -> None:
    if message not in _warned_while_compiling:
        _warned_while_compiling.add(message)
        warnings.warn(message, stacklevel=1)


def warn_once(
    warned: set[str], feature: str, reason: str, outcome: str = "has no effect on this call"
) -> None:
    """For something that was asked for by name, and does not happen in this call."""
    message = f"fastformer: {feature} {outcome}, since {reason}"
    if has_been_reported(reason):
        return
    if torch.compiler.is_compiling():
        _warn_while_compiling(message)
    elif message not in warned:
        warned.add(message)
        warnings.warn(message, stacklevel=2)


def warn_of_padding(state: StackState, reason: str) -> None:
    """That padding is computed. A frozen model is silent, since its user did not ask to skip it."""
    if state.options.skip_padding and state.frozen is None:
        warn_once(state.warned, "skip_padding", reason)


def count_eager(state: StackState, reason: str) -> None:
    """For a call that might have replayed a graph. Warns once if that is how most calls go."""
    state.ledger.count_eager(reason)
    if _MOSTLY_EAGER in state.warned or (usual := state.ledger.reason_of_most_calls()) is None:
        return
    if not any(usual in message for message in [*state.warned]):  # or else the user knows
        state.warned.add(_MOSTLY_EAGER)
        warn_once(state.warned, "most calls", usual, "run eagerly and not as CUDA graphs")


def note_eager(module: nn.Module, reason: str) -> None:
    routing.note("graph", "eager", reason, module)
    count_eager(state_of(module), reason)


class _Thread(threading.local):
    graphs: Graphs | None = None
    scope: object = None  # in which the view was called


_thread = _Thread()


def view_graphs() -> Graphs | None:
    """Those of the `graphed` view that this thread is calling, which serve all its stacks.

    They do not serve one under a checkpoint inside the model. Its second run will come after the
    view's call has ended, and both runs have to take the same route.
    """
    if not in_view():
        return None
    return _thread.graphs if _thread.scope == recomputation_scope() else None


def in_view() -> bool:
    return not torch.compiler.is_compiling() and _thread.graphs is not None


@contextmanager
def using_graphs(graphs: Graphs) -> Iterator[None]:
    previous = _thread.graphs, _thread.scope
    _thread.graphs, _thread.scope = graphs, recomputation_scope()
    try:
        yield
    finally:
        _thread.graphs, _thread.scope = previous
