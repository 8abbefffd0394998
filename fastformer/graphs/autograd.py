"""A replayed forward pass as one node of the caller's autograd graph.

The node saves one tensor, a ticket, and its activations are kept while that ticket exists. So
autograd decides how long they last, as it does for an eager call: until the backward pass, beyond
it with `retain_graph=True`, and under a checkpoint from the second run on.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..compat import versions_of
from ..ops.library import first_order
from .eager import run_eagerly
from .job import Job
from .program import Program, Trained, keeping_activations, on_fresh_leaves
from .sink import GradientSum, Sink


def _stamps(parameters: Sequence[Tensor]) -> list[int]:
    return [*versions_of(parameters), *map(Tensor.data_ptr, parameters)]


class ReplayedActivations:
    """They lie in the program's pool, which no other call may use while this object lives."""

    def __init__(
        self, program: Program, job: Job, trained: Trained, parameters: Sequence[Tensor]
    ) -> None:
        self.program, self.parameters, self.stamps = program, parameters, _stamps(parameters)
        self.rows = [*map(len, trained.inputs_of(job))]
        self.lock, self.is_repeated = threading.Lock(), False

    def differentiate(self, d_out: Tensor, total: GradientSum) -> Sequence[Tensor | None]:
        """Returns the inputs' gradients, and adds the parameters' to `total`."""
        if _stamps(self.parameters) != self.stamps:
            raise RuntimeError(
                "a weight that the backward pass needs has been modified by an inplace operation, "
                "or moved, since the forward pass"
            )
        with self.lock:
            inputs, parameters = self.program.gradients(d_out, total.received, self.is_repeated)
            self.is_repeated = True
        total.add_received(parameters)
        return [
            None if grad is None else grad[:rows] for grad, rows in zip(inputs.grads, self.rows)
        ]


class EagerActivations:
    """For a call under a checkpoint that finds no graph.

    A checkpoint's two runs have to save the same tensors, and the other run may find a graph.
    """

    def __init__(self, job: Job, trained: Trained) -> None:
        with keeping_activations():
            apart, self.leaves = on_fresh_leaves(job, job.operands, job.seeds, trained)
            (self.out,) = run_eagerly(apart)

    def differentiate(self, d_out: Tensor, total: GradientSum) -> Sequence[Tensor | None]:
        inputs, parameters = self.leaves
        grads = torch.autograd.grad(
            self.out, [*inputs, *parameters], d_out, retain_graph=True, allow_unused=True
        )
        total.add(grads[len(inputs) :])
        return grads[: len(inputs)]


Activations = ReplayedActivations | EagerActivations
# By the ticket's storage, since a checkpoint hands on an alias of the tensor.
_activations: weakref.WeakKeyDictionary[torch.UntypedStorage, Activations] = (
    weakref.WeakKeyDictionary()
)


class _Context(Protocol):
    sink: Sink
    saved_tensors: tuple[Tensor]

    def save_for_backward(self, ticket: Tensor) -> None: ...


class GraphedStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, done: tuple[Tensor, Activations, Sink], *trained: Tensor) -> Tensor:
        """The forward pass is `done` already. `trained` are the sink's link, and the inputs."""
        (out, activations, ctx.sink), ticket = done, torch.empty(1, device="cpu")
        _activations[ticket.untyped_storage()] = activations
        ctx.save_for_backward(ticket)
        return out

    @staticmethod
    @first_order
    def backward(ctx: _Context, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (ticket,) = ctx.saved_tensors
        activations = _activations[ticket.untyped_storage()]
        total, d_link = ctx.sink.present_sum()
        return None, d_link, *activations.differentiate(d_out, total)


def attach(out: Tensor, activations: Activations, sink: Sink, inputs: Sequence[Tensor]) -> Tensor:
    """`out`, as a function of the `inputs` that train and of the sink's parameters."""
    return GraphedStack.apply((out, activations, sink), sink.link, *inputs)
