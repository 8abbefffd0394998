"""Pre-norm layers and stacks around any sublayers, with the classic tutorial's signatures.

The dropout, residual add and norm between two sublayers are one kernel, whatever the sublayers are.
Masks reach a sublayer of the user's exactly as they were given.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..nn.children import plain
from ..nn.normalization import LayerNorm
from ..nn.stacks import run_layers
from ..nn.sublayers import Branch, Sublayer, run
from .parts import MultiHeadedAttention, PositionwiseFeedForward, classic_masks

Attention = Callable[[Tensor, Tensor, Tensor, Any], Tensor]
Function = Callable[[Tensor], Tensor]
BranchFunction = Callable[[Tensor, Tensor | None], Branch]


class SublayerConnection(nn.Module):
    """`x + dropout(sublayer(norm(x)))`."""

    def __init__(self, size: int, dropout: float) -> None:
        super().__init__()
        self.norm = LayerNorm(size)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, sublayer: Function) -> Tensor:
        own = Sublayer(lambda hidden, seed: Branch(sublayer(hidden)), self.dropout, self.norm, True)
        return run([own], x, self.training)


def _attention(attention: Any, memory: Tensor | None, mask: Any) -> BranchFunction:
    def branch(x: Tensor, seed: Tensor | None) -> Branch:
        source = x if memory is None else memory
        if plain(attention, MultiHeadedAttention):
            return attention._branch(memory, classic_masks(mask, x, source), x, seed)
        return Branch(attention(x, source, source, mask))

    return branch


def _feed_forward(function: Any) -> BranchFunction:
    if plain(function, PositionwiseFeedForward):
        return function._branch
    return lambda x, seed: Branch(function(x))


def _connected(layer: Any, branches: list[BranchFunction]) -> list[Sublayer] | None:
    """None if a connection has to be called."""
    if not all(plain(connection, SublayerConnection) for connection in layer.sublayer):
        return None
    return [Sublayer(b, c.dropout, c.norm, True) for b, c in zip(branches, layer.sublayer)]


def _total(branch: BranchFunction, x: Tensor) -> Tensor:
    return branch(x, None).total()


def _apply(layer: Any, x: Tensor, branches: list[BranchFunction]) -> Tensor:
    if (sublayers := _connected(layer, branches)) is not None:
        return run(sublayers, x, layer.training)
    for connection, branch in zip(layer.sublayer, branches):
        x = connection(x, partial(_total, branch))
    return x


class EncoderLayer(nn.Module):
    """Two sublayers, called as `self_attn(x, x, x, mask)` and `feed_forward(x)`."""

    def __init__(
        self, size: int, self_attn: Attention, feed_forward: Function, dropout: float
    ) -> None:
        super().__init__()
        self.size, self.self_attn, self.feed_forward = size, self_attn, feed_forward
        self.sublayer = nn.ModuleList(SublayerConnection(size, dropout) for _ in range(2))

    def _branches(self, mask: Any) -> list[BranchFunction]:
        return [_attention(self.self_attn, None, mask), _feed_forward(self.feed_forward)]

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return _apply(self, x, self._branches(mask))


class DecoderLayer(nn.Module):
    """Self-attention, then `src_attn(x, memory, memory, src_mask)`, then feed-forward."""

    def __init__(
        self,
        size: int,
        self_attn: Attention,
        src_attn: Attention,
        feed_forward: Function,
        dropout: float,
    ) -> None:
        super().__init__()
        self.size, self.self_attn, self.src_attn = size, self_attn, src_attn
        self.feed_forward = feed_forward
        self.sublayer = nn.ModuleList(SublayerConnection(size, dropout) for _ in range(3))

    def _branches(self, memory: Tensor, src_mask: Any, tgt_mask: Any) -> list[BranchFunction]:
        return [
            _attention(self.self_attn, None, tgt_mask),
            _attention(self.src_attn, memory, src_mask),
            _feed_forward(self.feed_forward),
        ]

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
    ) -> Tensor:
        return _apply(self, x, self._branches(memory, src_mask, tgt_mask))


def layer_sublayers(layer: Any, *context: Any) -> list[Sublayer] | None:
    """None if the layer has to be called."""
    if not plain(layer, EncoderLayer, DecoderLayer):
        return None
    return _connected(layer, layer._branches(*context))


class _Stack(nn.Module):
    def __init__(self, layer: Any, N: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(N))
        self.norm = LayerNorm(layer.size)

    def _run(self, x: Tensor, *context: Any) -> Tensor:
        return run_layers(
            self, x, lambda layer: layer_sublayers(layer, *context), lambda f, x: f(x, *context)
        )


class Encoder(_Stack):
    """`N` copies of a layer, and a final norm."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._run(x, mask)


class Decoder(_Stack):
    """`N` copies of a layer, and a final norm."""

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
    ) -> Tensor:
        return self._run(x, memory, src_mask, tgt_mask)


def padded_only(stack: Any) -> str | None:
    """Why the stack must see padded tensors and the tutorial's masks, if it must."""
    for layer in stack.layers:
        if not (
            plain(layer, EncoderLayer, DecoderLayer)
            and all(plain(connection, SublayerConnection) for connection in layer.sublayer)
            and plain(layer.self_attn, MultiHeadedAttention)
            and plain(getattr(layer, "src_attn", layer.self_attn), MultiHeadedAttention)
            # A feed-forward of the user's may mix positions, as a convolution does.
            and plain(layer.feed_forward, PositionwiseFeedForward)
        ):
            return "a layer or sublayer is custom or has hooks, and expects padded tensors"
    return None
