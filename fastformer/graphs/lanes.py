"""The memory of a stack's graphs on one stream.

A lane is a pool, and the programs that share it. It holds the activations of one forward pass. So a
step with three forward passes before its backward uses three lanes, and as much memory as eagerly.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.ledger import release_with
from .buckets import SMALL_BATCH
from .buffers import Buffers
from .capture import Pool
from .inputs import Capacity
from .program import Program
from .sink import Sink

MOST_LANES = 16
_MOST_PLACEMENTS = 16
_CALLS_PER_REVIEW = 1024


class Key(NamedTuple):
    kind: Hashable  # all that a program bakes in, but for its sizes
    capacities: tuple[Capacity, ...]

    @property
    def tokens(self) -> int:
        return sum(capacity.tokens for capacity in self.capacities)

    def holds(self, other: "Key") -> bool:
        pairs = [pair for both in zip(self.capacities, other.capacities) for pair in zip(*both)]
        return self.kind == other.kind and all(own >= needed for own, needed in pairs)


class Lane:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.most_training_tokens = self.most_inference_tokens = 0  # of any batch so far
        self.recent_tokens = 0  # of the largest batch since the last review
        self.activations: Callable[[], object] = lambda: None  # a weak reference, while in use
        self.sink: Callable[[], Sink | None] = lambda: None  # likewise, of that call
        self.clear()

    def clear(self) -> None:
        self.programs: dict[Key, Program] = {}
        self.buffers, self.reserved = Buffers(self.device), 0
        self.pool: Pool | None = None

    def pool_for(self, tokens: int, training: bool) -> Pool:
        """Small tensors fit the blocks of large ones and not the reverse, so growing starts afresh.

        Evaluation needs far less than training, and is no reason to capture that again.
        """
        if training:
            outgrown = 0 < self.most_training_tokens < tokens
            self.most_training_tokens = max(self.most_training_tokens, tokens)
        else:
            outgrown = not self.most_training_tokens and 0 < self.most_inference_tokens < tokens
            self.most_inference_tokens = max(self.most_inference_tokens, tokens)
        if outgrown:
            self.clear()
        if self.pool is None:
            torch.cuda.empty_cache()  # a pool can use neither a dead pool's memory nor the cache's
            self.pool = Pool(self.device)
        return self.pool

    def larger_program(self, key: Key) -> Program | None:
        """The smallest that holds the batch, unless more than half of it would be filler."""
        most = max(2 * key.tokens, SMALL_BATCH)
        fitting = [own for own in self.programs if own.tokens <= most and own.holds(key)]
        return self.programs[min(fitting, key=lambda own: own.capacities)] if fitting else None

    def occupy(self, activations: object, sink: Sink) -> None:
        self.activations, self.sink = weakref.ref(activations), weakref.ref(sink)


class Lanes:
    """A ledger's `Holder`. All else is called under the lock."""

    def __init__(self, device: torch.device, lock: AbstractContextManager[object]) -> None:
        self.device, self.lock, self.calls = device, lock, 0
        self.lanes: list[Lane] = []
        # For each set of the weights' addresses, what stands for it in keys, and its watchers.
        self.placements: dict[tuple[int, ...], tuple[object, list[object]]] = {}
        self.too_many_tokens: int | None = None  # a size whose pool would break the memory's bound

    def release(self) -> None:
        with self.lock:
            self.lanes, self.placements, self.too_many_tokens = [], {}, None

    def reserved_bytes(self) -> int:
        return sum(lane.reserved for lane in self.lanes)

    def placement(self, addresses: tuple[int, ...], weights: Sequence[Tensor]) -> object:
        """What stands for these addresses in a key, until one of the weights is freed.

        Several sets may be in use in turn, as when adapters are switched.
        """
        if (found := self.placements.get(addresses)) is None:
            if len(self.placements) >= _MOST_PLACEMENTS:
                self.release()
            found = self.placements[addresses] = object(), release_with(weights, self)
        return found[0]

    def held(self) -> set[Key]:
        return {key for lane in self.lanes for key in lane.programs}

    def evict(self, key: Key) -> None:
        for lane in self.lanes:
            lane.programs.pop(key, None)

    def free_lane(self) -> Lane | None:
        lane = next((lane for lane in self.lanes if lane.activations() is None), None)
        if lane is None and len(self.lanes) < MOST_LANES:
            self.lanes.append(lane := Lane(self.device))
        return lane

    def sink_for(self, parameters: Sequence[Tensor]) -> Sink:
        """That of a forward pass which still waits for its backward, if there is one."""
        for lane in self.lanes:
            sink = None if lane.activations() is None else lane.sink()
            if sink is not None and sink.serves(parameters):
                return sink
        return Sink(parameters, self.device)

    def count_call(self) -> None:
        """Now and then, give up the lanes that are far larger than the traffic has come to need."""
        self.calls += 1
        if self.calls % _CALLS_PER_REVIEW:
            return
        for index, lane in enumerate(self.lanes):
            most = max(lane.most_training_tokens, lane.most_inference_tokens)
            if not lane.recent_tokens or most > max(2 * lane.recent_tokens, SMALL_BATCH):
                self.lanes[index] = Lane(self.device)
            lane.recent_tokens = 0
