"""The keys and values of a search, each written once."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..engine.spec import Attention, Linear, Projection, StackSpec
from ..engine.stepwise import project
from ..ops.attention import Visibility, attend
from ..ops.decoding import cached_attention
from ..ops.routing import is_ordinary


def _attentions(spec: StackSpec) -> list[Any]:
    branches = [sublayer.branch for layer in spec.layers for sublayer in layer.sublayers]
    return [branch for branch in branches if isinstance(branch, Attention)]


def uncached_reason(spec: StackSpec) -> str | None:
    """Why the decoder has to be run on the whole prefix at each step, if it has."""
    if spec.padded_reason or any(layer.call is not None for layer in spec.layers):
        return spec.padded_reason or "a layer is sharded"
    for attention in _attentions(spec):
        weights = [part.weight for part in attention.inputs if isinstance(part, Linear)]
        if not all(map(is_ordinary, weights)):
            return "an attention's weight is a subclass of Tensor"
        if len({weight.shape for weight in weights}) > 1:
            return "an attention's projections differ in shape"
    return None


def _side_by_side(parts: Sequence[Projection], x: Tensor) -> Tensor:
    results = [project(part, x) for part in parts]
    return torch.cat(results, -1) if len(results) > 1 else results[0]


class KeyValueCache:
    """For a spec from `Copies`.

    `origins` says which row holds each position of a beam's past, so beams move no keys. Given the
    `capacity` of a source, every tensor stays where it is from one batch to the next.
    """

    def __init__(
        self, spec: StackSpec, sequences: int, beams: int, like: Tensor, capacity: int | None
    ) -> None:
        self.spec, self.beams, self.capacity = spec, beams, capacity
        self.origins = like.new_zeros((sequences * beams, 0), dtype=torch.int32)
        self.step = like.new_zeros(1, dtype=torch.int64)
        self.padding: Any = None
        self.distances: Any = None
        self._source_length = 0
        # By the attention's id. They are made when their dtype has shown itself.
        self._past: dict[int, Tensor] = {}
        self._source: dict[int, Tensor] = {}

    def _own_rows(self, rows: int) -> Tensor:
        return torch.arange(rows, dtype=torch.int32, device=self.origins.device)[:, None]

    def start(self, memory: Tensor, padding: Tensor | None) -> None:
        """Cross-attention's keys and values, once for all of a sequence's beams."""
        self.origins.copy_(self._own_rows(len(self.origins)))
        if self.spec.position_bias is not None:
            new = self.spec.position_bias.by_distance()
            self.distances = new if self.distances is None else self.distances.copy_(new)
        (sequences, length, _), before = memory.shape, self._source_length
        self._source_length = length
        for attention in filter(lambda attention: attention.cross, _attentions(self.spec)):
            key, new = id(attention), _side_by_side(attention.inputs[1:], memory)
            if self.capacity is None:
                self._source[key] = new
                continue
            if key not in self._source:
                self._source[key] = new.new_zeros(sequences, self.capacity, new.shape[2])
            self._source[key][:, :length] = new
            if length < before:  # a NaN left there would survive its weight of zero
                self._source[key][:, length:before].zero_()
        if self.capacity is None:
            self.padding = padding
            return
        if self.padding is None:
            self.padding = memory.new_empty(sequences, self.capacity, dtype=torch.bool)
        used = self.padding.fill_(True)[:, :length]
        used.zero_() if padding is None else used.copy_(padding)

    def reserve(self, positions: int) -> None:
        rows, used = self.origins.shape
        added = self._own_rows(rows).expand(-1, positions - used)
        self.origins = torch.cat([self.origins, added], 1)
        for key in self._past:  # one at a time, so that only one is ever there twice
            old = self._past[key]
            self._past[key] = old.new_empty((rows, positions, *old.shape[2:]))
            self._past[key][:, :used] = old

    def select(self, sequences: Tensor) -> None:
        rows = self._own_rows(len(self.origins)).view(-1, self.beams)[sequences].flatten()
        self.origins = self.origins[rows] + (self._own_rows(len(rows)) - rows[:, None])
        for tensors, chosen in ((self._past, rows), (self._source, sequences)):
            for key in tensors:
                tensors[key] = tensors[key].index_select(0, chosen)
        self.padding = None if self.padding is None else self.padding[sequences]

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        """`x` is one position of every row, or (sequences, length, width) for a whole prompt."""
        key, heads, scale = id(attention), attention.heads, attention.scale
        if attention.cross:
            # A sequence's beams are the queries of one attention, so they share its keys.
            source, q = self._source[key], project(attention.inputs[0], x)
            keys, queries = Visibility(padding=self.padding), q.view(len(source), -1, q.shape[-1])
            return attend(queries, source, None, keys, heads=heads, scale=scale).view_as(q)
        qkv = _side_by_side(attention.inputs, x)
        shape = (2, heads, qkv.shape[-1] // (3 * heads))
        if key not in self._past:
            self._past[key] = qkv.new_empty(*self.origins.shape, *shape)
        past = self._past[key]
        if x.dim() == 2:
            return cached_attention(qkv, past, self.origins, self.step, scale, self.distances)
        past[:: self.beams, : x.shape[1]] = qkv.unflatten(2, (3, *shape[1:]))[:, :, 1:]
        keys = Visibility(causal=True, distances=self.distances)
        return attend(qkv, None, None, keys, heads=heads, scale=scale)

    def share_prompt(self, length: int) -> None:
        """Each sequence's first beam holds it for all."""
        self.origins[:, :length] = self._own_rows(len(self.origins)) // self.beams * self.beams

    def reorder(self, parents: Tensor, length: int) -> None:
        self.origins[:, :length] = self.origins[:, :length].index_select(0, parents)

    def contents(self, length: int) -> Iterator[tuple[bool, Tensor, Tensor]]:
        """Each attention's kind, and copies of its (rows, heads, positions, dim) K and V."""
        positions = torch.arange(length, device=self.origins.device)
        for attention in _attentions(self.spec):
            if attention.cross:
                both = self._source[id(attention)][:, : self._source_length]
                both = both.unflatten(2, (2, attention.heads, -1)).repeat_interleave(self.beams, 0)
            else:
                both = self._past[id(attention)][self.origins[:, :length], positions]
            keys, values = both.permute(2, 0, 3, 1, 4)
            yield attention.cross, keys, values
