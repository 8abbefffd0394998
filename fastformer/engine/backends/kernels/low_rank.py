"""LoRA: `out += scale * up(down(dropout(x)))`, with the record that its backward runs from.

The matmuls are cuBLAS's. Backward draws the dropout's mask again. So beside the input, which a
Project's adapters share, only `rank` columns are saved.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ....compat import empty_matrix
from ....ops import routing
from ...plan import INPUT, LowRank
from .dropout import Mask
from .tape import Gradients, Run, Tape


def _per_adapter(
    op: LowRank, ups: tuple[Tensor, ...], widths: list[int], out: Tensor, low: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each adapter's `up`, its columns of the Project's result, and its columns of `low`."""
    lows = low.split_with_sizes([up.shape[1] for up in ups], 1) if len(ups) > 1 else [low]
    for adapter, up, own in zip(op.adapters, ups, lows):
        first = sum(widths[: adapter.linear])
        yield up, out if len(widths) == 1 else out.narrow(1, first, up.shape[0]), own


def low_rank(op: LowRank, tape: Tape) -> None:
    routing.note("lora", "fused")
    run, x, out = tape.run, tape.values[INPUT], tape.values[op.outs[0]]
    down, *others = tape.adapters[op.number]
    (rate, seed, places), ups = tape.frame.random.of(op.dropout), tuple(others)
    mask = Mask(rate, seed, None if places is None else places.rows)
    low = empty_matrix(x.shape[0], down.shape[0], down.dtype)
    low.addmm_(mask.apply(run, x, down.dtype), down.T, beta=0, alpha=op.scale)
    for up, target, own in _per_adapter(op, ups, tape.widths, out, low):
        if up.dtype is run.dtype:
            target.addmm_(own, up.T)
        else:  # float32 adapters on half weights, whose sum is rounded once
            target.add_(own.mm(up.T))
    if not tape.training:
        return

    wants_downs = any(adapter.down in tape.trained for adapter in op.adapters)
    wants_ups = any(adapter.up in tape.trained for adapter in op.adapters)
    wants_x, frees_gradient = tape.wanted[INPUT], not tape.wanted[op.outs[0]]
    if wants_x or wants_downs or wants_ups:
        tape.wanted[op.outs[0]], stored = True, tape.weights[op.adapters[0].down].dtype
        step = _LowRankStep(
            op, run, rate, tape.widths, stored, wants_x, wants_downs, wants_ups, frees_gradient
        )
        saved_x = x if wants_downs and not tape.input_is_recomputed else None
        tape.record(step, saved_x, low, seed, mask.rows, down, *ups)


class _LowRankStep(NamedTuple):
    op: LowRank
    run: Run
    rate: float
    widths: list[int]  # of the Project's results
    stored: torch.dtype  # of the adapters' parameters
    wants_x: bool
    wants_downs: bool
    wants_ups: bool
    frees_gradient: bool  # of the Project's result, which no step after this one reads

    def backward(
        self,
        grads: Gradients,
        x: Tensor | None,
        low: Tensor,
        seed: Tensor | None,
        rows: Tensor | None,
        down: Tensor,
        *ups: Tensor,
    ) -> None:
        op, run, mask = self.op, self.run, Mask(self.rate, seed, rows)
        d_out = grads.need(op.outs[0])
        grads.values[op.outs[0]] = None if self.frees_gradient else d_out
        ranks, d_low = [up.shape[1] for up in ups], torch.empty_like(low)
        d_lows = d_low.split_with_sizes(ranks, 1) if len(ups) > 1 else [d_low]
        each = zip(op.adapters, _per_adapter(op, ups, self.widths, d_out, low), d_lows)
        for adapter, (up, d_target, own), d_own in each:
            d_target = d_target if d_target.dtype is up.dtype else d_target.to(up.dtype)
            d_own.addmm_(d_target, up, beta=0, alpha=op.scale)
            if self.wants_ups:
                grads.weights[adapter.up] = self._gradient(d_target.T, own)
        if x is not None:
            self._differentiate_downs(grads, d_low, mask, ranks, x)
        elif self.wants_downs:
            grads.awaiting_input.append(
                partial(self._differentiate_downs, grads, d_low, mask, ranks)
            )
        if self.wants_x:  # the Project's own matmul then adds to this
            grads.values[INPUT] = mask.apply(run, d_low.mm(down), run.dtype, grads.values[INPUT])

    def _gradient(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.mm(a, b) if a.dtype is self.stored else torch.mm(a, b, self.stored)

    def _differentiate_downs(
        self, grads: Gradients, d_low: Tensor, mask: Mask, ranks: list[int], x: Tensor
    ) -> None:
        whole = self._gradient(d_low.T, mask.apply(self.run, x, d_low.dtype))
        pieces = whole.split_with_sizes(ranks) if len(ranks) > 1 else [whole]
        grads.weights.update(zip([adapter.down for adapter in self.op.adapters], pieces))
