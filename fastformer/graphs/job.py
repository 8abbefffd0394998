"""What one graph holds: a stack, or an encoder with its decoder, or a stack with its two ends."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..compat import replica
from ..engine.backends.table import Bound
from ..engine.context import Context, Memory, Request
from ..engine.execute import execute
from ..engine.frozen import FrozenWeights
from ..engine.layout import Layout
from ..engine.run import Pass, run_passes
from .fingerprint import Modules

# A capture may not read the generator's state. Our dropout needs none of it, since it has seeds.
_CHECKPOINT = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Operand(NamedTuple):
    x: Tensor
    layout: Layout


class Ends(NamedTuple):
    """What a model does before and after its stack, in a call without gradients."""

    embed: Callable[[Tensor], Tensor]  # from (tokens, kinds of id) to (tokens, width)
    # From the (sequences, width) states of the first tokens, to results with a row for each.
    pool: Callable[[Tensor], Sequence[Tensor]] | None
    first_only: bool  # if False, the results begin with the hidden states of all tokens
    modules: Sequence[Modules]  # all that the two functions call
    settings: Hashable  # all else that they depend on


def _on_leaves(bound: Bound, leaves: Mapping[int, Tensor]) -> Bound:
    """With parameters replaced, by their ids. The model itself is never touched."""
    if not leaves:
        return bound
    return bound._replace(
        weights=[leaves.get(id(weight), weight) for weight in bound.weights],
        callables=[
            replica(one, leaves) if isinstance(one, nn.Module) else one for one in bound.callables
        ],
    )


def _capturable(bound: Bound) -> Bound:
    slots = {block.checkpoint for block in bound.plan.blocks}
    functions = [_CHECKPOINT if slot in slots else one for slot, one in enumerate(bound.callables)]
    return bound._replace(callables=functions)


class Job(NamedTuple):
    passes: Sequence[Pass]
    like: Tensor  # has the dtype, the device and the width of the layers' input
    ends: Ends | None = None  # with these, the one pass's `x` holds ids
    frozen: FrozenWeights | None = None  # for `ends`, which lie outside a frozen stack's autocast

    @property
    def operands(self) -> list[Operand]:
        """The last pass's input, and then any memory, which is also an earlier pass's input."""
        _, _, x, context, _ = self.passes[-1]
        memory = [] if context.memory is None else [Operand(*context.memory[:2])]
        return [Operand(x, context.layout), *memory]

    @property
    def seeds(self) -> list[Tensor | None]:
        return [one.seeds for one in self.passes]

    def on(
        self,
        operands: Sequence[Operand],
        seeds: Sequence[Tensor | None],
        leaves: Mapping[int, Tensor],
    ) -> "Job":
        """The same work on other tensors. `leaves` stand in for the parameters with these ids."""
        own, source = operands[0], operands[-1]
        memory = Memory(*source) if len(operands) > 1 else None
        inputs = [(source.x, Context(source.layout)), (own.x, Context(own.layout, memory))]
        passes = [
            Pass(one.stack, _capturable(_on_leaves(one.bound, leaves)), x, context, drawn)
            for one, (x, context), drawn in zip(self.passes, inputs[-len(self.passes) :], seeds)
        ]
        return self._replace(passes=passes)

    def run(self) -> list[Tensor]:
        if self.ends is None:
            return [run_passes(self.passes)]
        ends, (_, bound, ids, context, seeds) = self.ends, self.passes[0]
        x, starts = ends.embed(ids), context.layout.starts
        assert starts is not None
        # An empty sequence may start past the last row. No one reads what it is given instead.
        firsts = starts[:-1].long().clamp(max=len(x) - 1)
        context = Context(context.layout, request=Request(firsts if ends.first_only else None))
        if self.frozen is None:
            hidden = execute(bound, x, context, seeds)
        else:
            with self.frozen.autocast(x):
                hidden = self.frozen.finish(execute(bound, x, context, seeds), x, None)
        if ends.pool is None:
            return [hidden]
        if ends.first_only:
            return [*ends.pool(hidden)]
        return [hidden, *ends.pool(torch.index_select(hidden, 0, firsts))]

    def without_filler(self, results: Sequence[Tensor]) -> list[Tensor]:
        """From what `run` gave on larger operands, this job's own rows."""
        x, layout = self.operands[0]
        per_token = 0 if self.ends is not None and self.ends.first_only else 1
        rows = [len(x)] * per_token + [layout.sequences] * (len(results) - per_token)
        return [result[:count] for result, count in zip(results, rows)]
