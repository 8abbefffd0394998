"""One autograd node through which a stack's replays hand over their parameters' gradients.

A step on triplets has three backward replays. If each gave autograd its own gradients, a second
whole set would be held, and adding it would take a launch for each weight. So the replays add to
one set, and the sink's node, which autograd runs after them all, hands that over.
"""

from collections.abc import Sequence
from operator import is_
from typing import Protocol

import torch
from torch import Tensor

from ..compat import backward_pass_id
from .gradients import Received

Grads = Sequence[Tensor | None]


def _added(first: Grads, second: Grads) -> Grads:
    return [a if b is None else b if a is None else a + b for a, b in zip(first, second)]


class GradientSum:
    """Of one backward pass."""

    def __init__(self) -> None:
        self.received: Received | None = None  # which a replay can add to by itself
        self.others: Grads | None = None

    def add(self, grads: Grads) -> None:
        self.others = grads if self.others is None else _added(self.others, grads)

    def add_received(self, received: Received) -> None:
        if self.received is None:
            self.received = received
        elif received is not self.received:
            self.add(received.grads)

    def total(self) -> Grads:
        if self.received is not None:
            self.add(self.received.grads)
        assert self.others is not None, "autograd has run the sink ahead of every replay"
        return self.others


class _Context(Protocol):
    sums: dict[int, GradientSum]

    def set_materialize_grads(self, value: bool) -> None: ...


class GradientSink(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, sums: dict[int, GradientSum], device: torch.device, *parameters: Tensor
    ) -> Tensor:
        ctx.sums = sums
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: _Context, _: None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.sums.pop(backward_pass_id()).total()


class Sink:
    def __init__(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        self.parameters = parameters
        # By backward pass. One that wants only the inputs' gradients never collects its sum.
        self.sums: dict[int, GradientSum] = {}
        self.link = GradientSink.apply(self.sums, device, *parameters)

    def serves(self, parameters: Sequence[Tensor]) -> bool:
        own = self.parameters
        return len(own) == len(parameters) and all(map(is_, own, parameters))

    def present_sum(self) -> GradientSum:
        if not self.parameters:  # so autograd will not come to collect it
            return GradientSum()
        return self.sums.setdefault(backward_pass_id(), GradientSum())
