"""A packed stack at fixed sizes: its static buffers, and its forward and backward graphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.context import Context, Memory
from ..engine.layout import Layout
from ..engine.run import Pass, run_passes
from .capture import Pool
from .fingerprint import Fingerprint, with_tensors
from .gradients import Delivery


class Capacity(NamedTuple):
    """What a graph holds of one input."""

    tokens: int
    sequences: int
    longest: int


class Operand(NamedTuple):
    x: Tensor
    layout: Layout


def operands_of(passes: Sequence[Pass]) -> list[Operand]:
    """The last pass's input, and then any memory, which is also an earlier pass's input."""
    _, _, x, context, _ = passes[-1]
    memory = [] if context.memory is None else [Operand(context.memory.x, context.memory.layout)]
    return [Operand(x, context.layout), *memory]


def _static(layout: Layout, capacity: Capacity) -> Layout:
    """The same kind of layout in buffers of its own, which `Program.load` fills."""
    assert layout.starts is not None
    (tokens, sequences, longest), padding = capacity, layout.keys.padding
    tables, places = layout.rotary, layout.places
    return Layout(
        sequences,
        longest,
        keys=layout.keys._replace(
            padding=None if padding is None else padding.new_zeros(1, tokens)
        ),
        starts=layout.starts.new_zeros(sequences + 1),
        longest=longest,
        static=True,
        rotary=None if tables is None else tables.new_empty(tokens, *tables.shape[1:]),
        places=None if places is None else places._replace(rows=places.rows.new_zeros(tokens)),
    )


def _fill(buffer: Tensor, rows: Tensor) -> None:
    """Filler rows are zeros. Stale ones could be NaN, which a zero gradient would not cancel."""
    buffer[: len(rows)].copy_(rows)
    if len(rows) < len(buffer):
        buffer[len(rows) :].zero_()


class _Forward(NamedTuple):
    out: Tensor
    inputs: list[Tensor]
    weights: list[Tensor]


class Program:
    """Rows past the last sequence belong to none, so they change no real row and no gradient."""

    def __init__(self, pool: Pool, passes: Sequence[Pass], capacities: Sequence[Capacity]) -> None:
        """The buffers lie in the pool, where other programs overwrite them between two uses."""
        self.pool, sized = pool, [*zip(operands_of(passes), capacities)]
        with pool.memory():
            self.inputs = [x.new_empty(size.tokens, *x.shape[1:]) for (x, _), size in sized]
            self.layouts = [_static(layout, size) for (_, layout), size in sized]
            self.seeds = [None if one.seeds is None else one.seeds.clone() for one in passes]
        self.load(passes)

    def load(self, passes: Sequence[Pass]) -> None:
        for buffer, static, (x, layout) in zip(self.inputs, self.layouts, operands_of(passes)):
            assert static.starts is not None and layout.starts is not None
            _fill(buffer, x.detach())
            static.starts.fill_(len(x))[: len(layout.starts)].copy_(layout.starts)
            if static.keys.padding is not None and layout.keys.padding is not None:
                _fill(static.keys.padding[0], layout.keys.padding[0])
            if static.rotary is not None and layout.rotary is not None:
                _fill(static.rotary, layout.rotary)
            if static.places is not None and layout.places is not None:
                static.places.rows[: len(x)].copy_(layout.places.rows)
        # Seeds are drawn outside the graph, so a replay drops what an eager call would.
        for seeds, one in zip(self.seeds, passes):
            if seeds is not None and one.seeds is not None:
                seeds.copy_(one.seeds)

    def _run(
        self, passes: Sequence[Pass], inputs: Sequence[Tensor], fresh: Mapping[int, Tensor]
    ) -> Tensor:
        """The passes on this program's buffers, with `fresh` tensors for the parameters."""
        memory = Memory(inputs[1], self.layouts[1]) if len(inputs) > 1 else None
        places = [
            (inputs[-1], Context(self.layouts[-1])),
            (inputs[0], Context(self.layouts[0], memory)),
        ]
        return run_passes(
            [
                Pass(one.stack, with_tensors(one.bound, fresh), x, context, seeds)
                for one, (x, context), seeds in zip(passes, places[-len(passes) :], self.seeds)
            ]
        )

    def capture(
        self, passes: Sequence[Pass], state: Fingerprint, input_grads: Sequence[bool] | None
    ) -> None:
        """Rehearse on the loaded batch, and then capture. `input_grads=None` is inference."""
        training, low = input_grads is not None, torch.get_autocast_dtype("cuda")
        autocast = ("cuda", low, torch.is_autocast_enabled("cuda"), False)
        made: list[_Forward] = []  # the latest, which holds its activations

        def forward() -> None:
            # Fresh leaves. The real parameters' accumulators are tied to the caller's stream, which
            # would break the capture, and their hooks belong to the real backward pass.
            weights = [_leaf(p) if training and p.requires_grad else p for p in state.parameters]
            wanted = input_grads or [False] * len(self.inputs)
            inputs = [_leaf(x) if needed else x for x, needed in zip(self.inputs, wanted)]
            fresh = {id(real): leaf for real, leaf in zip(state.parameters, weights)}
            with torch.set_grad_enabled(training), torch.autocast(*autocast):
                out = self._run(passes, inputs, fresh)
            made[:] = [_Forward(out, inputs, weights)]

        def backward(first: bool = False) -> None:
            with torch.autocast("cuda", enabled=False):
                out, inputs, weights = made[0]
                self.delivery.differentiate(out, self.d_out, inputs, weights, first)

        if state.calls_modules:  # what they set up on a first call must not lie in the pool
            with torch.autocast(*autocast):
                self._run(passes, self.inputs, {})
        # What the rehearsal leaves cached in the pool then serves the capture.
        with self.pool.memory():
            forward()
            if training:
                self.delivery = Delivery(len(state.parameters), self.pool.device)
                self.d_out = torch.zeros_like(made[0].out)
                backward(first=True)
            made.clear()
        self.forward: Callable[[], None] = self.pool.capture(forward)
        self.out = made[0].out.detach()
        if training:
            self.backward = self.pool.capture(backward)
            self.d_inputs = [x.grad for x in made[0].inputs]
        made.clear()  # this returns the activations to the pool, for the next capture

    def run(self, passes: Sequence[Pass]) -> Tensor:
        self.load(passes)
        self.forward()
        return self.out[: len(passes[-1].x)].clone()

    def gradients(self, d_out: Tensor, rows: Sequence[int]) -> list[Tensor | None]:
        """Of the inputs, and then of the parameters."""
        _fill(self.d_out, d_out)
        d_weights = self.delivery.receive()
        self.backward()
        return [d if d is None else d[:n].clone() for d, n in zip(self.d_inputs, rows)] + d_weights


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()
