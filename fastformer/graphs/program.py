"""A packed stack at fixed sizes: its static buffers, and its forward and backward graphs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.context import Memory
from ..engine.layout import Layout
from ..engine.replay import rehearsing
from ..engine.run import run_eagerly
from ..engine.spec import StackSpec
from .capture import Pool
from .fingerprint import Fingerprint, with_tensors
from .gradients import Delivery


class Capacity(NamedTuple):
    """What a graph holds of one input."""

    tokens: int
    sequences: int
    longest: int


def _run(specs: Sequence[StackSpec], inputs: Sequence[Tensor], layouts: Sequence[Layout]) -> Tensor:
    memory = Memory(inputs[1], layouts[1], *specs[1:]) if len(inputs) > 1 else None
    return run_eagerly(specs[0], inputs[0], layouts[0], memory=memory)


def _static(layout: Any, capacity: Capacity) -> Layout:
    """The same kind of layout in buffers of its own, which `Program.load` fills."""
    (tokens, sequences, longest), padding = capacity, layout.keys.padding
    keys = layout.keys._replace(padding=None if padding is None else padding.new_zeros(1, tokens))
    starts = layout.starts.new_zeros(sequences + 1)
    angles = layout.angles
    angles = None if angles is None else angles.new_empty(tokens, *angles.shape[1:])
    return Layout(
        sequences, longest, keys=keys, starts=starts, longest=longest, static=True, angles=angles
    )


def _fill(buffer: Tensor, rows: Tensor) -> None:
    """Filler rows are zeros. Stale ones could be NaN, which a zero gradient would not cancel."""
    buffer[: len(rows)].copy_(rows)
    if len(rows) < len(buffer):
        buffer[len(rows) :].zero_()


class Program:
    """Rows past the last sequence belong to none, so they change no real row and no gradient."""

    def __init__(
        self,
        pool: Pool,
        inputs: Sequence[Tensor],
        layouts: Sequence[Layout],
        capacities: Sequence[Capacity],
    ) -> None:
        """The buffers lie in the pool, where other programs overwrite them between two uses."""
        self.pool = pool
        with pool.memory():
            self.inputs = [
                x.new_empty(capacity.tokens, *x.shape[1:])
                for x, capacity in zip(inputs, capacities)
            ]
            self.layouts = [
                _static(layout, capacity) for layout, capacity in zip(layouts, capacities)
            ]
        self.load(inputs, layouts)

    def load(self, inputs: Sequence[Tensor], layouts: Sequence[Layout]) -> None:
        pairs: Any = zip(self.layouts, layouts)
        for buffer, x, (static, layout) in zip(self.inputs, inputs, pairs):
            _fill(buffer, x.detach())
            static.starts.fill_(len(x))[: len(layout.starts)].copy_(layout.starts)
            if layout.keys.padding is not None:
                _fill(static.keys.padding[0], layout.keys.padding[0])
            if layout.angles is not None:
                _fill(static.angles, layout.angles)

    def capture(
        self,
        specs: Sequence[StackSpec],
        state: Fingerprint,
        input_grads: Sequence[bool] | None,
    ) -> None:
        """Rehearse on the loaded batch, and then capture. `input_grads=None` is inference."""
        training, low = input_grads is not None, torch.get_autocast_dtype("cuda")
        autocast = ("cuda", low, torch.is_autocast_enabled("cuda"), False)
        made: dict[str, Any] = {}

        def forward() -> None:
            # Fresh leaves. The real parameters' accumulators are tied to the caller's stream, which
            # would break the capture, and their hooks belong to the real backward pass.
            weights = [_leaf(p) if training and p.requires_grad else p for p in state.parameters]
            wanted = input_grads or [False] * len(self.inputs)
            inputs = [_leaf(x) if needed else x for x, needed in zip(self.inputs, wanted)]
            fresh = {id(real): leaf for real, leaf in zip(state.parameters, weights)}
            with torch.set_grad_enabled(training), torch.autocast(*autocast):
                out = _run(with_tensors(tuple(specs), fresh), inputs, self.layouts)
            made.update(out=out, inputs=inputs, weights=weights)

        def backward(first: bool = False) -> None:
            with torch.autocast("cuda", enabled=False):
                self.delivery.differentiate(
                    made["out"], self.d_out, made["inputs"], made["weights"], first
                )

        if state.calls_modules:  # what they set up on a first call must not lie in the pool
            with torch.autocast(*autocast), rehearsing(self.pool.device):
                _run(specs, self.inputs, self.layouts)
        # What the rehearsal leaves cached in the pool then serves the capture.
        with self.pool.memory(), rehearsing(self.pool.device):
            forward()
            if training:
                self.delivery = Delivery(len(state.parameters), self.pool.device)
                self.d_out = torch.zeros_like(made["out"])
                backward(first=True)
            made.clear()
        self.forward: Callable[[], None] = self.pool.capture(forward)
        self.out = made["out"].detach()
        if training:
            self.backward = self.pool.capture(backward)
            self.d_inputs = [x.grad for x in made["inputs"]]
        made.clear()  # this returns the activations to the pool, for the next capture

    def run(self, inputs: Sequence[Tensor], layouts: Sequence[Layout]) -> Tensor:
        self.load(inputs, layouts)
        self.forward()
        return self.out[: len(inputs[0])].clone()

    def gradients(self, d_out: Tensor, rows: Sequence[int]) -> list[Tensor | None]:
        """Of the inputs, and then of the parameters."""
        _fill(self.d_out, d_out)
        d_weights = self.delivery.receive()
        self.backward()
        return [d if d is None else d[:n].clone() for d, n in zip(self.d_inputs, rows)] + d_weights


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()
