"""The ops that work row by row. Each is followed by the record that its backward runs from."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .... import kernels
from ....compat import empty_matrix, empty_vector
from ....kernels import extension
from ....ops import routing
from ...plan import (
    BRANCH,
    HIDDEN,
    INPUT,
    MEMORY,
    RESIDUAL,
    Activate,
    AddNorm,
    Project,
    Select,
    Slot,
    Value,
)
from ...weights import heights
from .tape import Gradients, Run, Tape


def project(op: Project, tape: Tape) -> None:
    run, (weight, bias), x, out = tape.run, tape.matrices[op.number], tape.values[op.x], op.outs[0]
    x = x if x.dtype is run.dtype else x.to(run.dtype)
    tape.values[out] = F.linear(x, weight, None if op.bias_may_wait else bias)
    tape.waiting_bias = op.linears[0].bias if op.bias_may_wait else None
    if op.has_adapters:
        tape.values[INPUT], tape.wanted[INPUT] = x, tape.wanted[op.x]
        tape.input_is_recomputed = tape.is_recomputed
        tape.widths = heights(op, tape.frame.bound.weights)
    if not tape.training:
        return

    weight_slots, bias_slots = zip(*op.linears)
    wants_x, wants_weight = tape.wanted[op.x], not tape.trained.isdisjoint(weight_slots)
    wants_bias = not op.bias_may_wait and not tape.trained.isdisjoint(bias_slots)
    recomputed, tape.is_recomputed = tape.is_recomputed, False
    tape.wanted[out] = wants_x or wants_weight or wants_bias
    if tape.wanted[out]:
        slots = weight_slots if wants_weight else (), bias_slots if wants_bias else ()
        step = _ProjectStep(op, run, *slots, heights(op, tape.frame.bound.weights))
        tape.record(
            step, x if wants_weight and not recomputed else None, weight if wants_x else None
        )


class _ProjectStep(NamedTuple):
    op: Project
    run: Run
    weight_slots: Sequence[Slot]  # empty if none of them trains
    bias_slots: Sequence[Slot | None]  # likewise
    heights: list[int]  # of each whole weight

    def backward(self, grads: Gradients, x: Tensor | None, weight: Tensor | None) -> None:
        op, run, weight_slots, bias_slots, _ = self
        d_out = grads.need(op.outs[0])
        if x is not None:
            self.differentiate_weight(grads, d_out, x)
        elif weight_slots:
            grads.awaiting_input.append(partial(self.differentiate_weight, grads, d_out))
        if bias_slots and op.rows is None:
            self._share_out(grads, bias_slots, d_out.sum(0, dtype=run.stored))
        elif bias_slots:
            torch.sum(d_out, 0, dtype=run.stored, out=self._own_rows(grads, bias_slots[0]))
        if weight is None:
            return
        from_adapters = grads.take(INPUT) if op.has_adapters else None
        if op.x == MEMORY:  # every layer adds to its gradient, so that is as wide as the parameters
            dx = run.gradient(d_out, weight)
            grads.add(MEMORY, dx if from_adapters is None else dx.add_(from_adapters))
        elif from_adapters is None:
            grads.add(op.x, d_out.mm(weight))
        else:
            grads.add(op.x, from_adapters.addmm_(d_out, weight))

    def differentiate_weight(self, grads: Gradients, d_out: Tensor, x: Tensor) -> None:
        if self.op.rows is None:
            self._share_out(grads, self.weight_slots, self.run.gradient(d_out.T, x))
        else:
            self.run.gradient(d_out.T, x, self._own_rows(grads, self.weight_slots[0], x.shape[1]))

    def _own_rows(self, grads: Gradients, slot: Slot | None, *width: int) -> Tensor:
        """Two Projects share a stacked weight, and each fills its own rows of the one gradient."""
        assert self.op.rows is not None
        whole, run = grads.weights.get(slot), self.run
        if whole is None:
            whole = torch.empty(self.heights[0], *width, dtype=run.stored, device=run.device)
            grads.weights[slot] = whole
        return whole[slice(*self.op.rows)]

    def _share_out(self, grads: Gradients, slots: Sequence[Slot | None], whole: Tensor) -> None:
        """The gradient of a joined weight or bias, to the Linears that it was joined from."""
        if len(slots) == 1:
            grads.weights[slots[0]] = whole
        else:
            grads.weights.update(zip(slots, whole.split_with_sizes(self.heights)))


def activate(op: Activate, tape: Tape) -> None:
    """Its result is a layer's widest tensor, so its backward kernel makes that again."""
    routing.note("bias_activation", "cuda")
    run, x, bias_slot = tape.run, tape.values[BRANCH], tape.waiting_bias
    (rate, seed, places), bias = tape.frame.random.of(op.dropout), tape.weights.get(bias_slot)
    rows, (count, width) = None if places is None else places.rows, x.shape
    tape.values[BRANCH] = out = empty_matrix(count, width // 2 if op.gated else width, run.dtype)
    if op.gated:
        extension.gated_activation(out, x, seed, op.function, rate, places=rows)
    else:
        extension.bias_activation(out, x, bias, seed, op.function, rate, places=rows)
    if not tape.training:
        return

    wants_x, trained_bias = tape.wanted[BRANCH], bias_slot if bias_slot in tape.trained else None
    if wants_x or trained_bias is not None:
        tape.wanted[BRANCH], tape.is_recomputed = True, op.recomputable
        tape.record(_ActivateStep(op, run, rate, wants_x, trained_bias), x, bias, seed, rows)


class _ActivateStep(NamedTuple):
    op: Activate
    run: Run
    rate: float
    wants_x: bool
    trained_bias: Slot | None

    def backward(
        self,
        grads: Gradients,
        x: Tensor,
        bias: Tensor | None,
        seed: Tensor | None,
        rows: Tensor | None,
    ) -> None:
        (op, run, rate, wants_x, trained_bias), (count, width) = self, x.shape
        d_out, dx = grads.need(BRANCH), empty_matrix(count, width, run.dtype)
        awaiting, grads.awaiting_input = grads.awaiting_input, []
        out = empty_matrix(count, d_out.shape[1], run.dtype) if awaiting else None
        if op.gated:
            extension.gated_activation(out, x, seed, op.function, rate, (d_out, dx), places=rows)
        else:
            d_bias = None if trained_bias is None else empty_vector(width, run.stored)
            filled, grads.weights[trained_bias] = (d_out, dx, d_bias), d_bias
            extension.bias_activation(out, x, bias, seed, op.function, rate, filled, places=rows)
        for differentiate in awaiting:
            assert out is not None
            differentiate(out)
        if wants_x:
            grads.add(BRANCH, dx)


def add_norm(op: AddNorm, tape: Tape) -> None:
    routing.note("add_norm", "triton")
    run, values, x = tape.run, tape.values, tape.values[op.x]
    residual, (count, width) = values[RESIDUAL] if op.adds else None, x.shape
    weight_slot, bias_slot, eps = op.norm or (None, None, 0.0)
    slots = (weight_slot, bias_slot, tape.waiting_bias, op.scale)
    weight, bias, x_bias, scale = map(tape.weights.get, slots)
    (rate, seed, places), tape.waiting_bias = tape.frame.random.of(op.dropout), None
    rows = None if places is None else places.rows

    # Under autocast a matmul reads `y` in half precision, and the residual goes on from `y_copy`.
    y = y_copy = stats = total = None
    if op.norm is not None:
        full = run.stored if op.rms else run.normed
        y_dtype = run.dtype if op.for_matmul else full
        y = empty_matrix(count, width, y_dtype)
        y_copy = None if op.pre_norm or y_dtype is full else empty_matrix(count, width, full)
        stats = tape.statistics(count, 2)
    sum_dtype = x.dtype if residual is None or residual.dtype is x.dtype else torch.float32
    only_norm = residual is None and seed is None
    if not only_norm and (tape.training or op.pre_norm or y is None):
        total = empty_matrix(count, width, sum_dtype)
    shape = (run.device, count, width)
    launch = run.once(_norm_launch, shape, op.adds, rate, eps, sum_dtype, op.rms, op.offset)
    launch(y, y_copy, total, stats, x, residual, weight, bias, x_bias, scale, seed, rows)
    total = x if only_norm else total
    onward = total if y is None or op.pre_norm else y if y_copy is None else y_copy
    assert onward is not None
    values.pop(BRANCH, None), values.pop(HIDDEN, None), values.pop(INPUT, None)
    values[op.out] = onward
    if y is not None and (op.pre_norm or op.for_matmul):
        values[HIDDEN] = y
    if not tape.training:
        return

    vectors = tuple(map(tape.trained.__contains__, slots))
    _, _, wants_x_bias, wants_scale = vectors
    x_dtype = x.dtype if tape.wanted[op.x] else None
    residual_dtype = residual.dtype if residual is not None and tape.wanted[RESIDUAL] else None
    wants_total = bool(x_dtype or residual_dtype) or wants_x_bias or wants_scale
    tape.wanted[HIDDEN] = wants_total or True in vectors
    tape.wanted[op.out] = wants_total if op.pre_norm else tape.wanted[HIDDEN]
    if tape.wanted[HIDDEN]:
        step = _AddNormStep(op, run, shape, rate, slots, vectors, x_dtype, residual_dtype)
        for_scale = (x, x_bias) if wants_scale else (None, None)
        saved_total = None if y is None else total
        tape.record(step, saved_total, stats, weight, seed, *for_scale, scale, rows)


_Shape = tuple[torch.device, int, int]  # the fields of `kernels.layer_norm.Rows`


def _norm_launch(
    shape: _Shape,
    adds: bool,
    rate: float,
    eps: float,
    sum_dtype: torch.dtype,
    rms: bool,
    offset: bool,
) -> "kernels.launching.Launch":
    matrix = kernels.layer_norm.Rows(*shape)
    strides = (matrix.width, 1), (matrix.width, 1) if adds else None
    return kernels.layer_norm.forward_launch(matrix, *strides, rate, eps, sum_dtype, rms, offset)


class _AddNormStep(NamedTuple):
    op: AddNorm
    run: Run
    shape: _Shape
    rate: float
    slots: tuple[Slot | None, ...]  # of the norm's weight and bias, the branch's bias and the scale
    vectors: tuple[bool, ...]  # whether each of those trains
    x_dtype: torch.dtype | None  # of its gradient, or None if it needs none
    residual_dtype: torch.dtype | None

    def backward(self, grads: Gradients, total: Tensor | None, *saved: Tensor | None) -> None:
        op, run, shape, rate, slots, vectors, x_dtype, residual_dtype = self
        incoming, matrix = _incoming(op, grads), kernels.layer_norm.Rows(*shape)
        _, count, width = shape
        # Without dropout or a scale between them, one tensor is the gradient of both terms.
        shared = op.dropout is None and op.scale is None and residual_dtype is x_dtype
        dx = None if x_dtype is None else empty_matrix(count, width, x_dtype)
        d_residual = None
        if residual_dtype is not None and not shared:
            d_residual = empty_matrix(count, width, residual_dtype)
        strides = tuple([None if one is None else (width, 1) for one in (*incoming, total)])
        settings = (matrix, strides, rate, vectors, op.rms, op.offset)
        launch, reduce, programs = run.once(kernels.layer_norm.backward_launches, *settings)
        partials = None
        if reduce is not None:
            partials = empty_matrix(programs, len(vectors) * width, torch.float32)
        launch(dx, d_residual, partials, *incoming, total, *saved)
        if reduce is not None:
            sums = [empty_vector(width, run.stored) if wanted else None for wanted in vectors]
            reduce(partials, *sums)
            grads.weights.update(zip(slots, sums))
        if op.adds:
            grads.values[RESIDUAL] = dx if shared else d_residual
        grads.values[op.x] = dx


def _incoming(op: AddNorm, grads: Gradients) -> tuple[Tensor | None, ...]:
    """The gradients of the norm's output, of its copy, and of the sum. The kernel adds them up."""
    d_hidden, d_out = grads.take(HIDDEN), grads.take(op.out)
    if op.norm is None or op.pre_norm:
        return d_hidden, None, d_out
    return (d_hidden, d_out, None) if op.for_matmul else (d_out, None, None)


def select(op: Select, tape: Tape) -> None:
    rows, count = tape.frame.context.request.rows, tape.values[RESIDUAL].shape[0]
    assert rows is not None
    for value in op.values:
        tape.values[value] = tape.values[value].index_select(0, rows)
    if wanted := [value for value in op.values if tape.wanted[value]]:
        tape.record(_SelectStep(wanted, count), rows)


class _SelectStep(NamedTuple):
    wanted: list[Value]
    tokens: int  # before the selection

    def backward(self, grads: Gradients, rows: Tensor) -> None:
        for value in self.wanted:
            d_out = grads.need(value)
            d_all = d_out.new_zeros(self.tokens, d_out.shape[1])
            grads.add(value, d_all.index_copy_(0, rows, d_out))
