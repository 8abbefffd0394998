"""Searches that stay between calls, with their caches and their graphs."""

import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..engine.ledger import Ledger, release_with
from ..engine.stack import Stack
from ..engine.state import count_eager
from ..engine.weights import Matrix
from ..graphs.admission import Admission
from ..graphs.buckets import rounded
from ..graphs.buffers import Buffers
from ..graphs.capture import numeric_modes
from ..graphs.fingerprint import Fingerprint, fingerprint, summarize
from ..ops import routing
from .cache import Room
from .options import Options
from .replayed import ANY_STEP, StepGraphs
from .search import Search
from .step import CachedDecoder, DecoderIO, JoinedWeights, Prompt, StepWeights
from .stepper import Stepper

Driver = Search | Stepper

_MOST_DRIVERS = 32  # in a workspace
_MOST_WORKSPACES = 8  # each thread that searches at the same time needs one
_MOST_KINDS = 2  # among those, such as one with autocast and one without
_BUDGET = 128
_LEAST_CAPACITY = 64


class Decoding(NamedTuple):
    """One search, or with no `options` the steps of someone else's loop."""

    stack: Stack
    weights: StepWeights
    io: DecoderIO
    memory: Tensor
    padding: Tensor | None
    beams: int
    options: Options | None
    most_positions: int
    # What `io` and the output layer call. None if the search may not be kept for another call.
    modules: Sequence[nn.Module] | None
    settings: Hashable = None  # all else that `io` depends on
    prompt: Prompt = Prompt()
    watched: tuple[int, ...] = ()  # the layers whose cross-attention's weights someone asks for

    def driver(self, joined: JoinedWeights, room: Room | None, graphs: StepGraphs | None) -> Driver:
        decoder = CachedDecoder(joined, self.io, self.memory, self.beams, room, self.watched)
        like = self.memory if room is None else self.memory.new_empty(room.sequences, 0)
        if self.options is None:
            return Stepper(decoder, like, graphs)
        return Search(decoder, self.options, like, graphs, decoder.native is not None)


class _Key(NamedTuple):
    sequences: int
    beams: int
    options: Options | None
    watched: tuple[int, ...]


class _Workspace:
    """Drivers on the same weights, which run one at a time, and so share their caches' memory."""

    def __init__(self, kind: Hashable, watchers: list[object], decoding: Decoding) -> None:
        self.kind, self.watchers = kind, watchers
        self.joined = JoinedWeights(decoding.weights, decoding.memory)
        self.buffers, self.most_rows = Buffers(decoding.memory.device), 0
        self.drivers: dict[_Key, tuple[Room, Driver]] = {}

    def take(self, key: _Key, length: int) -> tuple[Room, Driver] | None:
        fits = key in self.drivers and self.drivers[key][0].length >= length
        return self.drivers.pop(key) if fits else None

    def smallest_for(self, decoding: Decoding) -> Driver | None:
        """Of the drivers that can serve it without growing."""
        sequences, length, _ = decoding.memory.shape
        for key in sorted(self.drivers, key=lambda key: key.sequences):
            room, driver = self.drivers[key]
            alike = key[1:] == (decoding.beams, decoding.options, decoding.watched)
            holds = room.sequences >= sequences and room.length >= length
            if alike and holds and (key.options or driver.positions >= decoding.most_positions):
                return driver
        return None

    def make_room(self, key: _Key, admission: Admission) -> bool:
        """Drop what is in the way of a new driver for this key. Returns whether one can be kept."""
        self.drivers.pop(key, None)  # its room for the source is too small
        if key.sequences * key.beams > self.most_rows:  # the others would keep the old buffers
            self.drivers, self.most_rows = {}, key.sequences * key.beams
        if len(self.drivers) < _MOST_DRIVERS:
            return True
        rarest = admission.to_evict(key, self.drivers)
        return rarest is not None and self.drivers.pop(rarest) is not None


def _baked_in(decoding: Decoding) -> tuple[Hashable, Fingerprint] | str:
    """All that a graph of the step depends on, but for its key. Or else why there can be none."""
    (bound, output, _), memory = decoding.weights, decoding.memory
    modules = summarize(decoding.modules or ())
    state = modules if isinstance(modules, str) else fingerprint([bound], [modules])
    if isinstance(state, str):
        return state
    tensors = [*(output if isinstance(output, Matrix) else ()), decoding.io.logits_bias]
    others = [x.data_ptr() for x in tensors if x is not None]
    stream = torch.cuda.current_stream(memory.device)
    modes = (numeric_modes(memory), torch.is_inference_mode_enabled(), stream)
    own = (decoding.io.output_scale, decoding.settings, memory.shape[2], memory.dtype)
    return (state.settings, state.addresses, *others, *own, modes), state


class IdleSearches:
    """A ledger's `Holder`. A workspace that is in use is taken out, so threads never share it.

    Old pickles name this class, so it has to keep its name and its module.
    """

    def __init__(self) -> None:
        self._lock, self._admission = threading.RLock(), Admission(_BUDGET)
        self.release()

    def release(self) -> None:
        with self._lock:
            self._idle: list[_Workspace] = []
            self._graphs: dict[torch.cuda.Stream, StepGraphs] = {}
            self._watchers: list[object] = []  # of the weights that the graphs' pools serve

    def reserved_bytes(self) -> int:
        pools = [one.pool for one in [*self._graphs.values()] if one.pool is not None]
        kept = sum(one.buffers.nbytes + one.joined.nbytes for one in self._idle)
        return kept + sum(pool.reserved_bytes() for pool in pools)

    def _step_graphs(self, ledger: Ledger, state: Fingerprint, device: torch.device) -> StepGraphs:
        self._watchers = self._watchers or release_with(state.parameters, self)
        stream = torch.cuda.current_stream(device)
        if stream not in self._graphs:
            self._graphs[stream] = StepGraphs(device, ledger, self._admission)
            ledger.add(self)
        return self._graphs[stream]

    def _borrow(self, kind: Hashable, state: Fingerprint, decoding: Decoding) -> _Workspace:
        with self._lock:
            alike = [one for one in self._idle if one.kind == kind]
            space = max(alike, key=lambda one: len(one.drivers), default=None)
            self._idle = [one for one in self._idle if one is not space]
        if space is None:
            return _Workspace(kind, release_with(state.parameters, self), decoding)
        space.joined.renew(decoding.weights)
        return space

    def _give_back(self, space: _Workspace) -> None:
        space.joined.put_away()
        with self._lock:
            if space.drivers and self._graphs:  # or else all was released meanwhile
                idle = [*self._idle, space][-_MOST_WORKSPACES:]
                kinds = [*dict.fromkeys(one.kind for one in reversed(idle))][:_MOST_KINDS]
                self._idle = [one for one in idle if one.kind in kinds]

    @contextmanager
    def _kept(self, decoding: Decoding, space: _Workspace, graphs: StepGraphs) -> Iterator[Driver]:
        """The driver for this kind of call, which is built if need be. An error drops them all."""
        sequences, length, _ = decoding.memory.shape
        key = _Key(rounded(sequences), decoding.beams, decoding.options, decoding.watched)
        with self._lock:
            self._admission.count(key)
            found = space.take(key, length)
            keeps = found is not None or space.make_room(key, self._admission)
        if found is not None:
            room, driver = found
        else:
            room = Room(key.sequences, max(rounded(length), _LEAST_CAPACITY), space.buffers)
            driver = decoding.driver(space.joined, room if keeps else None, graphs)
        outgrown = space.buffers.outgrown
        if graphs.ledger.phase == "warming":  # or a longer sequence would later need another graph
            driver.reserve(decoding.most_positions)
        yield driver
        if space.buffers.outgrown != outgrown:  # the others would keep the old buffers
            space.drivers.clear()
        if keeps:
            space.drivers[key] = room, driver
        self._give_back(space)

    @contextmanager
    def _warm(self, decoding: Decoding, space: _Workspace, graphs: StepGraphs) -> Iterator[Driver]:
        """After `warm_up`. No driver can be replaced, so none may grow, and errors drop none."""
        try:
            yield space.smallest_for(decoding) or decoding.driver(space.joined, None, graphs)
        finally:
            self._give_back(space)

    @contextmanager
    def driver(self, decoding: Decoding) -> Iterator[Driver]:
        memory, stack = decoding.memory, decoding.stack
        if isinstance(baked_in := _baked_in(decoding), str):
            routing.note("search", "eager", baked_in, stack.module)
            count_eager(stack.state, baked_in)
            yield _plain_driver(decoding, None)
            return
        kind, state = baked_in
        with self._lock:
            graphs = self._step_graphs(stack.state.ledger, state, memory.device)
            graphs.make_room(rounded(len(memory)) * decoding.beams)
            self._admission.count(ANY_STEP)
        borrowed: AbstractContextManager[Driver]
        if decoding.modules is None:
            borrowed = nullcontext(_plain_driver(decoding, graphs))
        else:
            choose = self._warm if graphs.ledger.phase == "warm" else self._kept
            borrowed = choose(decoding, self._borrow(kind, state, decoding), graphs)
        with borrowed as driver:
            driver.replayed.start()
            yield driver
        replayed = driver.replayed
        self._admission.earn(replayed.steps)  # a capture pays for itself within a long search
        if replayed.refusal is not None:
            count_eager(stack.state, replayed.refusal)
        elif replayed.graph is not None:
            stack.state.ledger.count_replay()


def _plain_driver(decoding: Decoding, graphs: StepGraphs | None) -> Driver:
    """For one call, at its own sizes."""
    return decoding.driver(JoinedWeights(decoding.weights, decoding.memory), None, graphs)


# By the whole model. A search refers to the decoder, so kept on that it would form a cycle.
_searches: weakref.WeakKeyDictionary[nn.Module, IdleSearches] = weakref.WeakKeyDictionary()


def release_searches(model: nn.Module) -> None:
    if (searches := _searches.get(model)) is not None:
        searches.release()


@contextmanager
def running(model: nn.Module, decoding: Decoding) -> Iterator[Driver]:
    """A driver that has taken in the memory. On a GPU it may be one that `model` has kept."""
    stack, memory = decoding.stack, decoding.memory
    borrowed: AbstractContextManager[Driver]
    is_refused = stack.is_frozen and stack.graphs is None  # by `freeze(graphs=False)`
    if memory.is_cuda and len(memory) and decoding.io.capturable and not is_refused:
        borrowed = _searches.setdefault(model, IdleSearches()).driver(decoding)
    else:
        borrowed = nullcontext(_plain_driver(decoding, None))
    with borrowed as driver:
        assert isinstance(driver.decoder, CachedDecoder)
        driver.decoder.start(memory, decoding.padding, decoding.prompt)
        yield driver
