"""A job at fixed sizes, as a forward graph and, for training, a backward graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from .buffers import Buffers
from .capture import Graph, Pool, uncached_autocast
from .gradients import Delivery, GradientBuffers, Leaves
from .inputs import Capacity, StaticInputs, fill
from .job import Job, Operand
from .obstacles import drops_in_torch


class Trained(NamedTuple):
    """What a call's backward pass has to give a gradient to."""

    inputs: tuple[bool, ...]  # for each operand
    parameters: Sequence[Tensor]

    def inputs_of(self, job: Job) -> list[Tensor]:
        return [operand.x for operand, trains in zip(job.operands, self.inputs) if trains]


def on_fresh_leaves(
    job: Job, operands: Sequence[Operand], seeds: Sequence[Tensor | None], trained: Trained
) -> tuple[Job, Leaves]:
    """The job apart from the caller's autograd graph, and what trains in it.

    The real parameters' accumulators are tied to the caller's stream, which would break a capture.
    And their hooks belong to the real backward pass.
    """
    operands = [
        Operand(x.detach().requires_grad_(trains), layout)
        for (x, layout), trains in zip(operands, trained.inputs)
    ]
    leaves = {id(real): real.detach().requires_grad_() for real in trained.parameters}
    apart = job.on(operands, seeds, leaves)
    return apart, Leaves(trained.inputs_of(apart), [*leaves.values()])


def keeping_activations() -> torch.autograd.graph.saved_tensors_hooks:
    """A block whose saved tensors a checkpoint around it neither counts nor drops."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


@contextmanager
def _leaving_no_trace(job: Job, buffers: Sequence[Tensor]) -> Iterator[None]:
    """A rehearsal must neither use up random numbers, nor count as a step for a spectral norm."""
    before = [buffer.clone() for buffer in buffers]
    # Setting the generator back would undo other threads' draws too, so it is done only if need be.
    generator = torch.cuda.default_generators[job.like.device.index]
    offset = generator.get_offset() if drops_in_torch(job) else None
    try:
        yield
    finally:
        if offset is not None:
            generator.set_offset(offset)
        for buffer, values in zip(buffers, before):
            buffer.data.copy_(values)


class Program:
    """It keeps no memory of its own. Other programs overwrite its buffers between two uses."""

    def __init__(
        self, job: Job, capacities: Sequence[Capacity], pool: Pool, buffers: Buffers
    ) -> None:
        self.pool, self.buffers = pool, buffers
        with pool.memory():
            self.inputs = StaticInputs(job, capacities, buffers)
        self.results: list[Tensor] = []
        self.forward: Graph
        self.backward: Graph
        self.calls_modules = any(
            isinstance(one, torch.nn.Module) for each in job.passes for one in each.bound.callables
        )
        # A backward pass frees the activations as it goes, and to repeat it we run forward again.
        # Where that might give other values, they are retained instead.
        self.retains = self.calls_modules or drops_in_torch(job)

    def _keep(self, results: Sequence[Tensor]) -> None:
        if not self.results:
            self.results = [
                self.buffers.get(("result", index), result.shape, result.dtype)
                for index, result in enumerate(results)
            ]
        for buffer, result in zip(self.results, results):
            buffer.copy_(result.detach())

    def capture(self, job: Job, trained: Trained | None, module_buffers: Sequence[Tensor]) -> None:
        """Rehearse on the job's own batch, and then capture."""
        self.inputs.load(job)
        with _leaving_no_trace(job, module_buffers), uncached_autocast():
            static = job.on(self.inputs.operands, self.inputs.seeds, {})
            if self.calls_modules:  # what they set up on a first call must not lie in the pool
                static.run()
            if trained is None:
                self._capture_inference(static)
            else:
                with torch.enable_grad(), keeping_activations():
                    self._capture_training(job, trained)

    def _capture_inference(self, static: Job) -> None:
        with self.pool.memory():  # what the rehearsal leaves cached there then serves the capture
            self._keep(static.run())
        self.forward = self.pool.capture(lambda: self._keep(static.run()))

    def _capture_training(self, job: Job, trained: Trained) -> None:
        pending: list[tuple[Tensor, Leaves]] = []  # an output holds its activations

        def forward() -> None:
            apart, leaves = on_fresh_leaves(job, self.inputs.operands, self.inputs.seeds, trained)
            (out,) = apart.run()
            self._keep([out])
            pending.append((out, leaves))

        def backward(rehearsing: bool = False) -> None:
            (out, leaves), d_out = pending.pop(), self.results[0]  # its gradient takes its place
            with torch.autocast("cuda", enabled=False):
                self.delivery.differentiate(out, d_out, leaves, self.retains, rehearsing)

        with self.pool.memory():
            forward()
            self.delivery = Delivery(pending[0][1], self.pool.device)
            backward(rehearsing=True)
        self.forward = self.pool.capture(forward)
        self.backward = self.pool.capture(backward)

    def run(self, job: Job) -> list[Tensor]:
        self.inputs.load(job)
        self.forward()
        return [result.clone() for result in job.without_filler(self.results)]

    def gradients(
        self, d_out: Tensor, earlier: GradientBuffers | None, is_repeated: bool
    ) -> tuple[GradientBuffers, GradientBuffers]:
        """For the last run, as `Delivery.receive` gives them. The inputs' have filler rows."""
        if is_repeated and not self.retains:
            self.forward()
        fill(self.results[0], d_out)
        grads = self.delivery.receive(earlier)
        self.backward()
        return grads
