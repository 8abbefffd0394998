"""The keys and values of a search, each written once."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.backends import torch_ops
from ..engine.backends.table import Bound, Frame, Implementation, Randomness, Table, unsupported
from ..engine.context import Context, Memory, Projected
from ..engine.execute import distances
from ..engine.freed import FreedWeight
from ..engine.layout import Layout
from ..engine.plan import KEYS, VALUES, Attend, Call, Project, Rotate, reads_memory
from ..graphs.buffers import Buffers
from ..ops.attention import Visibility, attend
from ..ops.decoding import cached_attention
from ..ops.host import upload
from ..ops.routing import is_ordinary


def uncached_reason(bound: Bound) -> str | None:
    """Why the decoder has to be run on the whole prefix at each step, if it has."""
    for op in bound.plan.ops:
        if isinstance(op, Call) and op.takes_context:
            return op.reason
        if isinstance(op, Attend | Rotate) and (lacking := unsupported(op, _TABLE)):
            return f"the cache declines, since {lacking}"
        if isinstance(op, Project) and len(op.linears) > 1:
            weights = [bound.weights[linear.weight] for linear in op.linears]
            if not all(is_ordinary(one) or type(one) is FreedWeight for one in weights):
                return "an attention's weight is a subclass of Tensor"
            if len({weight.shape for weight in weights}) > 1:
                return "an attention's projections differ in shape"
    return None


def _project_memory(bound: Bound, memory: Tensor) -> Iterator[tuple[Attend, Tensor]]:
    """Each cross-attention, with its keys and values side by side."""
    layout = Layout(*memory.shape[:2])
    frame = Frame(bound, Context(layout, Memory(memory, layout)), Randomness(), memory)
    state = torch_ops.State(frame)
    for op in bound.plan.ops:
        if isinstance(op, Project) and reads_memory(op) and op.number in bound.packed:
            frame.values[KEYS] = bound.packed[op.number](memory)
        elif reads_memory(op):
            torch_ops.TABLE[type(op)].run(op, state)
        elif isinstance(op, Attend) and op.cross:
            yield op, torch_ops.side_by_side((frame.take(KEYS), frame.take(VALUES)))


class Room(NamedTuple):
    """The sizes of a cache that serves one batch after another, and the memory that it lies in."""

    sequences: int  # those beyond a batch's own are filler, and attend to no source
    length: int  # of a source
    buffers: Buffers


class KeyValueCache:
    """`origins` says which row holds each position of a beam's past, so beams move no keys.

    It has -1 for the padding ahead of a prompt. Given a `room`, every tensor stays where it is from
    one batch to the next. The cross-attentions of the `watched` layers keep their queries too.
    """

    def __init__(
        self, beams: int, memory: Tensor, room: Room | None, watched: tuple[int, ...] = ()
    ) -> None:
        self.beams, self.room, self.sequences, self.watched = beams, room, len(memory), watched
        rows = beams * (len(memory) if room is None else room.sequences)
        self.origins = memory.new_zeros((rows, 0), dtype=torch.int32)
        self.step = memory.new_zeros(1, dtype=torch.int64)
        self.skipped = memory.new_zeros((rows, 1), dtype=torch.int64)  # the length of that padding
        self.padding: Tensor | None = None
        self.distances: Tensor | None = None
        self.source_length = 0
        # By `Attend.number`. They are made when their dtype has shown itself.
        self.past: dict[int, Tensor] = {}  # (rows, positions, 2, heads, head_dim)
        self.source: dict[int, Tensor] = {}  # (sequences, length, keys and values)
        self.queries: dict[int, Tensor] = {}  # (rows, positions, width), after the prompt
        self.attentions: list[Attend] = []
        self.watched_attentions: dict[int, Attend] = {}  # by layer
        self.prompt_padding: Tensor | None = None  # (sequences, length)

    def _own_rows(self, rows: int) -> Tensor:
        return torch.arange(rows, dtype=torch.int32, device=self.origins.device)[:, None]

    def start(self, bound: Bound, memory: Tensor, padding: Tensor | None) -> None:
        """Cross-attention's keys and values, once for all of a sequence's beams."""
        self.attentions = [op for op in bound.plan.ops if isinstance(op, Attend)]
        crossing = [op for op in self.attentions if op.cross]
        self.watched_attentions = {layer: crossing[layer] for layer in self.watched}
        self.origins.copy_(self._own_rows(len(self.origins)))
        self.skipped.zero_()
        if (bias := distances(bound)) is not None:
            self.distances = bias if self.distances is None else self.distances.copy_(bias)
        (self.sequences, self.source_length, _), room = memory.shape, self.room
        if room is None:
            self.source = {op.number: new for op, new in _project_memory(bound, memory)}
            self.padding = padding
            return
        used = slice(self.sequences), slice(self.source_length)
        for op, new in _project_memory(bound, memory):
            if op.number not in self.source:
                shape = (room.sequences, room.length, new.shape[2])
                self.source[op.number] = room.buffers.get(("source", op.number), shape, new.dtype)
            # A NaN that was left in the unused part would survive its weight of zero.
            self.source[op.number].zero_()[used] = new
        if self.padding is None:
            self.padding = memory.new_empty(room.sequences, room.length, dtype=torch.bool)
        own = self.padding.fill_(True)[used]
        own.zero_() if padding is None else own.copy_(padding)

    def _empty_past(self, number: int, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if self.room is None:
            return like.new_empty(shape)
        return self.room.buffers.get(("past", number), shape, like.dtype)

    def reserve(self, positions: int) -> None:
        rows, used = self.origins.shape
        added = self._own_rows(rows).expand(-1, positions - used)
        self.origins = torch.cat([self.origins, added], 1)
        for tensors in (self.past, self.queries):
            for key in tensors:  # one at a time, so that only one is ever there twice
                # In a room, the new one may lie in the same memory.
                old = tensors[key] if self.room is None else tensors[key].clone()
                tensors[key] = self._empty_past(key, (rows, positions, *old.shape[2:]), old)
                tensors[key][:, :used] = old

    def select(self, sequences: Tensor) -> None:
        rows = self._own_rows(len(self.origins)).view(-1, self.beams)[sequences].flatten()
        origins, self.skipped = self.origins[rows], self.skipped[rows]
        self.origins = origins + (self._own_rows(len(rows)) - rows[:, None]) * (origins >= 0)
        for tensors, chosen in ((self.past, rows), (self.queries, rows), (self.source, sequences)):
            for key in tensors:
                tensors[key] = tensors[key].index_select(0, chosen)
        self.padding = None if self.padding is None else self.padding[sequences]

    def past_of(self, op: Attend, like: Tensor) -> Tensor:
        if op.number not in self.past:
            shape = (*self.origins.shape, 2, op.kv_heads, op.head_dim)
            self.past[op.number] = self._empty_past(op.number, shape, like)
        return self.past[op.number]

    def queries_of(self, op: Attend, like: Tensor) -> Tensor:
        if op.number not in self.queries:
            shape = (*self.origins.shape, op.heads * op.head_dim)
            self.queries[op.number] = self._empty_past(op.number, shape, like)
        return self.queries[op.number]

    def attend(self, op: Attend, projected: Projected) -> Tensor:
        """For one position of every row, or for (sequences, length, width) of a whole prompt."""
        x, heads, scale = torch_ops.side_by_side(projected), op.heads, op.scale
        if op.cross:
            # A sequence's beams are the queries of one attention, so they share its keys.
            source = self.source[op.number]
            if x.dim() == 2 and op in self.watched_attentions.values():
                self.queries_of(op, x).index_copy_(1, self.step, x[:, None])
            keys, queries = Visibility(padding=self.padding), x.view(len(source), -1, x.shape[-1])
            return attend(queries, source, None, keys, heads=heads, scale=scale).view_as(x)
        past, bias = self.past_of(op, x), self.distances if op.position_bias else None
        if x.dim() == 2:
            return cached_attention(x, past, self.origins, self.step, scale, bias)
        past[:: self.beams, : x.shape[1]] = x.unflatten(2, (3, heads, op.head_dim))[:, :, 1:]
        keys = Visibility(padding=self.prompt_padding, causal=True, distances=bias)
        return attend(x, None, None, keys, heads=heads, scale=scale)

    def share_prompt(self, length: int) -> None:
        """Each sequence's first beam holds it for all."""
        self.origins[:, :length] = self._own_rows(len(self.origins)) // self.beams * self.beams
        if self.prompt_padding is not None:
            padding = self.prompt_padding.repeat_interleave(self.beams, 0)
            self.origins[:, :length].masked_fill_(padding, -1)
            self.skipped.copy_(padding.sum(1, keepdim=True))

    def reorder(self, parents: Tensor, length: int) -> None:
        self.origins[: len(parents), :length] = self.origins[:, :length].index_select(0, parents)

    def cross_weights(self, layer: int, head: int, rows: Tensor, first: int) -> Tensor:
        """A watched head's float32 weights, as (len(rows), source length).

        `rows` is on the CPU, and says whose query counts at each position from `first` on.
        """
        op, device = self.watched_attentions[layer], self.origins.device
        columns = slice(head * op.head_dim, (head + 1) * op.head_dim)
        positions = torch.arange(first, first + len(rows), device=device)
        queries = self.queries[op.number][upload(rows, device), positions, columns].float()
        owners, counts = (rows // self.beams).unique_consecutive(return_counts=True)
        keys = self.source[op.number][:, : self.source_length, columns]
        runs = zip(queries.split(counts.tolist()), owners.tolist())
        scores = torch.cat([part @ keys[owner].float().T for part, owner in runs])
        return scores.mul_(op.scale).softmax(1)

    def contents(self, length: int) -> Iterator[tuple[bool, Tensor, Tensor]]:
        """Each attention's kind, and copies of its (rows, heads, positions, dim) K and V."""
        positions = torch.arange(length, device=self.origins.device)
        for op in self.attentions:
            if op.cross:
                both = self.source[op.number][: self.sequences, : self.source_length]
                both = both.unflatten(2, (2, op.heads, -1)).repeat_interleave(self.beams, 0)
            else:
                origins = self.origins[: self.sequences * self.beams, :length]
                firsts = self._own_rows(len(origins)) // self.beams * self.beams
                both = self.past[op.number][torch.where(origins < 0, firsts, origins), positions]
            keys, values = both.permute(2, 0, 3, 1, 4)
            yield op.cross, keys, values


# What the cache implements of the ops that depend on positions. It has no Rotate, and no window.
_TABLE: Table = {Attend: Implementation(KeyValueCache.attend, ("cross", "position_bias"))}
