"""Choosing, building and replaying the graph for a call, or running it eagerly."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..engine.plan import Activate, Attend
from ..engine.run import Pass
from ..ops import routing
from ..ops.arguments import autocast_dtype
from ..ops.attention import MAX_HEAD_DIM
from ..ops.layer_norm import MAX_WIDTH
from ..ops.library import first_order
from .buckets import bucket, rounded
from .capture import CaptureError, Pool
from .fingerprint import Fingerprint, fingerprint
from .program import Capacity, Operand, Program, operands_of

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
        ctx: Any, lock: object, arena: _Arena, key: Hashable, passes: list[Pass], *tensors: Tensor
    ) -> Tensor:
        """`tensors` are the passes' inputs, and then their parameters."""
        inputs, ctx.ticket = tensors[: len(operands_of(passes))], _Ticket()
        ctx.lock, ctx.arena, ctx.key, ctx.replay = lock, arena, key, arena.replays
        ctx.rows, arena.awaiting_backward = [len(x) for x in inputs], weakref.ref(ctx.ticket)
        ctx.save_for_backward(*tensors[len(inputs) :])
        return arena.programs[key].run(passes)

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


def _capacities(passes: Sequence[Pass], operands: Sequence[Operand]) -> tuple[Capacity, ...]:
    """The kernels never ask for the longest sequence. The reference pads every sequence to it."""
    ops = [op for one in passes for op in one.bound.plan.ops if type(op) is Attend]
    pads = routing.obstacle(operands[0].x) or any(op.head_dim > MAX_HEAD_DIM for op in ops)
    capacities = []
    for x, layout in operands:
        assert layout.starts is not None
        tokens, sequences = bucket(len(x)), rounded(len(layout.starts) - 1)
        capacities.append(Capacity(tokens, sequences, rounded(layout.longest) if pads else tokens))
    return tuple(capacities)


def _kind(operand: Operand) -> Hashable:
    """All that a graph bakes in of an input, but for its sizes."""
    (x, layout), tables = operand, operand.layout.rotary
    masks = (layout.keys.padding is None, layout.keys.causal, layout.places is None)
    return x.dtype, x.shape[1:], masks, None if tables is None else (tables.dtype, tables.shape[1:])


@contextmanager
def _kept(buffers: Sequence[Tensor]) -> Iterator[None]:
    """A rehearsal must not count as a step, as it would for a spectral norm."""
    before = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, values in zip(buffers, before):
            buffer.data.copy_(values)


def _obstacle(passes: Sequence[Pass]) -> str | None:
    stack, _, x, context, _ = passes[-1]
    if compat.may_be_recomputed() or compat.in_dispatch_mode():
        unseen = compat.unseen_recomputation() or compat.dispatch_mode_obstacle()
        return unseen or "activation checkpointing, offloading or a dispatch mode is on"
    if context.layout.starts is None:
        unseen = compat.hooks_obstacle() or compat.unseen_transforms()
        return unseen or "the batch is not packed"
    if compat.is_replica(stack.module):
        return compat.replica_obstacle() or "DataParallel makes its replicas anew for each call"
    if context.request.states is not None:
        return "hidden states were asked for"
    if any(one.stack.variant.skipped is not None for one in passes):
        return "layer drop chooses other layers for each call"
    if not all(one.stack.spec.layers for one in passes):
        return "the stack has no layers"
    if context.layout.places is not None and not _drops_on_kernels(passes, x):
        return "torch's dropout has to draw for the padded batch, whose size a graph does not fix"
    return None


def _drops_on_kernels(passes: Sequence[Pass], x: Tensor) -> bool:
    if not routing.has_all_kernels(x) or x.shape[-1] > MAX_WIDTH:
        return False
    ops = [op for one in passes for op in one.bound.plan.ops if type(op) in (Attend, Activate)]
    beyond = [op for op in ops if getattr(op, "head_dim", 0) > MAX_HEAD_DIM]
    beyond += [op for op in ops if getattr(op, "custom", None) is not None]
    return all(getattr(op, "dropout", None) is None for op in beyond)


class GraphCache:
    """A stack's graphs, or a view's. Threads take turns at starting a replay."""

    def __init__(self, max_graphs: int) -> None:
        self.max_graphs, self.builds, self.lock = max_graphs, 0, threading.RLock()
        self.arenas: dict[Hashable, _Arena] = {}

    def __len__(self) -> int:
        return sum(len(arena.programs) for arena in self.arenas.values())

    def __reduce__(self) -> tuple[object, ...]:
        return GraphCache, (self.max_graphs,)  # a copy of the model captures its own graphs

    def replay(self, passes: list[Pass]) -> Tensor | None:
        stack = passes[-1].stack
        result: Fingerprint | Tensor | str
        result = _obstacle(passes) or fingerprint([one.bound for one in passes])
        if isinstance(result, Fingerprint):
            with self.lock:
                result = self._replay(passes, result)
        if isinstance(result, str):
            routing.note("graph", "eager", result, stack.module)
            if not stack.is_frozen:  # `freeze` captures graphs unasked
                stack.warn("graphs", result)
            return None
        routing.note("graph", "replayed", module=stack.module)
        return result

    def _replay(self, passes: Sequence[Pass], state: Fingerprint) -> Tensor | str:
        """The result, or why there is no graph for this call."""
        operands = operands_of(passes)
        x, inputs = operands[0].x, [operand.x for operand in operands]
        if not all(len(rows) for rows in inputs):
            return "the batch has no tokens"
        training = torch.is_grad_enabled() and any(
            t.requires_grad for t in (*inputs, *state.parameters)
        )
        if training and (reason := routing.triton_obstacle(x)):
            return reason
        place = (*[id(one.stack.module) for one in passes], torch.cuda.current_stream(x.device))
        arena = self.arenas.setdefault(place, _Arena())
        if arena.awaiting_backward() is not None:
            return "an earlier call still needs the graphs' memory for its backward pass"
        if arena.addresses != state.addresses:
            arena.clear()
            arena.addresses = state.addresses

        input_grads = tuple(rows.requires_grad for rows in inputs) if training else None
        precision = torch.backends.cuda.matmul.fp32_precision
        settings = (state.settings, routing.current_backend(), autocast_dtype(x), precision)
        capacities = _capacities(passes, operands)
        key = (settings, input_grads, tuple(map(_kind, operands)), capacities)
        if (program := arena.programs.get(key)) is None:
            if reason := arena.failures.get(settings) or arena.failures.get(key) or self._full():
                return reason
            if reason := compat.graph_obstacle():
                return reason
            self.builds += 1
            arena.replays += 1
            tokens = sum(capacity.tokens for capacity in capacities)
            try:
                with torch.inference_mode(False), torch.no_grad(), _kept(state.buffers):
                    program = Program(
                        arena.pool_for(tokens, training, x.device), passes, capacities
                    )
                    program.capture(passes, state, input_grads)
            except Exception as error:  # if the call itself is at fault, the eager run says so
                arena.clear()
                too_large = isinstance(error.__cause__, torch.OutOfMemoryError)
                at_any_size = isinstance(error, CaptureError) and not too_large
                reason = f"its capture failed: {error}".splitlines()[0]
                return arena.failures.setdefault(settings if at_any_size else key, reason)
            arena.programs[key] = program
        arena.replays += 1
        if not training:
            return program.run(passes)
        return _Replay.apply(self.lock, arena, key, passes, *inputs, *state.parameters)

    def _full(self) -> str | None:
        if len(self) >= self.max_graphs:
            return f"all {self.max_graphs} graphs are taken"
        if self.builds >= _BUILDS_PER_GRAPH * self.max_graphs:
            return f"{self.builds} graphs have been captured, so something keeps changing"
        return None
