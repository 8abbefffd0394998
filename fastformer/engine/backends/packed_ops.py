"""A frozen model's layers on the CPU, op by op, with matmuls on packed weights.

The weights are oneDNN's, or the native engine's in a call that the engine cannot run whole.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ...ops import cpu_matmul, routing
from ...ops.attention import Visibility
from ...ops.cpu_attention import SequenceAttention
from ...reference import layer_norm
from ...reference.activation import FUNCTIONS
from ..context import Context
from ..freed import FreedWeight
from ..plan import (
    BRANCH,
    HIDDEN,
    RESIDUAL,
    Activate,
    AddNorm,
    Attend,
    Block,
    Op,
    Project,
    Rotate,
    Select,
)
from ..weights import Matrix, are_alike
from . import torch_ops
from .table import Backend, Bound, Frame, Implementation, PackedMatrix, run_ops

# The ops after a layer's last attention run on this many rows at a time, so that their results
# stay in the CPU's cache.
_BLOCK_ROWS = 256


class State:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        # A matmul waits for the next op, which it then applies while a tile is in registers.
        self.waiting: PackedMatrix | None = None
        self.attentions: dict[tuple[bool, int | None], SequenceAttention | None] = {}

    def take_matmul(self) -> PackedMatrix | None:
        matmul, self.waiting = self.waiting, None
        return matmul


def note(op: str, bound: Bound) -> None:
    if routing.observers:
        routing.note(op, "frozen", f"matmuls by {next(iter(bound.packed.values())).library}")


def _project(op: Project, state: State) -> None:
    frame, matmul = state.frame, state.frame.bound.packed[op.number]
    x = frame[op.x] if op.cast is None else frame[op.x].to(op.cast)
    state.waiting = matmul if op.bias_may_wait or matmul.gated else None
    frame.values[op.outs[0]] = matmul(x) if state.waiting is None else x


def _by_sequence(
    keys: Visibility, q: Tensor, kv: Tensor, context: Context
) -> SequenceAttention | None:
    """None if a mask has to be applied."""
    if keys.padding is not None:
        return None
    if keys.sequences is not None:
        lengths = [starts.diff().tolist() for starts in keys.sequences[:2]]
    elif context.layout.sequences == 1 and keys.mask is None:
        lengths = [[q.shape[:-1].numel()], [kv.shape[:-1].numel()]]
    else:
        return None
    return SequenceAttention(lengths[0], lengths[1], keys.causal, keys.distances, keys.window)


def _attend(op: Attend, state: State) -> None:
    note("attention", state.frame.bound)
    frame, context, kind = state.frame, state.frame.context, (op.cross, op.window)
    is_plain = op.disentangled is None and op.scale > 0
    if is_plain and context.cache is None and context.request.maps is None:
        q = frame[BRANCH]
        if kind not in state.attentions:  # within a call, the visible keys depend on `kind` alone
            source = context.source(q, op.cross)
            state.attentions[kind] = _by_sequence(context.keys(op), q, source, context)
        if (attention := state.attentions[kind]) is not None:
            frame.values[BRANCH] = attention(
                q, frame.take_projected()[1], op.heads, op.scale, op.kv_heads
            )
            return
    torch_ops.run_attend(op, frame)


def _activate(op: Activate, state: State) -> None:
    note("feed_forward", state.frame.bound)
    x, matmul = state.frame[BRANCH], state.take_matmul()
    if matmul is None:
        up, gate = x.chunk(2, -1)
        state.frame.values[BRANCH] = FUNCTIONS[op.function](up).mul_(gate)
    else:
        state.frame.values[BRANCH] = matmul(x, op.function)


def _add_norm(op: AddNorm, state: State) -> None:
    frame, weights, matmul = state.frame, state.frame.bound.weights, state.take_matmul()
    total, residual = frame[op.x], frame[RESIDUAL] if op.adds else None
    if matmul is not None and op.scale is None:
        total = matmul(total, None, residual)
    else:
        total = total if matmul is None else matmul(total)
        total = total if op.scale is None else total * weights[op.scale]
        total = total if residual is None else residual + total
    normed = total = total if op.clamp is None else op.clamp(total)
    if op.norm is not None:
        weight, bias = (None if slot is None else weights[slot] for slot in op.norm[:2])
        if op.offset and weight is not None:
            wide = layer_norm.with_offset(weight)
            normed = layer_norm.rms_normalize(total, wide, op.norm.eps).to(total.dtype)
        elif op.rms:
            normed = layer_norm.rms_normalize(total, weight, op.norm.eps)
        else:
            normed = layer_norm.normalize(total, weight, bias, op.norm.eps)
    frame.values[HIDDEN] = normed if op.pre_norm or op.for_matmul else None
    frame.values[op.out] = total if op.pre_norm else normed


TABLE = {
    Project: Implementation(_project, ("rows", "cast", "merged")),
    Rotate: Implementation(
        lambda op, state: torch_ops.run_rotate(op, state.frame), ("kv_heads", "norms")
    ),
    Attend: Implementation(
        _attend, ("kv_heads", "cross", "window", "position_bias", "disentangled")
    ),
    Activate: Implementation(_activate, ("gated", "recomputable")),
    AddNorm: Implementation(_add_norm, ("rms", "scale", "clamp", "offset")),
    Select: Implementation(lambda op, state: torch_ops.run_select(op, state.frame)),
}


def _run_in_pieces(ops: Sequence[Op], state: State) -> None:
    """For ops that work row by row, and start from BRANCH and RESIDUAL."""
    frame, shape = state.frame, state.frame[RESIDUAL].shape
    pieces = [frame[value].flatten(0, -2).split(_BLOCK_ROWS) for value in (BRANCH, RESIDUAL)]
    results = []
    for branch_rows, residual_rows in zip(*pieces):
        frame.values[BRANCH], frame.values[RESIDUAL] = branch_rows, residual_rows
        run_ops(TABLE, ops, frame, state)
        results.append((frame.values[HIDDEN], frame[RESIDUAL]))
    hidden, residual = zip(*results)
    frame.values[RESIDUAL] = joined = torch.cat(residual).view(shape)
    if hidden[0] is not None:
        frame.values[HIDDEN] = joined if hidden[0] is residual[0] else torch.cat(hidden).view(shape)


def run(blocks: Sequence[Block], frame: Frame) -> None:
    state = State(frame)
    for block in blocks:
        ops, x = block.ops, frame[RESIDUAL]
        if x.numel() <= _BLOCK_ROWS * x.shape[-1] or routing.observers:
            run_ops(TABLE, ops, frame, state)
            continue
        tail = 1 + max(index for index, op in enumerate(ops) if isinstance(op, Attend | Select))
        run_ops(TABLE, ops[:tail], frame, state)
        _run_in_pieces(ops[tail:], state)


def misfit(block: Block, weights: Sequence[Tensor]) -> str | None:
    if not any(isinstance(op, Attend) for op in block.ops):
        return "it is no whole layer"
    for op in [op for op in block.ops if isinstance(op, Project)]:
        own = [weights[slot] for slot in op.slots]
        if not all(type(x) in (nn.Parameter, FreedWeight) and x.numel() and x.is_cpu for x in own):
            return "a weight is empty, computed for each call, or not on the CPU"
        alike = are_alike([weights[slot] for slot, _ in op.linears])
        if own[0].dtype not in routing.KERNEL_DTYPES or not alike:
            return "a weight is float64, or odd in shape"
    return None


def obstacle(blocks: Sequence[Block], frame: Frame) -> str | None:
    ops, hidden = blocks[0].ops, frame.values[HIDDEN]
    if isinstance(ops[0], AddNorm) and ops[0].rms:  # which casts to its weight's dtype
        return None
    weight = frame.bound.weights[next(op for op in ops if isinstance(op, Project)).slots[0]]
    if (frame[RESIDUAL] if hidden is None else hidden).dtype is not weight.dtype:
        return "the input and the weights differ in dtype"  # which stock refuses
    return None


def pack(
    ops: Sequence[Op], matrices: Mapping[int, Matrix], dtype: torch.dtype | None
) -> Mapping[int, PackedMatrix]:
    """From tensors of its own, since it must not keep an original alive."""
    packed = {
        key: cpu_matmul.lay_out(weight.clone(), None if bias is None else bias.clone(), dtype)
        for key, (weight, bias) in {id(one): one for one in matrices.values()}.items()
    }
    return {number: packed[id(one)] for number, one in matrices.items()}


BACKEND = Backend("packed matmuls", TABLE, run, misfit, obstacle, pack)
