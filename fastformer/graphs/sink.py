"""One autograd node through which a stack's replays hand over their parameters' gradients.

A step on triplets has three backward replays. If each gave autograd its own gradients, a second
whole set would be held, and adding it would take a launch for each weight. So the replays add to
one set, and the sink's node, which autograd runs after them all, hands that over.
"""

import weakref
from collections.abc import Sequence
from operator import is_
from typing import Protocol

import torch
from torch import Tensor

from ..compat import backward_pass_id
from .gradients import GradientBuffers

Grads = Sequence[Tensor | None]


def _added(first: Grads, second: Grads) -> Grads:
    return [a if b is None else b if a is None else a + b for a, b in zip(first, second)]


class GradientSum:
    """Of one backward pass."""

    def __init__(self) -> None:
        self.received: GradientBuffers | None = None  # which a replay can add to by itself
        self.others: Grads | None = None

    def add(self, grads: Grads) -> None:
        self.others = grads if self.others is None else _added(self.others, grads)

    def add_received(self, received: GradientBuffers) -> None:
        if self.received is None:
            self.received = received
        elif received is not self.received:
            self.add(received.grads)

    def total(self) -> Grads:
        if self.received is not None:
            self.add(self.received.grads)
        assert self.others is not None, "autograd has run the sink ahead of every replay"
        return self.others


_Sums = weakref.WeakValueDictionary[int, GradientSum]  # by backward pass
_carried: weakref.WeakKeyDictionary[torch.UntypedStorage, GradientSum] = weakref.WeakKeyDictionary()


class _Context(Protocol):
    sums: _Sums


class GradientSink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, sums: _Sums, device: torch.device, *parameters: Tensor) -> Tensor:
        ctx.sums = sums
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: _Context, carrier: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.sums.pop(backward_pass_id()).total()


class Sink:
    def __init__(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        self.parameters = parameters
        self.sums: _Sums = weakref.WeakValueDictionary()
        self.link = GradientSink.apply(self.sums, device, *parameters)

    def serves(self, parameters: Sequence[Tensor]) -> bool:
        own = self.parameters
        return len(own) == len(parameters) and all(map(is_, own, parameters))

    def present_sum(self) -> tuple[GradientSum, Tensor | None]:
        """The sum of this backward pass, and what to return as the link's gradient.

        That gradient alone keeps the sum alive. A pass that wants only the inputs' gradients never
        runs the sink, and autograd then frees both.
        """
        if (total := self.sums.get(backward_pass_id())) is not None:
            return total, None
        total = self.sums[backward_pass_id()] = GradientSum()
        carrier = torch.empty_like(self.link)
        _carried[carrier.untyped_storage()] = total
        return total, carrier
