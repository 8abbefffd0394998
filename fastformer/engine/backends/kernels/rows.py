"""The ops that work row by row, each with what it saves and its backward."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .... import kernels
from ....compat import empty_matrix, empty_vector
from ....kernels import extension
from ....ops import routing
from ...plan import BRANCH, HIDDEN, MEMORY, RESIDUAL, Activate, AddNorm, Project, Select, Slot
from .tape import Gradients, Run, Tape


def _share_out(grads: Gradients, slots: list[Slot | None], whole: Tensor) -> None:
    """The gradient of a joined weight or bias, to the Linears that it was joined from."""
    count = len(slots)
    shares = whole.split_with_sizes([whole.shape[0] // count] * count) if count > 1 else [whole]
    for slot, share in zip(slots, shares):
        if slot is not None:
            grads.weights[slot] = share


def _rows_of_gradient(
    grads: Gradients, slot: Slot, shape: torch.Size, rows: tuple[int, int], run: Run
) -> Tensor:
    """Two Projects share a stacked weight, and each fills its own rows of the one gradient."""
    whole = grads.weights.get(slot)
    if whole is None:
        whole = grads.weights[slot] = torch.empty(shape, dtype=run.stored, device=run.device)
    return whole[rows[0] : rows[1]]


def project(op: Project, tape: Tape) -> None:
    run, (weight, bias), x, out = tape.run, tape.matrices[op.number], tape.values[op.x], op.outs[0]
    x = x if x.dtype is run.dtype else x.to(run.dtype)
    tape.values[out] = F.linear(x, weight, None if op.bias_may_wait else bias)
    tape.waiting_bias = op.linears[0].bias if op.bias_may_wait else None
    if not tape.training:
        return

    weight_slots, bias_slots = map(list, zip(*op.linears))
    wants_x, wants_weight = tape.wanted[op.x], any(map(tape.trains, weight_slots))
    wants_bias = not op.bias_may_wait and any(map(tape.trains, bias_slots))
    recomputed, tape.is_recomputed = tape.is_recomputed, False
    tape.wanted[out] = wants_x or wants_weight or wants_bias
    shape = tape.weights[weight_slots[0]].shape

    def backward(grads: Gradients, x: Tensor | None, weight: Tensor | None) -> None:
        d_out = grads.need(out)

        def differentiate_weight(x: Tensor) -> None:
            if op.rows is None:
                _share_out(grads, weight_slots, run.gradient(d_out.T, x))
            else:
                run.gradient(
                    d_out.T, x, _rows_of_gradient(grads, weight_slots[0], shape, op.rows, run)
                )

        if x is not None:
            differentiate_weight(x)
        elif wants_weight:
            grads.awaiting_input = differentiate_weight
        if wants_bias and op.rows is None:
            _share_out(grads, bias_slots, d_out.sum(0, dtype=run.stored))
        elif wants_bias and op.rows is not None:
            share = _rows_of_gradient(grads, bias_slots[0], shape[:1], op.rows, run)
            torch.sum(d_out, 0, dtype=run.stored, out=share)
        if weight is not None:
            # Every layer adds to the memory's gradient, so that stays as wide as the parameters.
            grads.add(op.x, run.gradient(d_out, weight) if op.x == MEMORY else d_out.mm(weight))

    if tape.wanted[out]:
        saved_x = x if wants_weight and not recomputed else None
        tape.record(backward, saved_x, weight if wants_x else None)


def activate(op: Activate, tape: Tape) -> None:
    """Its result is a layer's widest tensor, so its backward kernel makes that again."""
    routing.note("bias_activation", "cuda")
    run, x, bias_slot = tape.run, tape.values[BRANCH], tape.waiting_bias
    (rate, seed, places), bias = tape.frame.random.of(op.dropout), tape.weight(bias_slot)
    rows, (count, width) = None if places is None else places.rows, x.shape
    out_width = width // 2 if op.gated else width
    tape.values[BRANCH] = out = empty_matrix(count, out_width, run.dtype)
    if op.gated:
        extension.gated_activation(out, x, seed, op.function, rate, places=rows)
    else:
        extension.bias_activation(out, x, bias, seed, op.function, rate, places=rows)
    if not tape.training:
        return

    wants_x, wants_bias = tape.wanted[BRANCH], tape.trains(bias_slot)

    def backward(
        grads: Gradients, x: Tensor, bias: Tensor | None, seed: Tensor | None, rows: Tensor | None
    ) -> None:
        d_out, dx = grads.need(BRANCH), empty_matrix(count, width, run.dtype)
        awaiting, grads.awaiting_input = grads.awaiting_input, None
        out = None if awaiting is None else empty_matrix(count, out_width, run.dtype)
        if op.gated:
            extension.gated_activation(out, x, seed, op.function, rate, (d_out, dx), places=rows)
        else:
            d_bias = empty_vector(width, run.stored) if wants_bias else None
            filled = (d_out, dx, d_bias)
            extension.bias_activation(out, x, bias, seed, op.function, rate, filled, places=rows)
            if bias_slot is not None:
                grads.weights[bias_slot] = d_bias
        if awaiting is not None and out is not None:
            awaiting(out)
        if wants_x:
            grads.add(BRANCH, dx)

    if wants_x or wants_bias:
        tape.wanted[BRANCH], tape.is_recomputed = True, op.recomputable
        tape.record(backward, x, bias, seed, rows)


def add_norm(op: AddNorm, tape: Tape) -> None:
    routing.note("add_norm", "triton")
    run, values, x = tape.run, tape.values, tape.values[op.x]
    residual, (count, width) = values[RESIDUAL] if op.adds else None, x.shape
    weight_slot, bias_slot, eps = op.norm or (None, None, 0.0)
    slots = (weight_slot, bias_slot, tape.waiting_bias, op.scale)
    weight, bias, x_bias, scale = map(tape.weight, slots)
    (rate, seed, places), tape.waiting_bias = tape.frame.random.of(op.dropout), None
    rows = None if places is None else places.rows

    # Under autocast a matmul reads `y` in half precision, and the residual goes on from `y_copy`.
    y = y_copy = stats = total = None
    if op.norm is not None:
        full = run.stored if op.rms else run.normed
        y = empty_matrix(count, width, run.dtype if op.for_matmul else full)
        y_copy = None if op.pre_norm or y.dtype is full else empty_matrix(count, width, full)
        stats = empty_matrix(count, 2, torch.float32)
    sum_dtype = x.dtype if residual is None or residual.dtype is x.dtype else torch.float32
    only_norm = residual is None and seed is None
    if not only_norm and (tape.training or op.pre_norm or y is None):
        total = empty_matrix(count, width, sum_dtype)
    strides = ((width, 1), None if residual is None else (width, 1))
    matrix = kernels.layer_norm.Rows(run.device, count, width)
    settings = (matrix, *strides, rate, eps, sum_dtype, op.rms)
    launch = run.once(kernels.layer_norm.forward_launch, *settings)
    launch(y, y_copy, total, stats, x, residual, weight, bias, x_bias, scale, seed, rows)
    total = x if only_norm else total
    onward = total if y is None or op.pre_norm else y if y_copy is None else y_copy
    assert onward is not None
    values[RESIDUAL] = onward
    values.pop(BRANCH, None), values.pop(HIDDEN, None)
    if y is not None and (op.pre_norm or op.for_matmul):
        values[HIDDEN] = y
    if not tape.training:
        return

    vectors = tuple(map(tape.trains, slots))
    _, _, wants_x_bias, wants_scale = vectors
    x_dtype = x.dtype if tape.wanted[op.x] else None
    residual_dtype = residual.dtype if residual is not None and tape.wanted[RESIDUAL] else None
    wants_total = bool(x_dtype or residual_dtype) or wants_x_bias or wants_scale
    tape.wanted[HIDDEN] = wants_total or True in vectors
    tape.wanted[RESIDUAL] = wants_total if op.pre_norm else tape.wanted[HIDDEN]
    # Without dropout or a scale between them, one tensor is the gradient of both terms.
    shared = seed is None and scale is None and residual_dtype is x_dtype

    def backward(grads: Gradients, total: Tensor | None, *saved: Tensor | None) -> None:
        incoming = _incoming(op, grads)
        dx = None if x_dtype is None else empty_matrix(count, width, x_dtype)
        d_residual = None
        if residual_dtype is not None and not shared:
            d_residual = empty_matrix(count, width, residual_dtype)
        strides = tuple([None if one is None else (width, 1) for one in (*incoming, total)])
        settings = (matrix, strides, rate, vectors, op.rms)
        launch, reduce, programs = run.once(kernels.layer_norm.backward_launches, *settings)
        partials = None
        if reduce is not None:
            partials = empty_matrix(programs, len(vectors) * width, torch.float32)
        launch(dx, d_residual, partials, *incoming, total, *saved)
        if reduce is not None:
            sums = [empty_vector(width, run.stored) if wanted else None for wanted in vectors]
            reduce(partials, *sums)
            grads.weights.update({slot: d for slot, d in zip(slots, sums) if slot is not None})
        grads.values[RESIDUAL] = dx if shared else d_residual
        grads.values[op.x] = dx

    if tape.wanted[HIDDEN]:
        for_scale = (x, x_bias) if wants_scale else (None, None)
        saved_total = None if y is None else total
        tape.record(backward, saved_total, stats, weight, seed, *for_scale, scale, rows)


def _incoming(op: AddNorm, grads: Gradients) -> tuple[Tensor | None, ...]:
    """The gradients of the norm's output, of its copy, and of the sum. The kernel adds them up."""
    d_hidden, d_residual = grads.take(HIDDEN), grads.take(RESIDUAL)
    if op.norm is None or op.pre_norm:
        return d_hidden, None, d_residual
    return (d_hidden, d_residual, None) if op.for_matmul else (d_residual, None, None)


def select(op: Select, tape: Tape) -> None:
    rows, count = tape.frame.context.request.rows, tape.values[RESIDUAL].shape[0]
    assert rows is not None
    for value in op.values:
        tape.values[value] = tape.values[value].index_select(0, rows)
    wanted = [value for value in op.values if tape.wanted[value]]

    def backward(grads: Gradients, rows: Tensor) -> None:
        for value in wanted:
            d_out = grads.need(value)
            grads.add(value, d_out.new_zeros(count, d_out.shape[1]).index_copy_(0, rows, d_out))

    if wanted:
        tape.record(backward, rows)
