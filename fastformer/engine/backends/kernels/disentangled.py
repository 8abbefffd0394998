"""DeBERTa's attention and the dropout of its position embeddings, each with its backward."""

from typing import NamedTuple

from torch import Tensor

from ....ops import disentangled, routing
from ...plan import BRANCH, DROPPED_MEMORY, MEMORY, POSITIONS, Attend, Drop
from .dropout import Mask
from .tape import Gradients, Run, Tape


def drop(op: Drop, tape: Tape) -> None:
    rate, seed, _ = tape.frame.random.of(op.dropout)
    run, wanted = tape.run, tape.wanted[MEMORY]
    tape.values[DROPPED_MEMORY] = Mask(rate, seed, None).apply(run, tape.values[MEMORY], run.dtype)
    tape.wanted[DROPPED_MEMORY] = wanted
    if wanted:
        tape.record(_DropStep(run, rate), seed)


class _DropStep(NamedTuple):
    run: Run
    rate: float

    def backward(self, grads: Gradients, seed: Tensor) -> None:
        mask, d_out = Mask(self.rate, seed, None), grads.need(DROPPED_MEMORY)
        grads.add(MEMORY, mask.apply(self.run, d_out, self.run.stored))


def attend(op: Attend, tape: Tape) -> None:
    assert op.disentangled is not None
    routing.note("attention", "triton")
    context, (rate, seed, _) = tape.frame.context, tape.frame.random.of(op.dropout)
    layout, qkv, tables = context.layout, tape.values[BRANCH], tape.values.pop(POSITIONS, None)
    settings = disentangled.Settings(op.heads, *op.disentangled, op.scale, rate)
    indexing = disentangled.indexing_of(
        context.key_layout(cross=True).buckets, context.keys(op), tables
    )
    longest = layout.length if layout.starts is None else layout.longest
    inputs = (qkv, tables, *indexing, seed, longest, *settings)
    out, stats = disentangled.forward(*inputs)
    tape.values[BRANCH] = out
    wants_qkv, wants_tables = tape.wanted[BRANCH], tables is not None and tape.wanted[POSITIONS]
    if tape.training and (wants_qkv or wants_tables):
        tape.wanted[BRANCH] = True
        step = _AttendStep(settings, longest, wants_qkv, wants_tables)
        tape.record(step, out, stats, qkv, tables, *indexing, seed)


class _AttendStep(NamedTuple):
    settings: disentangled.Settings
    longest: int
    wants_qkv: bool
    wants_tables: bool

    def backward(
        self, grads: Gradients, out: Tensor, stats: Tensor, qkv: Tensor, tables: Tensor | None,
        buckets: Tensor | None, starts: Tensor | None, padding: Tensor | None, seed: Tensor | None,
    ) -> None:  # fmt: skip
        inputs = (qkv, tables, buckets, starts, padding, seed, self.longest, *self.settings)
        d_qkv, d_tables = disentangled.backward(
            grads.need(BRANCH), out, stats, self.wants_tables, *inputs
        )
        grads.values[BRANCH], grads.values[POSITIONS] = d_qkv if self.wants_qkv else None, d_tables
