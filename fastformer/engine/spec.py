"""A stack as plain data. It is made anew for each call, so it is never out of date."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.layer_norm import Norm


class Called(NamedTuple):
    """A part that is custom or has hooks, and is therefore called."""

    module: Callable[..., Tensor]


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


Projection = Linear | Called
Dropout = float | Called  # a rate is 0 outside training


class Attention(NamedTuple):
    module: nn.Module  # whose name `explain` shows
    inputs: tuple[Projection, ...]  # Q, K and V, or one Linear that stacks them
    out: Projection
    heads: int
    dropout: float
    scale: float | None = None  # of the scores; by default, head_dim ** -0.5
    cross: bool = False  # whether keys and values come from the memory


class FeedForward(NamedTuple):
    """`out(dropout(activation(up(x))))`."""

    module: nn.Module
    up: Projection
    activation: str | Called
    dropout: Dropout
    out: Projection


# A called branch takes the input and the `Context`.
Branch = Attention | FeedForward | Called


class Sublayer(NamedTuple):
    """`norm(x + dropout(branch(x)))`, or with `norm_first`, `x + dropout(branch(norm(x)))`."""

    branch: Branch
    dropout: Dropout
    norm: Norm | Called
    norm_first: bool


class Operands(NamedTuple):
    """What all the tensors of a layer share, if the kernels can run it whole."""

    device: torch.device
    dtype: torch.dtype
    width: int


class Layer(NamedTuple):
    sublayers: tuple[Sublayer, ...]
    operands: Operands | None = None
    padded_reason: str | None = None  # why it needs padded tensors, if it does
    call: Callable[[Tensor, Any], Tensor] | None = None  # what runs it, if it must be called
    checkpoint: Callable[..., Tensor] | None = None
    module: nn.Module | None = None  # of a called layer, whose name `explain` shows


class StackSpec(NamedTuple):
    module: nn.Module
    layers: tuple[Layer, ...]
    norm: Norm | Called | None = None  # after the last layer
    padded_reason: str | None = None  # why it cannot run on packed tokens, if it cannot


def input_projections(branch: Attention | FeedForward) -> tuple[Any, ...]:
    return branch.inputs if isinstance(branch, Attention) else (branch.up,)


def parts_of(sublayers: Iterable[Sublayer]) -> list[object]:
    parts: list[object] = []
    for branch, dropout, norm, _ in sublayers:
        parts += [branch, *branch, *getattr(branch, "inputs", ()), dropout, norm]
    return parts


def called_parts(spec: StackSpec) -> list[Callable[..., Tensor]]:
    parts = parts_of(sublayer for layer in spec.layers for sublayer in layer.sublayers)
    return [part.module for part in (*parts, spec.norm) if isinstance(part, Called)]
