"""Running each layer on our kernels as one autograd node, which keeps the host ahead of the GPU.

A node for the whole stack would be cheaper still, but DDP could then start no reduction before the
last gradient. Between layers travel RESIDUAL, and HIDDEN for the next matmul. That is in autocast's
dtype, and has a gradient of its own, which the norm's backward kernel adds for free.
"""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from ....compat import below_autograd
from ....ops.arguments import autocast_dtype
from ....ops.library import first_order
from ...plan import (
    HIDDEN,
    MEMORY,
    RESIDUAL,
    Activate,
    AddNorm,
    Attend,
    Block,
    Drop,
    LowRank,
    Project,
    Rotate,
    Select,
)
from ...weights import Linears, Matrix, join, join_matrices, linears_of
from ..table import Backend, Frame, Implementation, run_ops
from . import attention, checks, disentangled, low_rank, rotary, rows, spans
from .tape import Gradients, NodeContext, Run, Tape, play_back

TABLE = {
    # A block's weights have one dtype, so `cast` has nothing left to do.
    Project: Implementation(rows.project, ("rows", "cast", "has_adapters", "merged")),
    LowRank: Implementation(low_rank.low_rank, ("dropout",)),
    Rotate: Implementation(rotary.rotate, ("kv_heads", "norms")),
    Drop: Implementation(disentangled.drop),
    Attend: Implementation(
        attention.attend,
        ("kv_heads", "cross", "dropout", "window", "position_bias", "disentangled"),
    ),
    Activate: Implementation(rows.activate, ("gated", "dropout", "recomputable")),
    AddNorm: Implementation(rows.add_norm, ("rms", "dropout", "scale", "offset")),
    Select: Implementation(rows.select),
}


def _as_matrix(x: Tensor | None) -> Tensor | None:
    return None if x is None else (x if x.dim() == 2 else x.flatten(0, -2)).contiguous()


def _forward(tape: Tape, block: Block, shape: torch.Size | None) -> tuple[Tensor | None, Tensor]:
    """HIDDEN and RESIDUAL, in `shape` if that is given."""
    run_ops(TABLE, block.ops, tape.frame, tape)
    hidden, residual = tape.values.pop(HIDDEN, None), tape.values[RESIDUAL]
    if shape is not None:  # autograd does not see these views. FSDP would object to one.
        return None if hidden is None else hidden.view(shape), residual.view(shape)
    # An alias still gets a gradient of its own.
    return hidden, residual.detach() if tape.training and residual is hidden else residual


class FusedLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: NodeContext,
        tape: Tape,
        block: Block,
        shape: torch.Size | None,
        *inputs: Tensor | None,
    ) -> tuple[Tensor | None, Tensor]:
        """`inputs` are HIDDEN, RESIDUAL, MEMORY, the position bias and the block's weights."""
        tape.start_node((HIDDEN, RESIDUAL, MEMORY), inputs)
        with below_autograd():
            outputs = _forward(tape, block, shape)
        tape.finish_node(ctx, block.slots)
        return outputs

    @staticmethod
    @first_order
    def backward(
        ctx: NodeContext, d_hidden: Tensor | None, d_residual: Tensor
    ) -> tuple[Tensor | None, ...]:
        saved, grads = [*ctx.saved_tensors], Gradients()  # a checkpoint runs forward again here
        with below_autograd():
            grads.values[HIDDEN], grads.values[RESIDUAL] = map(_as_matrix, (d_hidden, d_residual))
            play_back(ctx.steps, saved, grads)
        inputs = [grads.values[value] for value in (HIDDEN, RESIDUAL, MEMORY)]
        return None, None, None, *inputs, grads.distances, *map(grads.weights.get, ctx.slots)


def _matrices(blocks: Sequence[Block], frame: Frame, cast: torch.dtype | None) -> dict[int, Matrix]:
    """Unless they are kept, they are made for each call, so any change to a weight is seen."""
    matrices, weights = {**frame.bound.matrices}, frame.bound.weights
    copied: dict[int, Linears] = {}
    for op in [op for block in blocks for op in block.ops if type(op) is Project]:
        if op.number not in matrices:
            # A kernel that adds a bias reads it as it is stored.
            linears = linears_of(op, weights, not op.bias_may_wait, cast)
            if cast is None and len(linears) == 1:
                matrices[op.number] = linears[0]
            else:
                copied[op.number] = linears
    return matrices | dict(zip(copied, join([*copied.values()], cast)))


def _adapters(
    blocks: Sequence[Block], frame: Frame, cast: torch.dtype | None
) -> dict[int, list[Tensor]]:
    """As `Tape.adapters`. Outside autocast they keep their own dtype, as they do under PEFT."""
    ops, weights = (
        [op for one in blocks for op in one.ops if type(op) is LowRank],
        frame.bound.weights,
    )
    if not ops:
        return {}
    groups = []
    for op in ops:
        groups.append([weights[adapter.down] for adapter in op.adapters])
        groups += [[weights[adapter.up]] for adapter in op.adapters]
    joined = iter(join_matrices(groups, cast))
    return {op.number: [*islice(joined, 1 + len(op.adapters))] for op in ops}


def run(blocks: Sequence[Block], frame: Frame) -> None:
    x = frame[RESIDUAL]
    if x.get_device() != torch.cuda.current_device():
        with torch.cuda.device(x.device):
            return run(blocks, frame)
    stored, low = frame.bound.weights[blocks[0].slots.start].dtype, autocast_dtype(x)
    dtype = low or x.dtype
    with below_autograd():
        matrices = _matrices(blocks, frame, None if dtype is stored else dtype)
        adapters = _adapters(blocks, frame, low)
    slots = range(blocks[0].slots.start, blocks[-1].slots.stop)
    shared, may_hand_off = Run(x.device, dtype, stored), checks.may_hand_off(x, dtype)
    tape = Tape(shared, frame, slots, matrices, adapters, may_hand_off)
    hidden, memory = _as_matrix(frame.values[HIDDEN]), _as_matrix(frame.values[MEMORY])
    residual = x.flatten(0, -2).contiguous()
    if memory is not None:  # cast once for all layers, outside autograd
        tape.values[MEMORY] = memory.detach().to(dtype)
    narrows = any(type(op) is Select for op in blocks[-1].ops)
    final_shape = x.shape if x.dim() > 2 and not narrows else None
    if rules := spans.handed_off(blocks, frame.context, x):
        results = spans.run(TABLE, blocks, tape, rules, (hidden, residual, memory))
        for value, result in zip((HIDDEN, RESIDUAL), results):
            is_final = result is None or final_shape is None
            frame.values[value] = result if is_final else result.view(final_shape)  # type: ignore[union-attr, arg-type]
        return
    for block in blocks:
        shape = final_shape if block is blocks[-1] else None
        tape.start_layer(hidden, residual)
        if tape.training:
            own = frame.bound.weights[block.slots.start : block.slots.stop]
            inputs = (hidden, residual, memory, frame.context.distances, *own)
            hidden, residual = FusedLayer.apply(tape, block, shape, *inputs)
        else:
            with below_autograd():
                hidden, residual = _forward(tape, block, shape)
    frame.values[HIDDEN], frame.values[RESIDUAL] = hidden, residual


BACKEND = Backend("the kernels", TABLE, run, checks.misfit, checks.obstacle)
