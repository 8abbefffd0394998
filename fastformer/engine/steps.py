"""Layers cut where the kernels cut them.

A branch stops short of its last bias. That bias, the dropout, the residual add and the norm that
follows are one kernel. In a pre-norm stack, the norm that follows is the next sublayer's.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.arguments import draw_seeds
from ..ops.layer_norm import Norm
from .replay import seed_generator
from .spec import Attention, Branch, Called, Dropout, Layer

Seeds = Sequence[Tensor | None]  # one for the branch, and one for the dropout after it


class Step(NamedTuple):
    """`hidden = norm(residual + dropout(branch(hidden)))`, or without a branch `norm(residual)`."""

    branch: Branch | None
    dropout: Dropout
    norm: Norm | Called | None
    pre_norm: bool = False  # whether the residual goes on from the sum, and not from the norm
    following: Branch | None = None  # the branch that reads `hidden`
    rows: Tensor | None = None  # the rows that go on from this attention
    clamp: Callable[[Tensor], Tensor] | None = None  # of the sum
    scale: Tensor | None = None  # of the branch's output


def cut_into_steps(
    layers: Sequence[Layer], final_norm: Norm | Called | None, rows: Tensor | None
) -> list[list[Step]]:
    """A list for each layer. `rows` narrows the last attention, since the rest works row by row."""
    sublayers = [(index, one) for index, layer in enumerate(layers) for one in layer.sublayers]
    narrowed = -1
    if rows is not None:
        narrowed = max(i for i, (_, one) in enumerate(sublayers) if type(one.branch) is Attention)
    steps: list[list[Step]] = [[] for _ in layers]
    for i, (index, (branch, dropout, norm, norm_first, *options)) in enumerate(sublayers):
        after = sublayers[i + 1][1] if i + 1 < len(sublayers) else None
        following = after.branch if after is not None and after.norm_first == norm_first else None
        rest: Any = (rows if i == narrowed else None, *options)
        if not norm_first:
            steps[index].append(Step(branch, dropout, norm, False, following, *rest))
            continue
        if norm is not None and (i == 0 or not sublayers[i - 1][1].norm_first):
            steps[index].append(Step(None, 0.0, norm, True, branch))
        if after is None:
            steps[index].append(Step(branch, dropout, final_norm, False, None, *rest))
        else:
            borrowed = after.norm if after.norm_first else None
            steps[index].append(Step(branch, dropout, borrowed, after.norm_first, following, *rest))
    if final_norm is not None and not sublayers[-1][1].norm_first:
        steps[-1].append(Step(None, 0.0, final_norm))
    return steps


def draw_step_seeds(steps: Sequence[Step], device: torch.device) -> list[Seeds]:
    """All of them in one launch, or none if nothing is dropped."""
    for step in steps:
        if step.dropout or getattr(step.branch, "dropout", 0.0):
            seeds = draw_seeds(2 * len(steps), device, seed_generator()).view(-1, 1).unbind()
            return [seeds[2 * i : 2 * i + 2] for i in range(len(steps))]
    return [(None, None)] * len(steps)
