"""Running a plan op by op, under autograd. It takes any device, any foreign code and any tracer.

Each op still launches our kernel where one covers it, and draws the same dropout masks as the
kernels' back end does.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops import disentangled, head_norm, routing
from ...ops.activation import activate
from ...ops.arguments import autocast_dtype
from ...ops.attention import (
    MAX_HEAD_DIM,
    Visibility,
    attend,
    check_mask_heads,
    merge_heads,
    split_inputs,
)
from ...ops.compiled_packing import token_linear
from ...ops.layer_norm import Norm, add_norm
from ...ops.rotary import rotate
from ...reference import attention as reference_attention
from ...reference.activation import FUNCTIONS
from ...reference.dropout import dropout as drop
from ...reference.layer_norm import with_offset
from .. import weights
from ..context import Context, Projected
from ..plan import (
    BRANCH,
    DROPPED_MEMORY,
    GATE,
    HIDDEN,
    INPUT,
    MEMORY,
    ON_MEMORY,
    POSITION_KEYS,
    POSITIONS,
    RESIDUAL,
    Activate,
    AddNorm,
    Attend,
    Block,
    Call,
    Drop,
    LowRank,
    Project,
    Rotate,
    Select,
    Slot,
)
from . import torch_attention
from .table import Backend, Frame, Implementation, run_ops
from .torch_attention import TorchAttention


class State:
    """A frame, and what an op has left for the next one to finish."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.obstacle = frame, routing.obstacle(frame[RESIDUAL])
        self.on_kernels = self.obstacle is None
        self.attentions: dict[object, TorchAttention] = {}  # by their kind
        self.waiting_bias: Tensor | None = None
        self.waiting_activation: Callable[..., Tensor] | None = None
        self.widths: list[int] = []  # of the results of the last Project that has adapters
        self.has_selected = False  # whether the rows are now the request's alone

    def take_bias(self) -> Tensor | None:
        bias, self.waiting_bias = self.waiting_bias, None
        return bias

    def weight(self, slot: Slot | None) -> Tensor | None:
        return None if slot is None else self.frame.bound.weights[slot]


def _with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.to(x.dtype)


def _skipping_filler(op: Project, state: State) -> Callable[..., Tensor] | None:
    """Under a compiler, what stands in for `F.linear` on a packed batch."""
    layout = state.frame.context.key_layout(cross=op.x in ON_MEMORY)
    if layout.filler is None or layout.starts is None or state.has_selected:
        return None
    return partial(token_linear, starts=layout.starts)


def _project(op: Project, state: State) -> None:
    frame, x, activation = state.frame, state.frame[op.x], state.waiting_activation
    state.waiting_activation = None
    joined = frame.bound.matrices.get(op.number)
    linears = weights.linears_of(op, frame.bound.weights) if joined is None else [joined]
    (weight, bias), cast = linears[0], op.cast
    if cast is not None and autocast_dtype(x) is not None:
        cast = None  # the matmul would cast it back
    ordinary = routing.is_ordinary(weight)
    if op.bias_may_wait and state.on_kernels and ordinary:
        state.waiting_bias, bias = state.weight(op.linears[0].bias), None
        linears = [weights.Matrix(weight, None)]

    linear = _skipping_filler(op, state)
    is_plain = ordinary and linear is None and not op.has_adapters
    if activation is not None and is_plain and cast in (None, x.dtype):
        results = [_with_bias(activation(weight=weight), bias)]
    else:
        x = x if activation is None else activation()
        x = x if cast is None else x.to(cast)
        results = weights.project(linears, x, linear)
    frame.values[INPUT] = x if op.has_adapters else None
    if op.has_adapters:
        state.widths = weights.heights(op, frame.bound.weights)
    for out, result in zip(op.outs, results):
        frame.values[out] = result


def _low_rank(op: LowRank, state: State) -> None:
    routing.note("lora", "reference", "the layer runs op by op")
    frame, values, slots = state.frame, state.frame.values, state.frame.bound.weights
    downs, (rate, seed, places) = (
        [slots[one.down] for one in op.adapters],
        frame.random.of(op.dropout),
    )
    x = frame[INPUT] if autocast_dtype(frame[INPUT]) else frame[INPUT].to(downs[0].dtype)
    if rate:
        x = add_norm(x, None, None, dropout_p=rate, seed=seed, places=places)[0]
    if len(op.outs) > 1 and values[op.outs[1]] is None:  # the results lie side by side
        for out, result in zip(op.outs, frame[op.outs[0]].split(state.widths, -1)):
            values[out] = result
    low = F.linear(x, torch.cat(downs) if len(downs) > 1 else downs[0]) * op.scale
    for adapter, own in zip(op.adapters, low.split([down.shape[0] for down in downs], -1)):
        out, up = op.outs[adapter.linear], slots[adapter.up]
        update = F.linear(own if autocast_dtype(own) else own.to(up.dtype), up)
        values[out] = (frame[out] + update).to(frame[out].dtype)


def run_rotate(op: Rotate, frame: Frame) -> None:
    tables, qkv = frame.context.layout.rotary, side_by_side(frame.take_projected())
    assert tables is not None, "the model gave its layout no rotary tables"
    if op.norms is None:
        frame.values[BRANCH] = rotate(qkv, tables, op.table, op.heads, op.kv_heads)
        return
    queries, keys = (frame.bound.weights[slot] for slot in op.norms[:2])
    settings = head_norm.Settings(op.table, op.heads, op.kv_heads, op.norms.eps, op.norms.offset)
    frame.values[BRANCH] = head_norm.norm_and_rotate(qkv, tables, queries, keys, settings)


def side_by_side(tensors: Sequence[Tensor | None]) -> Tensor:
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.cat(present, -1) if len(present) > 1 else present[0]


def attend_heads(
    op: Attend, projected: Projected, keys: Visibility, context: Context, seed: Tensor | None = None
) -> Tensor:
    """Attention between its projections. The weights that it records include the dropout."""
    rate, maps = 0.0 if op.dropout is None else op.dropout.rate, context.request.maps
    axis = 0 if context.layout.batch_first else 1
    check_mask_heads(keys.mask, op.heads)
    run = partial(attend, dropout_p=rate, scale=op.scale, seed=seed)
    if maps is None and op.kv_heads == op.heads:
        return run(*projected, keys, heads=op.heads, batch_axis=axis)
    (q, k, v), batched = (
        split_inputs(*projected, op.heads, axis, op.kv_heads),
        projected[0].dim() == 3,
    )
    if maps is None:
        return merge_heads(run(q, k, v, keys), batched, axis)
    routing.note("attention", "reference", "the weights were asked for, and no kernel stores them")
    mask = reference_attention.with_window_and_distances(
        q, k, keys.mask, keys.distances, keys.window
    )
    scores = reference_attention.weights(q, k, mask, keys.padding, keys.causal, op.scale)
    maps.append(F.dropout(scores, rate) if rate else scores)
    return merge_heads(maps[-1] @ reference_attention.ungroup(v, op.heads), batched, axis)


def _attend_padded(op: Attend, projected: Projected, context: Context) -> Tensor:
    """Torch draws a mask by the scores' shape, so packed tokens need the padded batch's shape."""
    own, source, (q, k, v) = context.layout, context.key_layout(op.cross), projected
    k, v = (None if x is None else source.unpack(x) for x in (k, v))
    keys = context.keys(op)._replace(sequences=None, padding=source.padded_keys())
    return own.pack(attend_heads(op, (own.unpack(q), k, v), keys, context))


def _attend_without_kernels(op: Attend, projected: Projected, state: State) -> Tensor:
    routing.note("attention", "reference", state.obstacle or "")
    context, kind = state.frame.context, (op.cross, op.window, op.position_bias)
    check_mask_heads(context.key_layout(op.cross).keys.mask, op.heads)
    if kind not in state.attentions:
        state.attentions[kind] = TorchAttention(op, context, projected)
    return state.attentions[kind](op, projected)


def _lacks_kernels(state: State, x: Tensor) -> bool:
    """Whether `x` is on a GPU that they do not serve, and nothing forbids torch's plain ops."""
    if state.on_kernels or not x.is_cuda or not routing.is_ordinary(x):
        return False
    return routing.current_backend() != "fused" and routing.transform_obstacle() is None


def _drop(op: Drop, state: State) -> None:
    frame, (rate, seed, places) = state.frame, state.frame.random.of(op.dropout)
    dropped = add_norm(frame[MEMORY], None, None, dropout_p=rate, seed=seed, places=places)[0]
    frame.values[DROPPED_MEMORY] = dropped


def _attend_disentangled(op: Attend, qkv: Tensor, frame: Frame) -> Tensor:
    assert op.disentangled is not None
    context, (rate, seed, _) = frame.context, frame.random.of(op.dropout)
    layout, keys, tables = context.layout, context.keys(op), None
    if any(op.disentangled):
        tables = side_by_side((frame.take(POSITIONS), frame.take(POSITION_KEYS))).flatten(0, -2)
    settings = disentangled.Settings(op.heads, *op.disentangled, op.scale, rate)
    buckets, maps = context.key_layout(cross=True).buckets, context.request.maps
    limit = disentangled.device_limit(qkv) or disentangled.head_limit(op.head_dim)
    torch_draws = rate > 0 and (seed is None or limit is not None)
    if torch_draws and layout.places is not None:  # for the reason that `_attend_padded` gives
        keys = Visibility(padding=layout.padded_keys())
        return layout.pack(disentangled.attend(layout.unpack(qkv), tables, buckets, keys, settings))
    return disentangled.attend(qkv, tables, buckets, keys, settings, seed, maps)


def run_attend(op: Attend, frame: Frame, state: State | None = None) -> None:
    context, projected = frame.context, frame.take_projected()
    q, seed = projected[0], frame.random.of(op.dropout)[1]
    beside = 0 if op.cross or projected[1] is not None else 2 * op.kv_heads
    if q.shape[-1] != (op.heads + beside) * op.head_dim:
        sizes = f"{op.heads} heads of {op.head_dim}"
        raise ValueError(f"a projection of width {q.shape[-1]} does not divide into {sizes}")
    if context.cache is not None:
        frame.values[BRANCH] = context.cache.attend(op, projected)
        return
    as_padded = op.dropout is not None and context.layout.places is not None
    if op.disentangled is not None:
        frame.values[BRANCH] = _attend_disentangled(op, side_by_side(projected), frame)
    elif as_padded and (seed is None or op.head_dim > MAX_HEAD_DIM):
        frame.values[BRANCH] = _attend_padded(op, projected, context)
    elif state and _lacks_kernels(state, q) and torch_attention.applies(op, context, projected):
        frame.values[BRANCH] = _attend_without_kernels(op, projected, state)
    else:
        frame.values[BRANCH] = attend_heads(op, projected, context.keys(op), context, seed)


def _activate(op: Activate, state: State) -> None:
    frame, bias = state.frame, state.take_bias()
    x, gate, (rate, seed, places) = frame[BRANCH], frame.take(GATE), frame.random.of(op.dropout)
    reason = routing.obstacle(x, cuda_cpp=True)
    if reason is None and op.custom is None:
        x = side_by_side((x, gate))
        kernel = partial(
            activate, x, bias, op.function, dropout_p=rate, seed=seed, places=places, gated=op.gated
        )
        if op.recomputable:  # run as one with it, the result need not be kept for backward
            state.waiting_activation = routing.as_from_here(kernel)
        else:
            frame.values[BRANCH] = kernel()
        return
    routing.note("bias_activation", "reference", reason or "its activation is custom or has hooks")
    x = _with_bias(x, bias)
    if op.gated and gate is None:
        x, gate = x.chunk(2, -1)
    x = (FUNCTIONS[op.function] if op.custom is None else frame.bound.callables[op.custom])(x)
    frame.values[BRANCH] = drop(x if gate is None else x * gate, rate, places)


def _add_norm(op: AddNorm, state: State) -> None:
    frame, norm = state.frame, None
    x, bias, residual = frame[op.x], state.take_bias(), frame[RESIDUAL] if op.adds else None
    rate, seed, places = frame.random.of(op.dropout)
    if op.scale is not None:
        x, bias = _with_bias(x, bias) * frame.bound.weights[op.scale], None
    if op.clamp is not None:
        x = add_norm(x, residual, None, x_bias=bias, dropout_p=rate, seed=seed, places=places)[0]
        x, residual, bias, rate = op.clamp(x), None, None, 0.0
    if op.norm is not None:
        weight = state.weight(op.norm.weight)
        weight = with_offset(weight) if op.offset and weight is not None else weight
        norm = Norm(weight, state.weight(op.norm.bias), op.norm.eps, op.rms)
    hidden = total = x
    if norm is not None or residual is not None or rate:
        hidden, total = add_norm(
            x,
            residual,
            norm,
            x_bias=bias,
            dropout_p=rate,
            seed=seed,
            places=places,
            pre_norm=op.pre_norm,
            for_matmul=op.for_matmul,
        )
    if op.offset:  # its weight has been widened, and its result has the sum's dtype
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        hidden, total = (y.to(dtype) if y.itemsize > dtype.itemsize else y for y in (hidden, total))
    frame.values[BRANCH] = frame.values[INPUT] = None
    frame.values[HIDDEN] = hidden if op.pre_norm or op.for_matmul else None
    frame.values[op.out] = total


def run_select(op: Select, frame: Frame) -> None:
    rows = frame.context.request.rows
    assert rows is not None
    for value in op.values:
        frame.values[value] = frame[value].flatten(0, -2).index_select(0, rows)


def _select(op: Select, state: State) -> None:
    run_select(op, state.frame)
    state.has_selected = True


def _call(op: Call, state: State) -> None:
    frame, function = state.frame, state.frame.bound.callables[op.callable]
    routing.note(op.role, "module", op.reason)
    x = frame[op.x] if op.cast is None else frame[op.x].to(op.cast)
    frame.values[op.out] = function(x, frame.context) if op.takes_context else function(x)


ATTEND_OPTIONS = ("kv_heads", "cross", "dropout", "window", "position_bias", "disentangled")
TABLE = {
    Project: Implementation(_project, ("rows", "cast", "has_adapters", "merged")),
    LowRank: Implementation(_low_rank, ("dropout",)),
    Rotate: Implementation(lambda op, state: run_rotate(op, state.frame), ("kv_heads", "norms")),
    Drop: Implementation(_drop),
    Attend: Implementation(lambda op, state: run_attend(op, state.frame, state), ATTEND_OPTIONS),
    Activate: Implementation(_activate, ("gated", "dropout", "custom", "recomputable")),
    AddNorm: Implementation(_add_norm, ("rms", "dropout", "scale", "clamp", "offset")),
    Select: Implementation(_select),
    Call: Implementation(_call, ("takes_context", "cast")),
}


def run(blocks: Sequence[Block], frame: Frame) -> None:
    state = State(frame)
    for block in blocks:
        run_ops(TABLE, block.ops, frame, state)


BACKEND = Backend("torch's ops", TABLE, run)
