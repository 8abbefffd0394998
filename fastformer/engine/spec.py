"""What a model says of its stack. It names its weights, and holds none of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Weight(NamedTuple):
    """Where a weight is found. It is read anew for each call, so a replaced one is seen."""

    module: nn.Module
    name: str
    third: int | None = None  # of a vector that stacks the biases of Q, K and V

    def read(self) -> Tensor:
        tensor = getattr(self.module, self.name)
        return tensor if self.third is None else tensor.chunk(3)[self.third]


class Called(NamedTuple):
    """A part that is custom or has hooks, and is therefore called."""

    function: Callable[..., Tensor]
    module: nn.Module | None = None  # whose name `explain` shows, if `function` is not a module
    reason: str = ""  # what `explain` says, if it is more than that the part is custom


class Linear(NamedTuple):
    weight: Weight
    bias: Weight | None


class Adapter(NamedTuple):
    """LoRA's update of a Linear: `scale * up(down(dropout(x)))`."""

    down: Weight
    up: Weight
    scale: float
    dropout: float  # 0 outside training


class Adapted(NamedTuple):
    """A Linear with adapters. It is no `Linear`, so that no code can take it for one."""

    function: nn.Module  # the whole, for code that has to call it
    base: Linear
    adapters: tuple[Adapter, ...]


class Norm(NamedTuple):
    module: nn.Module
    weight: Weight | None
    bias: Weight | None
    eps: float
    rms: bool = False  # T5's norm: no mean, and a result in the weight's dtype, under autocast too
    offset: bool = False  # Gemma's RMSNorm, which multiplies by one plus its weight


Projection = Linear | Adapted | Called
Dropout = float | Called  # a rate is 0 outside training


class RelativePositions(NamedTuple):
    """DeBERTa's disentangled attention. The memory holds an embedding for each bucket of distance.

    Each layer projects those, and adds two terms to a score: the key times the position's query,
    and the query times the position's key. A projection that is None leaves its term out.
    """

    queries: Projection | None
    keys: Projection | None
    dropout: float  # of the embeddings


class Attention(NamedTuple):
    module: nn.Module
    inputs: tuple[Projection, ...]  # Q, K and V, or one Linear that stacks them
    out: Projection
    heads: int
    kv_heads: int
    head_dim: int
    dropout: float
    scale: float | None = None  # of the scores; by default, head_dim ** -0.5
    cross: bool = False  # whether keys and values come from the memory
    window: int | None = None  # how far from its query a key may lie
    rotary: int | None = None  # which of the layout's rotary tables turns Q and K
    head_norms: tuple[Norm, Norm] | None = None  # RMSNorms of Q's and K's heads, ahead of `rotary`
    relative: RelativePositions | None = None


class FeedForward(NamedTuple):
    """`down(dropout(activation(up(x))))`, where any `gate(x)` multiplies the activation."""

    up: Projection
    activation: str | Called
    down: Projection
    dropout: Dropout = 0.0
    gate: Projection | None = None
    holds_gate: bool = False  # whether the second half of `up` is the gate
    down_dtype: torch.dtype | None = None  # what the input of `down` is cast to, as in T5


# A called branch is given the input and the `Context`.
Branch = Attention | FeedForward | Called


class Sublayer(NamedTuple):
    """`norm(x + dropout(branch(x)))`, or with `norm_first`, `x + dropout(branch(norm(x)))`."""

    branch: Branch
    dropout: Dropout
    norm: Norm | Called | None
    norm_first: bool = False
    clamp: Callable[[Tensor], Tensor] | None = None  # keeps a float16 sum finite
    scale: Weight | None = None  # multiplies each column of the branch's output
    branch_norm: Norm | Called | None = None  # of the branch's output, ahead of the residual add


class Layer(NamedTuple):
    sublayers: tuple[Sublayer, ...]
    padded_reason: str | None = None  # why it needs padded tensors, if it does
    called: Called | None = None  # what runs in place of the sublayers, given the `Context` too
    checkpoint: Callable[..., Tensor] | None = None  # as `torch.utils.checkpoint.checkpoint`
    epilogue: Called | None = None  # follows the layer. It is given the `Context`, and may unpack.


class PositionBias(NamedTuple):
    """What every self-attention of a stack adds to its scores, by key less query."""

    table: Weight  # (buckets, heads)
    # Gives the bucket of each distance from -reach to reach. Those beyond are like the ends.
    buckets: Callable[[], Tensor]


class StackSpec(NamedTuple):
    layers: tuple[Layer, ...]
    norm: Norm | Called | None  # after the last layer
    dropout: Dropout  # after that norm
    position_bias: PositionBias | None
    # What follows from all the parts, and is needed before a batch is laid out:
    padded_reason: str | None  # why it cannot run on packed tokens, if it cannot
    drops: bool  # whether any of its own dropout is active
    calls_dropout: bool  # whether a called part drops. Its masks follow the rows.
    narrowest_window: int | None
    is_disentangled: bool = False  # whether any attention has `relative` positions


def input_projections(branch: Attention | FeedForward) -> tuple[Projection, ...]:
    if isinstance(branch, Attention):
        return branch.inputs
    return (branch.up,) if branch.gate is None else (branch.up, branch.gate)


def attentions(layer: Layer) -> list[Attention]:
    return [one.branch for one in layer.sublayers if isinstance(one.branch, Attention)]
