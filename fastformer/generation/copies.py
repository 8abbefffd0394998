"""A decoder's weights as its step wants them: Q, K and V joined, and in autocast's dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import copy_all
from ..engine.spec import Attention, Linear, StackSpec
from ..ops.arguments import autocast_dtype
from ..ops.routing import is_ordinary


class Copies:
    """They never move, so a graph may read them. `refresh` brings them up to date."""

    def __init__(self) -> None:
        self._pairs: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}

    def refresh(self) -> None:
        for targets, sources in self._pairs.values():  # by dtypes, so that each is one launch
            copy_all(targets, sources)

    def _joined(self, tensors: Sequence[Any], sizes: list[int]) -> Any:
        """A None among them stands for zeros."""
        like = next((tensor for tensor in tensors if tensor is not None), None)
        if like is None or (len(tensors) == 1 and autocast_dtype(like) in (None, like.dtype)):
            return like
        make = like.new_empty if all(tensor is not None for tensor in tensors) else like.new_zeros
        whole = make(sum(sizes), *like.shape[1:], dtype=autocast_dtype(like))
        for share, tensor in zip(whole.split_with_sizes(sizes), tensors):
            if tensor is not None:
                targets, sources = self._pairs.setdefault((share.dtype, tensor.dtype), ([], []))
                targets.append(share)
                sources.append(tensor)
        return whole

    def projections(self, *parts: Any) -> tuple[Any, ...]:
        """One Linear for them all, unless one of them has to be called."""
        if not all(isinstance(part, Linear) and is_ordinary(part.weight) for part in parts):
            return parts
        weights, biases = zip(*parts)
        sizes = [len(weight) for weight in weights]
        return (Linear(self._joined(weights, sizes), self._joined(biases, sizes)),)

    def _branch(self, branch: Any) -> Any:
        """A cross-attention's inputs come out as Q, and then what gives K and V."""
        (out,) = self.projections(branch.out)
        if not isinstance(branch, Attention):
            (up,), (gate,) = self.projections(branch.up), self.projections(branch.gate)
            return branch._replace(up=up, gate=gate, out=out)
        inputs: Any = branch.inputs
        if not branch.cross:
            return branch._replace(inputs=self.projections(*inputs), out=out)
        if len(inputs) == 1:
            ((weight, bias),), inner = self.projections(*inputs), len(inputs[0].weight) // 3
            biases = (None, None) if bias is None else (bias[:inner], bias[inner:])
            inputs = (Linear(weight[:inner], biases[0]), Linear(weight[inner:], biases[1]))
        else:
            inputs = (*self.projections(inputs[0]), *self.projections(*inputs[1:]))
        return branch._replace(inputs=inputs, out=out)

    def spec(self, spec: StackSpec) -> StackSpec:
        layers = []
        for layer in spec.layers:
            sublayers = [one._replace(branch=self._branch(one.branch)) for one in layer.sublayers]
            layers.append(layer._replace(sublayers=tuple(sublayers), checkpoint=None))
        return spec._replace(layers=tuple(layers))
