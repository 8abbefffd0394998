"""Choosing, building and replaying the graph for a call, or running it eagerly."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import in_saved_tensor_hooks
from ..engine.context import Memory, Request
from ..engine.layout import Layout
from ..engine.run import run_eagerly
from ..engine.spec import StackSpec
from ..ops import routing
from ..ops.arguments import autocast_dtype
from ..ops.library import first_order
from .buckets import bucket, capacity
from .fingerprint import fingerprint
from .program import Arena, Program

_BUILDS_PER_GRAPH = 8  # past this, something changes on every call and capturing is a loss


class _Ticket:
    """Alive for as long as a replay's backward pass can still come."""


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, layouts: Sequence[Layout], *tensors: Tensor) -> Tensor:
        inputs = tensors[: len(layouts)]
        out = program.run(inputs, layouts)
        ctx.program, ctx.rows, ctx.replay = program, [len(x) for x in inputs], program.arena.replays
        ctx.ticket = _Ticket()
        program.arena.awaiting_backward = weakref.ref(ctx.ticket)
        ctx.save_for_backward(*tensors[len(layouts) :])
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if a weight was changed in place since forward
        if ctx.replay != ctx.program.arena.replays:
            raise RuntimeError(
                "a later call has reused this graph's activations: with graphed(), a repeated "
                "backward (retain_graph=True) must come before the next forward"
            )
        ctx.ticket = None
        return None, None, *ctx.program.gradients(d_out, ctx.rows)


class GraphCache:
    def __init__(self, max_graphs: int) -> None:
        self.max_graphs, self.builds = max_graphs, 0
        self.capacity = (0, 0)
        self.programs: dict[tuple[Any, ...], Program] = {}
        self.arenas: defaultdict[Hashable, Arena] = defaultdict(Arena)

    def __len__(self) -> int:
        return len(self.programs)

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCache, (self.max_graphs,)  # a copy of the model captures its own graphs

    def run(
        self, spec: StackSpec, x: Tensor, layout: Layout, request: Request, memory: Memory | None
    ) -> Tensor:
        """`run_stack` on packed tokens."""
        specs, inputs, layouts = [spec], [x], [layout]
        if memory is not None:
            specs += [] if memory.encoder is None else [memory.encoder]
            inputs, layouts = [x, memory.x], [layout, memory.layout]
        result: Tensor | str = "hidden states were asked for"
        if request.states is None:
            result = self._replay(specs, inputs, layouts)
        if isinstance(result, Tensor):
            return result if request.rows is None else result.index_select(0, request.rows)
        routing.note("graph", "eager", result)
        return run_eagerly(spec, x, layout, request, memory)

    def _replay(
        self, specs: Sequence[StackSpec], inputs: Sequence[Tensor], layouts: Sequence[Layout]
    ) -> Tensor | str:
        """The result, or why there is no graph for this call."""
        x, roots = inputs[0], tuple(spec.module for spec in specs)
        arena = self.arenas[roots, x.device]
        if in_saved_tensor_hooks():
            return "activation checkpointing or offloading is on"
        if not all(len(rows) for rows in inputs):
            return "the batch has no tokens"
        if arena.awaiting_backward() is not None:
            return "an earlier call still needs the graphs' memory for its backward pass"
        if isinstance(state := fingerprint(specs), str):
            return state
        training = torch.is_grad_enabled() and any(
            t.requires_grad for t in (*inputs, *state.parameters)
        )
        input_grads = tuple(rows.requires_grad for rows in inputs) if training else None
        buckets = tuple(bucket(len(rows)) for rows in inputs)
        kinds = tuple(
            (rows.dtype, rows.shape[1:], layout.keys.padding is None, layout.keys.causal)
            for rows, layout in zip(inputs, layouts)
        )
        modes = (
            routing.current_backend(),
            autocast_dtype(x),
            torch.backends.cuda.matmul.fp32_precision,
        )
        key = (roots, state.addresses, state.settings, input_grads, buckets, kinds, modes)

        program = self.programs.get(key)
        sizes = (layouts[0].sentences, max(layout.longest for layout in layouts))
        if program is None or any(size > most for size, most in zip(sizes, program.capacity)):
            alive = {
                k: p for k, p in self.programs.items()
                if p is not program and (k[0] != roots or k[1] == state.addresses)
            }  # fmt: skip
            if len(alive) >= self.max_graphs or self.builds >= _BUILDS_PER_GRAPH * self.max_graphs:
                return f"all {self.max_graphs} graphs are taken"
            if any(size > most for size, most in zip(sizes, self.capacity)):
                sentences, longest = map(max, self.capacity, capacity(*sizes))
                self.capacity = (sentences, longest)
            self.builds += 1
            arena.replays += 1
            with torch.inference_mode(False), torch.no_grad():
                program = Program(arena, inputs, layouts, buckets, self.capacity)
                program.load(inputs, layouts)
                program.build(specs, state, input_grads)
            self.programs = alive | {key: program}
        routing.note("graph", "replayed" if x.is_cuda else "uncaptured")
        if not training:
            return program.run(inputs, layouts)
        return _Replay.apply(
            program, layouts, *inputs, *(state.parameters[i] for i in program.used)
        )
