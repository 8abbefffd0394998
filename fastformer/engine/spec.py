"""A stack as plain data. It is made anew for each call, so it is never out of date."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.cpu_products import Product
from ..ops.layer_norm import Norm


class Called(NamedTuple):
    """A part that is custom or has hooks, and is therefore called."""

    module: Callable[..., Tensor]


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


Projection = Linear | Called | Product
Dropout = float | Called  # a rate is 0 outside training


class Attention(NamedTuple):
    module: nn.Module  # whose name `explain` shows
    inputs: tuple[Projection, ...]  # Q, K and V, or one Linear that stacks them
    out: Projection
    heads: int
    dropout: float
    scale: float | None = None  # of the scores; by default, head_dim ** -0.5
    cross: bool = False  # whether keys and values come from the memory
    window: int | None = None  # how far from its query a key may lie
    rotation: int | None = None  # which of the layout's `angles` turn Q and K; needs one Linear


class FeedForward(NamedTuple):
    """`out(dropout(activation(up(x))))`, where any `gate(x)` multiplies the activation."""

    module: nn.Module
    up: Projection
    activation: str | Called
    dropout: Dropout
    out: Projection
    gate: Projection | None = None
    out_dtype: torch.dtype | None = None  # what the input of `out` is cast to, as in T5
    holds_gate: bool = False  # whether the second half of `up` is the gate

    @property
    def gated(self) -> bool:
        return self.holds_gate or self.gate is not None


# A called branch takes the input and the `Context`.
Branch = Attention | FeedForward | Called


class Sublayer(NamedTuple):
    """`norm(x + dropout(branch(x)))`, or with `norm_first`, `x + dropout(branch(norm(x)))`."""

    branch: Branch
    dropout: Dropout
    norm: Norm | Called | None
    norm_first: bool
    clamp: Callable[[Tensor], Tensor] | None = None  # keeps a float16 sum finite
    scale: Tensor | None = None  # multiplies each column of the branch's output


class Operands(NamedTuple):
    """What all the tensors of a layer share, if the kernels or `frozen_cpu` can run it whole."""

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


class Constant:
    """A tensor that never changes or moves, so that a graph may hold its address."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class PositionBias(NamedTuple):
    """What every self-attention of a stack adds to its scores, by key less query."""

    table: Tensor  # (buckets, heads)
    buckets: Constant  # of the distances from -reach to reach; those beyond are like the ends

    def by_distance(self) -> Tensor:
        """As `Visibility.distances`."""
        values = F.embedding(self.buckets.tensor, self.table).T.contiguous()
        return values.to(torch.promote_types(values.dtype, torch.float32))


class StackSpec(NamedTuple):
    module: nn.Module
    layers: tuple[Layer, ...]
    norm: Norm | Called | None = None  # after the last layer
    padded_reason: str | None = None  # why it cannot run on packed tokens, if it cannot
    position_bias: PositionBias | None = None
    drops_layers: bool = False  # whether `layers` is a random choice, made anew for each call
    laid_out: bool = False  # whether its Linears are a frozen model's copies already
    autocast: torch.dtype | None = None  # that a frozen stack runs under, on a GPU


def input_projections(branch: Attention | FeedForward) -> tuple[Any, ...]:
    if isinstance(branch, Attention):
        return branch.inputs
    return (branch.up,) if branch.gate is None else (branch.up, branch.gate)


def parts_of(sublayers: Iterable[Sublayer]) -> list[object]:
    parts: list[object] = []
    for branch, dropout, norm, _, _, _ in sublayers:
        parts += [branch, *branch, *getattr(branch, "inputs", ()), dropout, norm]
    return parts


def called_parts(spec: StackSpec) -> list[Callable[..., Tensor]]:
    parts = parts_of(sublayer for layer in spec.layers for sublayer in layer.sublayers)
    return [part.module for part in (*parts, spec.norm) if isinstance(part, Called)]
