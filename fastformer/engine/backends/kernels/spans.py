"""Layers whose attention a rule hands to torch, as it does on a T4.

Torch's attention has its own autograd node, so ours reach from one attention to the next. Such a
span ends by padding Q, K and V, and the next begins by packing the attention's output again.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .... import kernels
from ....compat import below_autograd
from ....ops import hand_offs, routing, turing
from ....ops.arguments import autocast_dtype
from ....ops.attention import merge_heads
from ....ops.library import first_order
from ....reference.attention import additive_mask, ungroup
from ....reference.packed_attention import hidden_slots
from ...context import Context
from ...layout import Layout
from ...plan import BRANCH, HIDDEN, KEYS, MEMORY, RESIDUAL, Attend, Block, Op, slots_of
from ..table import Bound, Table, run_ops
from .tape import Gradients, NodeContext, Tape, play_back


def handed_off(blocks: Sequence[Block], context: Context, x: Tensor) -> dict[int, hand_offs.Rule]:
    """The attentions that torch is to run, by their numbers."""
    if not turing.is_turing(x.get_device()):
        return {}

    @cache
    def rule_for(cross: bool, heads: int, dim: int) -> hand_offs.Rule | None:
        layout = context.key_layout(cross)
        length = layout.length if layout.starts is None else layout.longest
        return hand_offs.without_tensor_cores(x, autocast_dtype(x) or x.dtype, heads, dim, length)

    ops = [op for block in blocks for op in block.ops if type(op) is Attend]
    ops = [op for op in ops if op.disentangled is None]
    rules = {op.number: rule_for(op.cross, op.heads, op.head_dim) for op in ops}
    return {number: rule for number, rule in rules.items() if rule is not None}


class _Padding(NamedTuple):
    """Pads and packs a layout's tokens. Its `starts` go through the tape, like any tensor."""

    sequences: int
    length: int
    batch_axis: int
    has_filler: bool

    @staticmethod
    def of(layout: Layout) -> "_Padding":
        if layout.starts is None:
            return _Padding(layout.sequences, layout.length, 0 if layout.batch_first else 1, False)
        return _Padding(layout.starts.shape[0] - 1, layout.longest, 0, layout.static)

    def pad(self, x: Tensor, starts: Tensor | None, heads: int) -> Tensor:
        """To (sequences, heads, length, dim)."""
        x = x if starts is None else kernels.padding.pad(x, starts, self.length)
        sizes = (self.length, self.sequences) if self.batch_axis else self[:2]
        return x.view(*sizes, heads, -1).permute(self.batch_axis, 2, 1 - self.batch_axis, 3)

    def pack(self, parts: Sequence[Tensor], starts: Tensor | None, tokens: int) -> Tensor:
        if starts is not None:
            return kernels.padding.pack(parts, starts, tokens, self.has_filler)
        merged = [merge_heads(part, True, self.batch_axis).flatten(0, 1) for part in parts]
        return torch.cat(merged, 1) if len(parts) > 1 else merged[0].contiguous()


class _PadStep(NamedTuple):
    """For Q, K and V, or in cross-attention for the queries or for the other two."""

    value: int
    padding: _Padding
    tokens: int
    parts: slice  # of Q, K and V

    def backward(self, grads: Gradients, starts: Tensor | None) -> None:
        parts = grads.heads[self.parts]
        if parts[0].shape != parts[-1].shape:  # grouped keys, and the kernel takes equal parts
            parts = [torch.cat([*parts], 1)]
        grads.values[self.value] = self.padding.pack(parts, starts, self.tokens)


def _pad_projections(op: Attend, tape: Tape) -> list[Tensor]:
    """Q, K and V."""
    context = tape.frame.context
    heads: list[Tensor] = []
    sources = [(BRANCH, context.layout, slice(0, 1 if op.cross else 3))]
    sources += [(KEYS, context.key_layout(True), slice(1, 3))] if op.cross else []
    for value, layout, parts in sources:
        x, padding = tape.values.pop(value), _Padding.of(layout)
        counts = [op.heads, op.kv_heads, op.kv_heads][parts]
        heads += padding.pad(x, layout.starts, sum(counts)).split_with_sizes(counts, 1)
        if tape.wanted[value]:
            tape.record(_PadStep(value, padding, x.shape[0], parts), layout.starts)
    return heads


class _PackStep(NamedTuple):
    padding: _Padding
    heads: int

    def backward(self, grads: Gradients, starts: Tensor | None) -> None:
        grads.values[BRANCH] = self.padding.pad(grads.need(BRANCH), starts, self.heads)


def _pack_output(attended: Tensor, tape: Tape) -> None:
    layout, tokens = tape.frame.context.layout, tape.values[RESIDUAL].shape[0]
    tape.values[BRANCH] = (padding := _Padding.of(layout)).pack([attended], layout.starts, tokens)
    if tape.wanted[BRANCH]:
        tape.record(_PackStep(padding, attended.shape[1]), layout.starts)


class _Span(NamedTuple):
    ops: tuple[Op, ...]
    slots: list[int]  # of its weights
    attention: Attend | None  # which follows it, unless it is the last


def _spans(bound: Bound, blocks: tuple[Block, ...], cuts: frozenset[int]) -> list[_Span]:
    """`cuts` has the numbers of the attentions that cut the blocks."""
    spans: list[_Span] = []
    ops: list[Op] = []
    for op in [*[op for block in blocks for op in block.ops], None]:
        if op is None or (type(op) is Attend and op.number in cuts):
            slots = sorted({slot for one in ops for slot in slots_of(one)})
            spans.append(_Span(tuple(ops), slots, op))
            ops = []
        else:
            ops.append(op)
    return spans


def _forward(
    table: Table, tape: Tape, span: _Span, attended: Tensor | None
) -> tuple[Tensor | None, ...]:
    """HIDDEN, RESIDUAL unless it is still the span's input, and then any Q, K and V."""
    before = tape.values[RESIDUAL]
    if attended is not None:
        _pack_output(attended, tape)
    run_ops(table, span.ops, tape.frame, tape)
    hidden, residual = tape.values.pop(HIDDEN, None), tape.values[RESIDUAL]
    if span.attention is None:  # an alias still gets a gradient of its own
        return hidden, residual.detach() if residual is hidden else residual
    return None, None if residual is before else residual, *_pad_projections(span.attention, tape)


_INPUTS = (HIDDEN, RESIDUAL, MEMORY, BRANCH)  # the last is the output of torch's attention


class FusedSpan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: NodeContext, table: Table, tape: Tape, span: _Span, *inputs: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """`inputs` are those of `_INPUTS`, the position bias and the weights."""
        tape.start_node(_INPUTS, inputs)
        with below_autograd():
            outputs = _forward(table, tape, span, inputs[3])
        tape.finish_node(ctx, span.slots)
        return outputs

    @staticmethod
    @first_order
    def backward(
        ctx: NodeContext, d_hidden: Tensor | None, d_residual: Tensor | None, *d_heads: Tensor
    ) -> tuple[Tensor | None, ...]:
        saved, grads = [*ctx.saved_tensors], Gradients()
        with below_autograd():
            for value, grad in ((HIDDEN, d_hidden), (RESIDUAL, d_residual)):
                grads.values[value] = None if grad is None else grad.contiguous()
            grads.heads = d_heads
            play_back(ctx.steps, saved, grads)
        inputs = [grads.values[value] for value in _INPUTS]
        return None, None, None, *inputs, grads.distances, *map(grads.weights.get, ctx.slots)


def _mask(op: Attend, context: Context, q: Tensor, k: Tensor) -> Tensor | None:
    keys = context.keys(op)
    if keys.sequences is not None:
        keys = keys._replace(padding=hidden_slots(keys, k.shape[2]), sequences=None)
    return additive_mask(q, k, keys)


def run(
    table: Table,
    blocks: Sequence[Block],
    tape: Tape,
    rules: dict[int, hand_offs.Rule],
    inputs: tuple[Tensor | None, Tensor, Tensor | None],
) -> tuple[Tensor | None, Tensor]:
    """From HIDDEN, RESIDUAL and MEMORY to the first two. `rules` go by `Attend.number`."""
    frame, (hidden, residual, memory), attended = tape.frame, inputs, None
    masks: dict[object, Tensor | None] = {}  # for each kind of attention
    for span in frame.bound.remember(_spans, tuple(blocks), frozenset(rules)):
        tape.start_layer(hidden, residual)
        if tape.training:
            own = [frame.bound.weights[slot] for slot in span.slots]
            given = (hidden, residual, memory, attended, frame.context.distances, *own)
            hidden, later, *heads = FusedSpan.apply(table, tape, span, *given)
        else:
            with below_autograd():
                hidden, later, *heads = _forward(table, tape, span, attended)
        residual = residual if later is None else later
        if (op := span.attention) is None:
            break
        # With a mask, torch's fused kernels take no grouped keys.
        q, k, v = (ungroup(x, op.heads) for x in heads)
        if (kind := (op.cross, op.window, op.position_bias)) not in masks:
            masks[kind] = _mask(op, frame.context, q, k)
        if routing.observers:
            with routing.inside(frame.bound.module, op.name):
                routing.note("attention", "reference", hand_offs.reason(rules[op.number]))
        rate = 0.0 if op.dropout is None else op.dropout.rate
        attended = F.scaled_dot_product_attention(q, k, v, masks[kind], rate, scale=op.scale)
    return hidden, residual
