"""Choosing, building and replaying the graph for a call, or running it eagerly."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..compat import in_dispatch_mode, is_replica, may_be_recomputed
from ..engine.context import Memory, Request
from ..engine.layout import Layout
from ..engine.run import run_eagerly
from ..engine.spec import Attention, StackSpec
from ..ops import routing
from ..ops.arguments import autocast_dtype
from ..ops.attention import MAX_HEAD_DIM
from ..ops.library import first_order
from .buckets import bucket, rounded
from .capture import CaptureError, Pool
from .fingerprint import Fingerprint, fingerprint
from .program import Capacity, Program

_BUILDS_PER_GRAPH = 8  # past this, something changes on every call and capturing is a loss


class _Arena:
    """The graphs of one stack on one stream. Only one of them holds live activations at a time."""

    def __init__(self) -> None:
        self.programs: dict[Hashable, Program] = {}
        self.pool: Pool | None = None
        self.addresses: tuple[int, ...] = ()
        self.most_tokens: dict[bool, int] = {}  # of any batch so far, in training and outside it
        self.failures: dict[Hashable, str] = {}
        self.replays = 0
        self.awaiting_backward: Callable[[], object] = lambda: None

    def clear(self) -> None:
        self.programs, self.pool = {}, None

    def pool_for(self, tokens: int, training: bool, device: torch.device) -> Pool:
        """Small tensors fit the blocks of large ones and not the reverse, so growing starts afresh.

        Evaluation needs far less than training, and is no reason to capture that again.
        """
        most = self.most_tokens.get(training, tokens)
        if tokens > most and (training or True not in self.most_tokens):
            self.clear()
        self.most_tokens[training] = max(tokens, most)
        if self.pool is None:
            torch.cuda.empty_cache()  # a pool can use neither a dead pool's memory nor the cache's
            self.pool = Pool(device)
        return self.pool


class _Ticket:
    """Alive for as long as a replay's backward pass can still come."""


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        lock: Any,
        arena: _Arena,
        key: Hashable,
        layouts: Sequence[Layout],
        *tensors: Tensor,
    ) -> Tensor:
        inputs, ctx.ticket = tensors[: len(layouts)], _Ticket()
        ctx.lock, ctx.arena, ctx.key, ctx.replay = lock, arena, key, arena.replays
        ctx.rows, arena.awaiting_backward = [len(x) for x in inputs], weakref.ref(ctx.ticket)
        ctx.save_for_backward(*tensors[len(layouts) :])
        return arena.programs[key].run(inputs, layouts)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if a weight was changed in place since forward
        with ctx.lock:
            if ctx.replay != ctx.arena.replays:
                raise RuntimeError(
                    "a later call has reused this graph's activations: with graphs, a repeated "
                    "backward (retain_graph=True) must come before the next forward"
                )
            ctx.ticket = None
            return None, None, None, None, *ctx.arena.programs[ctx.key].gradients(d_out, ctx.rows)


def _capacities(
    specs: Sequence[StackSpec], inputs: Sequence[Tensor], layouts: Sequence[Layout]
) -> Any:
    """The kernels never ask for the longest sequence. The reference pads every sequence to it."""
    first = specs[0].layers[0].sublayers[0].branch
    wide = not isinstance(first, Attention) or inputs[0].shape[-1] > first.heads * MAX_HEAD_DIM
    pads = wide or routing.obstacle(inputs[0]) is not None
    sizes: Any = [(bucket(len(x)), layout) for x, layout in zip(inputs, layouts)]
    return tuple(
        Capacity(
            tokens, rounded(len(layout.starts) - 1), rounded(layout.longest) if pads else tokens
        )
        for tokens, layout in sizes
    )


@contextmanager
def _kept(buffers: Sequence[Tensor]) -> Iterator[None]:
    """A rehearsal must not count as a step, as it would for a spectral norm."""
    before = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, values in zip(buffers, before):
            buffer.data.copy_(values)


def _obstacle(
    specs: Sequence[StackSpec], x: Tensor, layout: Layout, request: Request
) -> str | None:
    if may_be_recomputed() or in_dispatch_mode():
        return "activation checkpointing, offloading or a dispatch mode is on"
    if layout.starts is None:
        return "the batch is not packed"
    if is_replica(specs[0].module):
        return "DataParallel makes its replicas anew for each call"
    if request.states is not None:
        return "hidden states were asked for"
    if any(spec.drops_layers for spec in specs):
        return "layer drop chooses other layers for each call"
    if not all(spec.layers for spec in specs):
        return "the stack has no layers"
    return None


class GraphCache:
    """It stands in for `run_eagerly`. Threads take turns at starting a replay."""

    def __init__(self, max_graphs: int) -> None:
        self.max_graphs, self.builds, self.lock = max_graphs, 0, threading.RLock()
        self.arenas: dict[Hashable, _Arena] = {}

    def __len__(self) -> int:
        return sum(len(arena.programs) for arena in self.arenas.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCache, (self.max_graphs,)  # a copy of the model captures its own graphs

    def __call__(
        self, spec: StackSpec, x: Tensor, layout: Layout, request: Request, memory: Memory | None
    ) -> Tensor:
        if not x.is_cuda:
            routing.note("graph", "uncaptured", "the tensors are not on a GPU")
            return run_eagerly(spec, x, layout, request, memory)
        specs, inputs, layouts = [spec], [x], [layout]
        if memory is not None:
            specs += [] if memory.encoder is None else [memory.encoder]
            inputs, layouts = [x, memory.x], [layout, memory.layout]
        result: Any = _obstacle(specs, x, layout, request) or fingerprint(specs)
        if isinstance(result, Fingerprint):
            with self.lock:
                result = self._replay(specs, result, inputs, layouts)
        if isinstance(result, Tensor):
            routing.note("graph", "replayed")
            return result if request.rows is None else result.index_select(0, request.rows)
        routing.note("graph", "eager", result)
        return run_eagerly(spec, x, layout, request, memory)

    def _replay(
        self,
        specs: Sequence[StackSpec],
        state: Fingerprint,
        inputs: Sequence[Tensor],
        layouts: Sequence[Layout],
    ) -> Tensor | str:
        """The result, or why there is no graph for this call."""
        x = inputs[0]
        if not all(len(rows) for rows in inputs):
            return "the batch has no tokens"
        training = torch.is_grad_enabled() and any(
            t.requires_grad for t in (*inputs, *state.parameters)
        )
        if training and (reason := routing.triton_obstacle(x)):
            return reason
        place = (*[spec.module for spec in specs], torch.cuda.current_stream(x.device))
        arena = self.arenas.setdefault(place, _Arena())
        if arena.awaiting_backward() is not None:
            return "an earlier call still needs the graphs' memory for its backward pass"
        if arena.addresses != state.addresses:
            arena.clear()
            arena.addresses = state.addresses

        input_grads = tuple(rows.requires_grad for rows in inputs) if training else None
        kinds = tuple(
            (rows.dtype, rows.shape[1:], layout.keys.padding is None, layout.keys.causal)
            + (() if layout.angles is None else (layout.angles.dtype, layout.angles.shape[1:]))
            for rows, layout in zip(inputs, layouts)
        )
        precision = torch.backends.cuda.matmul.fp32_precision
        settings = (state.settings, routing.current_backend(), autocast_dtype(x), precision)
        capacities = _capacities(specs, inputs, layouts)
        key = (settings, input_grads, kinds, capacities)
        if key not in arena.programs:
            if reason := arena.failures.get(settings) or arena.failures.get(key) or self._full():
                return reason
            self.builds += 1
            arena.replays += 1
            tokens = sum(capacity.tokens for capacity in capacities)
            try:
                with torch.inference_mode(False), torch.no_grad(), _kept(state.buffers):
                    program = Program(
                        arena.pool_for(tokens, training, x.device), inputs, layouts, capacities
                    )
                    program.capture(specs, state, input_grads)
            except Exception as error:  # if the call itself is at fault, the eager run says so
                arena.clear()
                too_large = isinstance(error.__cause__, torch.OutOfMemoryError)
                at_any_size = isinstance(error, CaptureError) and not too_large
                reason = f"its capture failed: {error}".splitlines()[0]
                return arena.failures.setdefault(settings if at_any_size else key, reason)
            arena.programs[key] = program
        arena.replays += 1
        if not training:
            return arena.programs[key].run(inputs, layouts)
        return _Replay.apply(self.lock, arena, key, layouts, *inputs, *state.parameters)

    def _full(self) -> str | None:
        if len(self) >= self.max_graphs:
            return f"all {self.max_graphs} graphs are taken"
        if self.builds >= _BUILDS_PER_GRAPH * self.max_graphs:
            return f"{self.builds} graphs have been captured, so something keeps changing"
        return None
