"""Choosing, building and replaying the graph for a call, or running it eagerly."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.packing import Packing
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
    def forward(ctx: Any, program: Program, plans: Sequence[Packing], *tensors: Tensor) -> Tensor:
        inputs = tensors[: len(plans)]
        out = program.run(inputs, plans)
        ctx.program, ctx.rows, ctx.replay = program, [len(x) for x in inputs], program.arena.replays
        ctx.ticket = _Ticket()
        program.arena.awaiting_backward = weakref.ref(ctx.ticket)
        ctx.save_for_backward(*tensors[len(plans) :])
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
        self,
        roots: tuple[nn.Module, ...],
        variant: Hashable,
        function: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        plans: Sequence[Packing],
    ) -> Tensor:
        result = self._replay(roots, variant, function, inputs, plans)
        if isinstance(result, Tensor):
            return result
        routing.note("graph", "eager", result)
        return function(*inputs, *plans)

    def _replay(
        self,
        roots: tuple[nn.Module, ...],
        variant: Hashable,
        function: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        plans: Sequence[Packing],
    ) -> Tensor | str:
        """The result, or why there is no graph for this call."""
        x = inputs[0]
        arena = self.arenas[roots, x.device]
        if variant is None or torch._C._autograd._top_saved_tensors_default_hooks(True):
            return "hidden states were asked for, or activation checkpointing is on"
        if not all(len(rows) for rows in inputs):
            return "the batch has no tokens"
        if arena.awaiting_backward() is not None:
            return "an earlier call still needs the graphs' memory for its backward pass"
        if (state := fingerprint(roots)) is None:
            return "a module has hooks, which a replay would skip"
        training = torch.is_grad_enabled() and any(
            t.requires_grad for t in (*inputs, *state.parameters)
        )
        input_grads = tuple(rows.requires_grad for rows in inputs) if training else None
        buckets = tuple(bucket(len(rows)) for rows in inputs)
        layout = tuple((r.dtype, r.shape[1:], p.hidden is None) for r, p in zip(inputs, plans))
        modes = (
            routing.current_backend(),
            autocast_dtype(x),
            torch.backends.cuda.matmul.fp32_precision,
        )
        key = (roots, state.addresses, state.settings, variant, input_grads, buckets, layout, modes)

        program = self.programs.get(key)
        sizes = (len(plans[0].starts) - 1, max(plan.longest for plan in plans))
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
                program = Program(arena, inputs, plans, buckets, self.capacity)
                program.load(inputs, plans)
                program.build(roots, function, state.parameters, input_grads)
            self.programs = alive | {key: program}
        routing.note("graph", "replayed" if x.is_cuda else "uncaptured")
        if not training:
            return program.run(inputs, plans)
        return _Replay.apply(program, plans, *inputs, *(state.parameters[i] for i in program.used))
