"""Attention, with what it saves and its backward.

Q, K and V lie side by side in BRANCH. In cross-attention, K and V lie side by side in KEYS.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .... import kernels
from ....compat import empty_matrix
from ....ops import hand_offs, routing
from ....ops.attention import mask_strides, merge_heads, reach_of, split_inputs
from ....ops.library import trains
from ...context import Context
from ...plan import BRANCH, KEYS, Attend
from . import disentangled
from .tape import Gradients, Run, Tape


class _Geometry(NamedTuple):
    """All that an attention's launches depend on. It is the same for most layers of a section."""

    device: torch.device
    dtype: torch.dtype
    queries: int
    keys: int | None  # None in self-attention
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rate: float
    window: int | None
    sequences: int
    packed: bool
    batch_first: bool
    causal: bool
    padding_stride: int
    mask_strides: tuple[int, ...] | None
    reach: int

    @property
    def batch(self) -> int:
        """To the kernels, packed sequences are one long row of the batch."""
        return 1 if self.packed else self.sequences

    def strides(self, rows: int, heads: int) -> tuple[int, ...]:
        """Of a matrix with so many heads side by side, as (batch, heads, rows, dim)."""
        width = heads * self.head_dim
        if self.batch == 1:  # a stride that followed the length would miss the cache of binaries
            return 0, self.head_dim, width, 1
        if self.batch_first:
            return rows // self.batch * width, self.head_dim, width, 1
        return width, self.head_dim, self.batch * width, 1


def _problem(shape: _Geometry) -> "kernels.attention.Problem":
    keys = shape.queries if shape.keys is None else shape.keys
    q = shape.strides(shape.queries, shape.heads + 2 * shape.kv_heads * (shape.keys is None))
    kv = q if shape.keys is None else shape.strides(keys, 2 * shape.kv_heads)
    return kernels.attention.Problem(
        device=shape.device,
        dtype=shape.dtype,
        q_shape=(shape.batch, shape.heads, shape.queries // shape.batch, shape.head_dim),
        v_shape=(shape.batch, shape.kv_heads, keys // shape.batch, shape.head_dim),
        strides=(q, kv, kv),
        sequences=shape.sequences if shape.packed else None,
        padding_stride=shape.padding_stride,
        mask_strides=shape.mask_strides,
        dropout_p=shape.rate,
        causal=shape.causal,
        scale=shape.scale,
        reach=shape.reach,
        window=shape.window,
        same_tokens=shape.keys is None,
    )


def _forward_launch(shape: _Geometry) -> "kernels.launching.Launch":
    return kernels.attention.forward_launch(
        _problem(shape), shape.strides(shape.queries, shape.heads)
    )


def _backward_launches(shape: _Geometry) -> "kernels.attention.launch.Backward":
    problem, out = _problem(shape), shape.strides(shape.queries, shape.heads)
    return kernels.attention.backward_launches(problem, out, out, *problem.strides)


class _Columns:
    """The columns of a matrix from `first` on. To a launch it is a tensor, at far less cost."""

    __slots__ = ("address", "dtype")

    def __init__(self, matrix: Tensor, first: int) -> None:
        self.address, self.dtype = matrix.data_ptr() + first * matrix.itemsize, matrix.dtype

    def data_ptr(self) -> int:
        return self.address


def _qkv(
    q: Tensor, kv: Tensor | None, shape: _Geometry
) -> tuple[Tensor, Tensor | _Columns, _Columns]:
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    if kv is None:
        return q, _Columns(q, queries), _Columns(q, queries + keys)
    return q, kv, _Columns(kv, keys)


def hand_off(
    op: Attend, context: Context, x: Tensor, keys: int, training: bool
) -> hand_offs.Rule | None:
    """The rule, if any, by which torch's SDPA should take this attention of `x` to so many keys."""
    is_usual = op.kv_heads == op.heads and op.disentangled is None
    if op.dropout is not None or not is_usual or not context.keys(op).is_plain():
        return None
    length = min(x.shape[:-1].numel(), keys) // context.layout.sequences
    return hand_offs.for_attention(op.head_dim, length, x, training)


def _torchs_attention(op: Attend, shape: _Geometry, q: Tensor, kv: Tensor | None) -> Tensor:
    axis, sizes = (0, (shape.sequences, -1)) if shape.batch_first else (1, (-1, shape.sequences))
    q, kv = q.unflatten(0, sizes), None if kv is None else kv.unflatten(0, sizes)
    out = F.scaled_dot_product_attention(*split_inputs(q, kv, None, op.heads, axis), scale=op.scale)
    return merge_heads(out, True, axis).flatten(0, 1)


class Keys(NamedTuple):
    """What a section's attentions of one kind share, whatever their weights."""

    geometry: _Geometry
    masks: tuple[Tensor | None, ...]  # the starts of queries and of keys, the padding and the mask
    distances: Tensor | None
    hand_off: hand_offs.Rule | None


def _keys(op: Attend, tape: Tape, q: Tensor, kv: Tensor | None) -> Keys:
    context = tape.frame.context
    seen, layout = context.keys(op), context.layout
    padding = None if seen.padding is None else seen.padding.contiguous()
    starts = (None, None) if seen.sequences is None else seen.sequences[:2]
    geometry = _Geometry(
        device=tape.run.device,
        dtype=tape.run.dtype,
        queries=q.shape[0],
        keys=None if kv is None else kv.shape[0],
        heads=op.heads,
        kv_heads=op.kv_heads,
        head_dim=op.head_dim,
        scale=op.scale,
        rate=0.0 if op.dropout is None else op.dropout.rate,
        window=op.window,
        sequences=layout.sequences if starts[0] is None else starts[0].shape[0] - 1,
        packed=seen.sequences is not None,
        batch_first=layout.batch_first,
        causal=seen.causal,
        padding_stride=0 if padding is None else padding.shape[1],
        mask_strides=mask_strides(seen.mask, op.heads),
        reach=reach_of(seen.distances),
    )
    rule = None
    if tape.may_hand_off and not tape.training:  # in training, `checks` has ruled one out
        rule = hand_off(op, context, q, (q if kv is None else kv).shape[0], training=False)
    return Keys(geometry, (*starts, padding, seen.mask), seen.distances, rule)


def attend(op: Attend, tape: Tape) -> None:
    if op.disentangled is not None:
        return disentangled.attend(op, tape)
    run, q, inner = tape.run, tape.values[BRANCH], op.heads * op.head_dim
    kv = tape.values.pop(KEYS) if op.cross else None
    rate, seed, _ = tape.frame.random.of(op.dropout)
    kind = (
        op.cross,
        op.heads,
        op.kv_heads,
        op.head_dim,
        op.scale,
        rate,
        op.window,
        op.position_bias,
    )
    if kind not in tape.keys:
        tape.keys[kind] = _keys(op, tape, q, kv)
    shape, masks, distances, rule = tape.keys[kind]
    if rule is not None:
        routing.note("attention", "reference", hand_offs.reason(rule))
        tape.values[BRANCH] = _torchs_attention(op, shape, q, kv)
        return

    routing.note("attention", "triton")
    tape.values[BRANCH] = out = empty_matrix(shape.queries, inner, run.dtype)
    stats = tape.statistics(shape.queries, 2 * op.heads)
    run.once(_forward_launch, shape)(out, stats, *_qkv(q, kv, shape), *masks, seed, distances)
    if not tape.training:
        return

    wants_q, wants_kv = tape.wanted[BRANCH], op.cross and tape.wanted[KEYS]
    wants_distances = trains(distances)
    if wants_q or wants_kv or wants_distances:
        tape.wanted[BRANCH] = True
        step = _AttendStep(run, shape, wants_q, wants_kv, wants_distances)
        tape.record(step, q, kv, out, stats, *masks, seed, distances)


class _AttendStep(NamedTuple):
    run: Run
    shape: _Geometry
    wants_q: bool
    wants_kv: bool
    wants_distances: bool

    def backward(
        self,
        grads: Gradients,
        q: Tensor,
        kv: Tensor | None,
        out: Tensor,
        stats: Tensor,
        *rest: Tensor,
    ) -> None:
        """`rest` are the masks, the seed and the bias by distance."""
        run, shape, wants_q, wants_kv, wants_distances = self
        launch = run.once(_backward_launches, shape)
        dq = empty_matrix(shape.queries, q.shape[1], run.dtype)
        dkv = None if kv is None else empty_matrix(kv.shape[0], kv.shape[1], run.dtype)
        sums = launch.distance_sums(rest[-1], shape.batch) if wants_distances else None
        filled, given = _qkv(dq, dkv, shape), (*_qkv(q, kv, shape), *rest)
        launch(filled[0], filled[1], filled[2], None, sums, out, stats, grads.need(BRANCH), *given)
        grads.values[BRANCH] = dq if wants_q else None
        grads.values[KEYS] = dkv if wants_kv else None
        if sums is not None:
            grads.distances = sums.sum((0, 2))  # a layer has one self-attention
