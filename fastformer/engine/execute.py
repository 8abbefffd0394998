"""Running a bound plan: section by section, each on the first back end that takes it."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import routing
from ..ops.arguments import draw_seeds
from ..reference.dropout import Places
from .backends import torch_ops
from .backends.table import Bound, Frame, Randomness, Section
from .context import Context
from .layout import Layout
from .plan import RESIDUAL, Block, Call


def draw(bound: Bound, x: Tensor) -> Tensor | None:
    """All of a call's seeds, in one launch ahead of its layers.

    So neither checkpointing, nor hidden states, nor a graph's replay can change a mask.
    """
    if not bound.plan.seeds or routing.obstacle(x) is not None:
        return None
    return draw_seeds(bound.plan.seeds, x.device)


def _randomness(bound: Bound, x: Tensor, context: Context, seeds: Tensor | None) -> Randomness:
    if not bound.plan.seeds:
        return Randomness()
    places, rows, selected = context.layout.places, context.request.rows, None
    if rows is not None and places is not None:
        selected = Places(places.rows.index_select(0, rows), places.total)
    elif rows is not None:
        selected = Places(rows, x.numel() // max(x.shape[-1], 1))
    each = () if seeds is None else seeds.view(-1, 1).unbind()
    return Randomness(each, places, selected, context.key_layout(cross=True).places)


def distances(bound: Bound) -> Tensor | None:
    """The stack's position bias, as `Visibility.distances`."""
    if bound.plan.position_bias is None:
        return None
    table, buckets = (bound.weights[slot] for slot in bound.plan.position_bias)
    values = F.embedding(buckets, table).T.contiguous()
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _run_section(section: Section, frame: Frame) -> None:
    blocks, backend, reason = section
    while backend is not None and (obstacle := backend.obstacle(blocks, frame)):
        backend, reason = backend.fallback, obstacle
    (backend or torch_ops.BACKEND).run(blocks, frame)
    if reason is not None and routing.observers and frame.context.cache is None:
        unfrozen = backend is None and not frame[RESIDUAL].is_cuda
        _note_declined(blocks, frame, reason, unfrozen)


def _note_declined(blocks: Sequence[Block], frame: Frame, reason: str, unfrozen: bool) -> None:
    for first in [block.ops[0] for block in blocks if block.is_layer]:
        with routing.inside(frame.bound.module, first.name):
            if unfrozen:
                routing.note("weights", "unfrozen", reason)
            elif not (isinstance(first, Call) and first.role == "layer"):
                routing.note("layer", "unfused", reason)


def _checkpointed(checkpoint: Callable[..., Tensor], section: Section, frame: Frame) -> Tensor:
    """The reentrant kind has to be given every tensor that comes from outside and trains."""
    bound, context, random = frame.bound, frame.context, frame.random

    def run(x: Tensor, memory: Tensor | None, distances: Tensor | None) -> Tensor:
        inner = Frame(bound, context.with_tensors(memory, distances), random, x)
        _run_section(section, inner)
        return inner[RESIDUAL]

    memory = None if context.memory is None else context.memory.x
    return checkpoint(run, frame[RESIDUAL], memory, context.distances)


def _record(x: Tensor, layout: Layout, states: list[Tensor]) -> Tensor:
    """The stack goes on from the recorded tensor, which puts that in the loss's graph."""
    states.append(layout.output(x))
    return layout.pack(layout.with_unread(states[-1], x))


def execute(bound: Bound, x: Tensor, context: Context, seeds: Tensor | None = None) -> Tensor:
    """`seeds` are from `draw`."""
    if bound.plan.position_bias is not None and context.cache is None:  # a cache has its own
        context.distances = distances(bound)
    states, layout = context.request.states, context.layout
    x = x if states is None else _record(x, layout, states)
    frame = Frame(bound, context, _randomness(bound, x, context, seeds), x)
    for section in bound.sections:
        block = section.blocks[-1]
        if block.checkpoint is None:
            _run_section(section, frame)
        else:
            frame.values[RESIDUAL] = _checkpointed(
                bound.callables[block.checkpoint], section, frame
            )
        if block.is_state and states is not None:
            frame.values[RESIDUAL] = _record(frame[RESIDUAL], layout, states)
    return frame[RESIDUAL]
