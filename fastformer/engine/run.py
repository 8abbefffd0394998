"""Running a stack, for training, inference, decoding and graphs alike, or one of its layers."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import FSDP_HOOKS, has_hooks
from ..ops import routing
from ..ops.layer_norm import Norm
from ..ops.library import trains
from . import frozen, frozen_cpu, fused, stepwise
from .context import Cache, Context, Memory, Request
from .fusable import called_layer, norm_fits
from .layout import Batch, Layout, lay_out
from .replay import replayer
from .spec import Called, Layer, StackSpec
from .steps import Step, cut_into_steps

_EVERYTHING = Request()


def run_stack(
    spec: StackSpec,
    x: Tensor,
    layout: Layout,
    request: Request = _EVERYTHING,
    memory: Memory | None = None,
    cache: Cache | None = None,
) -> Tensor:
    """Apply a stack to `x`, which is laid out as `layout` says, and so is the result."""
    # A frozen stack runs by itself, since the other may be frozen otherwise, or not at all.
    if memory is not None and memory.encoder and any(map(frozen.is_frozen, (spec, memory.encoder))):
        encoded = run_stack(memory.encoder, memory.x, memory.layout, Request(maps=request.maps))
        memory = Memory(encoded, memory.layout)
    if cache is None and (weights := frozen.weights_of(spec, x)) is not None:
        return _run_frozen(weights, spec, x, layout, request, memory)
    if cache is None and (replay := replayer(spec)) is not None:
        return replay(spec, x, layout, request, memory)
    return run_eagerly(spec, x, layout, request, memory, cache)


def _what_would_train(spec: StackSpec, x: Tensor, layout: Layout, memory: Memory | None) -> Any:
    if spec.padded_reason is not None:  # foreign code may bring tensors of its own
        return torch.empty(0, device="cpu", requires_grad=True)
    inputs = [x, layout.keys.mask]
    inputs += [] if memory is None else [memory.x, memory.layout.keys.mask]
    return next(filter(trains, chain(inputs, spec.module.parameters())), None)


def _run_frozen(
    weights: frozen.FrozenWeights, spec: StackSpec, x: Tensor, layout: Layout,
    request: Request, memory: Memory | None,
) -> Tensor:  # fmt: skip
    trained = _what_would_train(spec, x, layout, memory) if torch.is_grad_enabled() else None
    spec = weights.spec(spec, x)
    if x.is_cuda:
        routing.note("weights", "frozen")
    with torch.no_grad(), frozen.in_its_dtype(spec):
        out = (run_stack if x.is_cuda else run_eagerly)(spec, x, layout, request, memory)

    def finished(result: Tensor) -> Tensor:
        result = result if spec.autocast is None else result.to(x.dtype)
        return result if trained is None else frozen.NoBackward.apply(result, trained)

    for results in filter(None, (request.states, request.maps)):
        results[:] = map(finished, results)
    return finished(out)


def run_padded(
    spec: StackSpec,
    x: Tensor,
    batches: Sequence[Batch],
    memory: Tensor | None = None,
    skip: bool = True,
) -> Tensor:
    """From padded tensors to a padded result. `batches` describe `x` and any `memory`."""
    own, *source = lay_out(spec, x, batches, skip)
    keys = None if memory is None else Memory(source[0].pack(memory), source[0])
    return own.output(run_stack(spec, own.pack(x), own, memory=keys))


def run_eagerly(
    spec: StackSpec,
    x: Tensor,
    layout: Layout,
    request: Request = _EVERYTHING,
    memory: Memory | None = None,
    cache: Cache | None = None,
) -> Tensor:
    rows, states, maps = request
    if memory is not None and memory.encoder is not None:
        encoded = run_eagerly(memory.encoder, memory.x, memory.layout, Request(maps=maps))
        memory = Memory(encoded, memory.layout)
    bias = spec.position_bias if cache is None else None  # a cache has its own
    context = Context(layout, memory, maps, cache, None if bias is None else bias.by_distance())
    runs, norm = _runs(spec.layers, apart=states is not None), spec.norm
    if states is not None:
        x = _record(x, layout, states)
    for index, layers in enumerate(runs):
        first, last = layers[0], index == len(runs) - 1
        if first.call is not None:
            x = _call(first, x, context)
        else:
            own_norm = own_rows = None
            if last and states is None:
                if first.operands is None or norm_fits(norm, first.operands):
                    own_norm, norm = norm, None
                if spec.padded_reason is None:
                    own_rows, rows = rows, None
            work = partial(_run_layers, layers, own_norm, own_rows)
            # A map recorded inside a checkpoint would be recorded again by its backward.
            if first.checkpoint is not None and maps is None:
                x = _checkpointed(first.checkpoint, work, context, x)
            else:
                x = work(context, x)
        if states is not None:
            x = _record(x, layout, states)
    if norm is not None:
        x = stepwise.run([Step(None, 0.0, norm)], x, context)
    return x if rows is None else x.flatten(0, -2).index_select(0, rows)


def _checkpointed(checkpoint: Any, work: Any, context: Context, x: Tensor) -> Tensor:
    """The reentrant kind has to be given every tensor that comes from outside and trains."""

    def run(x: Tensor, memory: Tensor | None, distances: Tensor | None) -> Tensor:
        return work(context.with_tensors(memory, distances), x)

    memory = None if context.memory is None else context.memory.x
    return checkpoint(run, x, memory, context.distances)


def _call(layer: Any, x: Tensor, context: Context) -> Tensor:
    routing.note("layer", "module", layer.padded_reason or "it is sharded")
    return layer.call(x, context)


def _runs(layers: Sequence[Layer], apart: bool) -> list[list[Layer]]:
    """Like neighbours run together, so that they share one choice of route, casts and seeds."""
    runs: list[list[Layer]] = []
    joinable = False
    for layer in layers:
        alone = apart or layer.call is not None or layer.checkpoint is not None
        if alone or not joinable or layer.operands != runs[-1][0].operands:
            runs.append([])
        runs[-1].append(layer)
        joinable = not alone
    return runs


def _run_layers(
    layers: Sequence[Layer],
    final_norm: Norm | Called | None,
    rows: Tensor | None,
    context: Context,
    x: Tensor,
) -> Tensor:
    steps = cut_into_steps(layers, final_norm, rows)
    if layers[0].operands is not None and layers[0].operands.device.type == "cpu":
        return frozen_cpu.run([step for layer in steps for step in layer], x, context)
    if (dtype := fused.product_dtype(layers[0].operands, x, context)) is not None:
        handed_off = fused.find_hand_offs(steps, x, context, dtype)
        if not (handed_off and torch.is_grad_enabled()):
            return fused.run_layers(steps, x, context, dtype, layers[0].operands, handed_off)
    return stepwise.run([step for layer in steps for step in layer], x, context)


def _record(x: Tensor, layout: Layout, states: list[Tensor]) -> Tensor:
    """The stack goes on from the recorded tensor, which puts that in the loss's graph."""
    states.append(layout.output(x))
    return layout.pack(layout.with_unread(states[-1], x))


def hooked_layer(module: nn.Module, described: Layer) -> Layer:
    """A layer of ours that has to be called. Its `forward` takes the context on to `run_layer`.

    FSDP2's hooks only gather weights, so under those alone the tokens may stay packed.
    """

    def call(x: Tensor, context: Context) -> Tensor:
        return (
            module(x, context) if context.memory is None else module(x, context.memory.x, context)
        )

    if has_hooks(module, FSDP_HOOKS):
        return called_layer(module, call)
    return Layer(described.sublayers, None, described.padded_reason, call, module=module)


def run_layer(layer: Layer, x: Tensor, context: Context, memory: Tensor | None = None) -> Tensor:
    """`memory` stands in for the context's, since a hook may have changed it."""
    if memory is not None:
        context = context.with_tensors(memory, context.distances)
    return _run_layers([layer], None, None, context, x)
