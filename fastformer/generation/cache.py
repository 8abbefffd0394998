"""The keys and values of a search, each written once."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.spec import Attention, Linear, StackSpec
from ..engine.weights import join
from ..ops.arguments import autocast_dtype
from ..ops.attention import Visibility, attend
from ..ops.decoding import cached_attention
from ..ops.routing import is_ordinary


class _Entry(NamedTuple):
    weight: Tensor  # of Q, K and V, or for a cross-attention of Q
    bias: Tensor | None
    keys_and_values: Tensor


def _attentions(spec: StackSpec) -> list[Any]:
    branches = [sublayer.branch for layer in spec.layers for sublayer in layer.sublayers]
    return [branch for branch in branches if isinstance(branch, Attention)]


def uncached_reason(spec: StackSpec) -> str | None:
    """Why the decoder has to be run on the whole prefix at each step, if it has."""
    if spec.padded_reason or any(layer.call is not None for layer in spec.layers):
        return spec.padded_reason or "a layer is sharded"
    for attention in _attentions(spec):
        if not all(isinstance(p, Linear) and is_ordinary(p.weight) for p in attention.inputs):
            return "an attention projection is custom or has hooks"
        if attention.scale is not None:
            return "an attention has a scale of its own"
        if len({(part.weight.shape, part.bias is None) for part in attention.inputs}) > 1:
            return "an attention's projections differ in shape"
    return None


class KeyValueCache:
    """`origins` says which row holds each position of a beam's past, so beams move no keys."""

    def __init__(self, spec: StackSpec, memory: Tensor, padding: Tensor, beams: int) -> None:
        self.sentences, self.source = len(memory), Visibility(padding=padding)
        self.origins = memory.new_zeros((len(memory) * beams, 0), dtype=torch.int32)
        self.step = memory.new_zeros(1, dtype=torch.int64)
        self._entries: dict[int, _Entry] = {}
        self._growing: list[int] = []  # the self-attentions
        for attention in _attentions(spec):
            weights, biases = zip(*attention.inputs)
            weight, bias = join([weights, biases], autocast_dtype(weights[0]))
            inner, heads = len(weight) // 3, attention.heads
            if attention.cross:
                q_bias, kv_bias = (None, None) if bias is None else (bias[:inner], bias[inner:])
                entry = _Entry(weight[:inner], q_bias, F.linear(memory, weight[inner:], kv_bias))
            else:
                shape = (*self.origins.shape, 2, heads, inner // heads)
                entry = _Entry(weight, bias, weight.new_empty(shape))
                self._growing.append(id(attention))
            self._entries[id(attention)] = entry

    def reserve(self, positions: int) -> None:
        rows, used = self.origins.shape
        self.origins = F.pad(self.origins, (0, positions - used))
        for key in self._growing:  # one at a time, so that only one is ever there twice
            old = self._entries[key].keys_and_values
            new = old.new_empty((rows, positions, *old.shape[2:]))
            new[:, : old.shape[1]] = old
            self._entries[key] = self._entries[key]._replace(keys_and_values=new)

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        weight, bias, keys_and_values = self._entries[id(attention)]
        projected = F.linear(x, weight, bias)
        if not attention.cross:
            return cached_attention(projected, keys_and_values, self.origins, self.step)
        # A sentence's beams are the queries of one attention, so they share its keys.
        q = projected.view(self.sentences, -1, projected.shape[1])
        return attend(q, keys_and_values, None, self.source, heads=attention.heads).flatten(0, 1)

    def reorder(self, parents: Tensor, step: Tensor) -> None:
        self.origins.copy_(self.origins[parents].index_copy_(1, step, parents.int()[:, None]))
