"""Rotary positions, after any norm of the heads, with the records that their backward runs from."""

from typing import NamedTuple

import torch
from torch import Tensor

from .... import kernels
from ....compat import empty_matrix
from ....ops import routing
from ...plan import BRANCH, HeadNorms, Rotate
from .tape import Gradients, Run, Tape


def rotate(op: Rotate, tape: Tape) -> None:
    routing.note("rotary", "triton")
    tables = tape.frame.context.layout.rotary
    if tables is None or tables.shape[-1] != op.head_dim:
        raise ValueError(f"the rotary tables do not fit heads of {op.head_dim}")
    if op.norms is not None:
        return _norm_and_rotate(op, op.norms, tape, tables)
    step = _RotateStep(op, tape.run)
    step.turn(tape.values[BRANCH], tables, backward=False)
    if tape.wanted[BRANCH]:
        tape.record(step, tables)


class _RotateStep(NamedTuple):
    op: Rotate
    run: Run

    def turn(self, qkv: Tensor, tables: Tensor, backward: bool) -> None:
        """In place, since no other op has saved the projection or reads its gradient."""
        op = self.op
        settings = (qkv.shape[0], op.heads, tables.shape, op.table, backward, True, op.kv_heads)
        self.run.once(kernels.rotary.launch, *settings)(qkv, qkv, tables)

    def backward(self, grads: Gradients, tables: Tensor) -> None:
        d_qkv = grads.need(BRANCH)
        self.turn(d_qkv, tables, backward=True)
        grads.add(BRANCH, d_qkv)


def _norm_and_rotate(op: Rotate, norms: HeadNorms, tape: Tape, tables: Tensor) -> None:
    x, weights = tape.values[BRANCH], (tape.weights[norms.queries], tape.weights[norms.keys])
    wants_x, wants_weights = tape.wanted[BRANCH], not tape.trained.isdisjoint(norms[:2])
    step = _NormStep(op, norms, tape.run, wants_x, wants_weights)
    tape.values[BRANCH] = out = empty_matrix(x.shape[0], x.shape[1], x.dtype)
    step.launch(x, tables, backward=False)(out, x, tables, *weights)
    if wants_x or wants_weights:
        tape.wanted[BRANCH] = True
        tape.record(step, x, tables, *weights)


class _NormStep(NamedTuple):
    op: Rotate
    norms: HeadNorms
    run: Run
    wants_x: bool
    wants_weights: bool

    def launch(self, x: Tensor, tables: Tensor, backward: bool) -> "kernels.launching.Launch":
        op, norms, run = self.op, self.norms, self.run
        sizes = (run.device, x.shape[0], op.heads, op.kv_heads, tables.shape)
        return run.once(
            kernels.head_norm.launch, *sizes, op.table, norms.eps, norms.offset, backward
        )

    def backward(self, grads: Gradients, x: Tensor, tables: Tensor, *weights: Tensor) -> None:
        d_qkv, launch, partials = grads.need(BRANCH), self.launch(x, tables, backward=True), None
        if self.wants_weights:
            partials = empty_matrix(launch.grid[0], 2 * self.op.head_dim, torch.float32)
        launch(d_qkv, partials, x, tables, *weights)
        if partials is not None:
            grads.weights.update(zip(self.norms[:2], partials.sum(0).to(self.run.stored).chunk(2)))
        if self.wants_x:
            grads.add(BRANCH, d_qkv)
