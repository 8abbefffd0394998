"""Running a stack for training or inference: frozen or not, as a graph or eagerly."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..compat import unseen_recomputation
from ..ops import routing
from ..ops.library import trains
from . import frozen, fusable
from .backends.table import Bound
from .context import Context, Memory, Request
from .execute import draw, execute
from .layout import Batch, Layout
from .ledger import retry_without_graphs
from .packing import lay_out
from .spec import Layer
from .stack import Stack, backend_for, prepare
from .state import in_view, note_eager, warn_once

_Module = TypeVar("_Module", bound=nn.Module)
_EVERYTHING = Request()
_INSIDE_A_VIEW = (
    "a graphed view does not reach into the model's own checkpoint: use accelerate(graphs=True)"
)


class Pass(NamedTuple):
    """One stack on one input. A decoder's pass may follow that of the encoder which it reads."""

    stack: Stack
    bound: Bound
    x: Tensor
    context: Context
    seeds: Tensor | None


def run_passes(passes: Sequence[Pass]) -> Tensor:
    """Each pass's output is the memory of the next."""
    out = None
    for _, bound, x, context, seeds in passes:
        out = execute(bound, x, context if out is None else context.with_tensors(out, None), seeds)
    assert out is not None
    return out


def bind(stack: Stack, x: Tensor, request: Request, copies: frozen.FrozenWeights | None) -> Bound:
    """The plan for this request, on the best back end for `x`, and on any frozen `copies`."""
    # A map that is recorded inside a checkpoint would be recorded again by its backward.
    checkpoints = torch.is_grad_enabled() and request.maps is None
    variant = stack.variant._replace(
        rows=request.rows is not None,
        states=request.states is not None,
        merges=copies is not None,
        checkpoints=checkpoints and any(one.checkpoint is not None for one in stack.spec.layers),
    )
    if copies is None:
        return stack.bind(variant, backend_for(x))
    bound = stack.bind(variant, copies.backend(x) or backend_for(x))
    for section in () if x.is_cuda else bound.sections:
        if section.backend is None and section.blocks[0].is_layer:
            outcome = "leaves a layer on its original weights"
            warn_once(stack.state.warned, "freeze", str(section.reason), outcome)
    return copies.serve(bound, x)


def _pass(stack: Stack, x: Tensor, context: Context, copies: frozen.FrozenWeights | None) -> Pass:
    bound = bind(stack, x, context.request, copies)
    return Pass(stack, bound, x, context, draw(bound, x))


def _replay_or_run(
    earlier: list[Pass],
    stack: Stack,
    x: Tensor,
    context: Context,
    copies: frozen.FrozenWeights | None,
) -> Tensor:
    graphs, request = stack.graphs, context.request
    if graphs is not None and not x.is_cuda and not stack.is_frozen:
        routing.note("graph", "uncaptured", "the tensors are not on a GPU", stack.module)
        stack.warn("graphs", "the tensors are not on a GPU")
    elif graphs is None and in_view():
        reason = unseen_recomputation() or _INSIDE_A_VIEW
        stack.warn("graphs", reason)
        note_eager(stack.module, reason)
    if graphs is None or not x.is_cuda:
        return run_passes([*earlier, _pass(stack, x, context, copies)])
    # A graph has fixed sizes, so it computes all rows, and the request's are chosen afterwards.
    whole = bind(stack, x, request._replace(rows=None), copies)
    last = Pass(stack, whole, x, context, draw(whole, x))
    lists = [one for one in (request.states, request.maps) if one is not None]
    counts = [*map(len, lists)]

    def run() -> Tensor:
        if (out := graphs.replay([*earlier, last])) is not None:
            return out if request.rows is None else out.index_select(0, request.rows)
        for recorded, count in zip(lists, counts):
            del recorded[count:]  # what a first try added before it ran out of memory
        bound = whole if request.rows is None else bind(stack, x, request, copies)
        return run_passes([*earlier, last._replace(bound=bound)])

    return retry_without_graphs(run)


def run_stack(
    stack: Stack,
    x: Tensor,
    layout: Layout,
    request: Request = _EVERYTHING,
    memory: Memory | None = None,
    arguments: tuple[object, ...] = (),
) -> Tensor:
    """Apply a stack to `x`, which is laid out as `layout` says, and so is the result.

    `arguments` are for the `Context`.
    """
    passes = []
    if memory is not None and (encoder := memory.encoder) is not None:
        own_request = Request(maps=request.maps)
        if stack.is_frozen or encoder.is_frozen:  # the other may be frozen otherwise, or not at all
            memory = Memory(run_stack(encoder, memory.x, memory.layout, own_request), memory.layout)
        else:
            passes.append(_pass(encoder, memory.x, Context(memory.layout, None, own_request), None))
    context = Context(layout, memory, request, arguments=arguments)
    copies = frozen.weights_for(stack, x)
    if copies is None:
        return _replay_or_run(passes, stack, x, context, None)

    trained = _what_would_train(stack, x, context) if torch.is_grad_enabled() else None
    with torch.no_grad(), copies.autocast(x):
        out = _replay_or_run([], stack, x, context, copies)
    for results in filter(None, (request.states, request.maps)):
        results[:] = [copies.finish(result, x, trained) for result in results]
    return copies.finish(out, x, trained)


def _what_would_train(stack: Stack, x: Tensor, context: Context) -> Tensor | None:
    if stack.spec.padded_reason is not None:  # foreign code may bring tensors of its own
        return torch.empty(0, device="cpu", requires_grad=True)
    masks = [context.key_layout(cross).keys.mask for cross in (False, True)]
    inputs = [x, context.source(x, cross=True), *masks]
    if (trained := next(filter(trains, inputs), None)) is not None:
        return trained
    bound = stack.bind(stack.variant, None)
    called = [one.parameters() for one in bound.callables if isinstance(one, nn.Module)]
    return next(filter(trains, chain(bound.weights, *called)), None)


def run_padded(
    stack: Stack,
    x: Tensor,
    batches: Sequence[Batch],
    memory: Tensor | None = None,
    skip: bool = True,
    arguments: tuple[object, ...] = (),
) -> Tensor:
    """From padded tensors to a padded result. `batches` describe `x` and any `memory`."""
    own, *source = lay_out(stack, x, batches, skip)
    keys = None if memory is None else Memory(source[0].pack(memory), source[0])
    return own.output(run_stack(stack, own.pack(x), own, _EVERYTHING, keys, arguments))


def run_layer(
    layer: _Module,
    describe: Callable[[_Module], Layer],
    x: Tensor,
    context: Context,
    memory: Tensor | None = None,
) -> Tensor:
    """One layer, called by a user or by its stack.

    `memory` stands in for the context's, since a hook may have changed it.
    """
    stack = prepare(layer, lambda module: fusable.stack([describe(module)]))
    return run_alone(stack, x, context.with_tensors(memory, context.distances))


def run_alone(stack: Stack, x: Tensor, context: Context) -> Tensor:
    """For a part of a stack. The rows and the states that were requested are the whole one's."""
    context.request = Request(maps=context.request.maps)
    variant = stack.variant._replace(outer_bias=context.distances is not None)
    bound = stack.bind(variant, backend_for(x))
    return execute(bound, x, context, draw(bound, x))
