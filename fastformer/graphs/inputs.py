"""A job's inputs at fixed sizes and addresses, as a graph needs them.

Rows past the last sequence are filler. They belong to no sequence, so they change no real row and
no gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.layout import Layout
from .buckets import bucket, coarse_bucket, rounded
from .buffers import Buffers
from .job import Job, Operand
from .obstacles import pads_sequences


class Capacity(NamedTuple):
    """What a graph holds of one operand."""

    tokens: int
    sequences: int
    longest: int


def capacities_for(job: Job) -> tuple[Capacity, ...]:
    to_bucket = coarse_bucket if job.passes[-1].stack.is_frozen else bucket
    capacities, pads = [], pads_sequences(job)
    for x, layout in job.operands:
        assert layout.starts is not None
        tokens, sequences = to_bucket(len(x)), rounded(len(layout.starts) - 1)
        # The kernels need only an upper bound of the longest sequence, so one graph serves any.
        capacities.append(Capacity(tokens, sequences, rounded(layout.longest) if pads else tokens))
    return tuple(capacities)


def fill(buffer: Tensor, rows: Tensor) -> None:
    """Filler rows are zeros. Stale ones could be NaN, which a zero gradient would not cancel."""
    if len(rows) == len(buffer):
        buffer.copy_(rows)
    else:
        buffer[: len(rows)].copy_(rows)
        buffer[len(rows) :].zero_()


def _static(operand: Operand, capacity: Capacity, buffers: Buffers, index: int) -> Operand:
    (x, layout), (tokens, sequences, longest) = operand, capacity
    padding, tables, places = layout.keys.padding, layout.rotary, layout.places
    buckets = layout.buckets

    def per_token(name: str, like: Tensor) -> Tensor:
        return buffers.get((name, index), (tokens, *like.shape[1:]), like.dtype)

    static = Layout(
        sequences,
        longest,
        keys=layout.keys._replace(
            padding=None if padding is None else per_token("padding", padding[0])[None]
        ),
        starts=buffers.get(("starts", index), (sequences + 1,), torch.int32),
        longest=longest,
        static=True,
        rotary=None if tables is None else per_token("rotary", tables),
        places=None if places is None else places._replace(rows=per_token("places", places.rows)),
        buckets=None
        if buckets is None
        else buffers.get(("buckets", index), buckets.shape, buckets.dtype),
    )
    return Operand(per_token("input", x), static)


class StaticInputs:
    def __init__(self, job: Job, capacities: Sequence[Capacity], buffers: Buffers) -> None:
        self.operands = [
            _static(operand, capacity, buffers, index)
            for index, (operand, capacity) in enumerate(zip(job.operands, capacities))
        ]
        self.seeds = [
            None if seeds is None else buffers.get(("seeds", index), seeds.shape, seeds.dtype)
            for index, seeds in enumerate(job.seeds)
        ]

    def load(self, job: Job) -> None:
        for (buffer, static), (x, layout) in zip(self.operands, job.operands):
            assert static.starts is not None and layout.starts is not None
            fill(buffer, x.detach())
            if len(layout.starts) == len(static.starts):
                static.starts.copy_(layout.starts)
            else:  # filler sequences are empty
                static.starts.fill_(len(x))[: len(layout.starts)].copy_(layout.starts)
            if static.keys.padding is not None and layout.keys.padding is not None:
                fill(static.keys.padding[0], layout.keys.padding[0])
            if static.rotary is not None and layout.rotary is not None:
                fill(static.rotary, layout.rotary)
            if static.buckets is not None and layout.buckets is not None:
                static.buckets.copy_(layout.buckets)
            if static.places is not None and layout.places is not None:
                static.places.rows[: len(x)].copy_(layout.places.rows)
        # Seeds are drawn outside the graph, so a replay drops what an eager call would.
        for buffer_of_seeds, seeds in zip(self.seeds, job.seeds):
            if buffer_of_seeds is not None and seeds is not None:
                buffer_of_seeds.copy_(seeds)
