"""Pre-norm layers and stacks around any sublayers, with the classic tutorial's signatures.

The dropout, residual add and norm between two sublayers are one kernel, whatever the sublayers are.
Masks reach a sublayer of the user's exactly as they were given.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..compat import FSDP_HOOKS, has_hooks
from ..engine import fusable, spec
from ..engine.context import Context, Memory
from ..engine.fusable import is_fusable
from ..engine.layout import Layout
from ..engine.run import hooked_layer, run_layer, run_stack
from ..engine.spec import Branch, Called, Layer, StackSpec, Sublayer
from ..nn.normalization import LayerNorm
from .parts import MultiHeadedAttention, PositionwiseFeedForward, classic_layout

Attention = Callable[[Tensor, Tensor, Tensor, Any], Tensor]
Function = Callable[[Tensor], Tensor]
_UNMASKED = Layout(0, 0)  # for a layer whose attentions are all called, and read their own masks


class SublayerConnection(nn.Module):
    """`x + dropout(sublayer(norm(x)))`."""

    def __init__(self, size: int, dropout: float) -> None:
        super().__init__()
        self.norm = LayerNorm(size)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, sublayer: Function) -> Tensor:
        own = _connected(self, Called(lambda x, context: sublayer(x)))
        return run_layer(fusable.layer(own), x, Context(_UNMASKED))


def _connected(connection: Any, branch: Branch) -> Sublayer:
    return Sublayer(
        branch, fusable.dropout(connection.dropout), fusable.norm(connection.norm), True
    )


def _attention(attention: Any, mask: Any, cross: bool) -> Branch:
    if is_fusable(attention, MultiHeadedAttention):
        return attention._describe(cross)
    return Called(lambda x, context: attention(x, *[context.source(x, cross)] * 2, mask))


def _describe_layer(layer: Any, mask: Any = None, src_mask: Any = None) -> Layer | None:
    """None if a connection has to be called. The masks are for attentions that have to be."""
    if not all(is_fusable(connection, SublayerConnection) for connection in layer.sublayer):
        return None
    branches, mix = [_attention(layer.self_attn, mask, False)], layer.feed_forward
    if isinstance(layer, DecoderLayer):
        branches.append(_attention(layer.src_attn, src_mask, True))
    # A feed-forward of the user's may mix positions, as a convolution does.
    fused = is_fusable(mix, PositionwiseFeedForward)
    branches.append(mix._describe() if fused else Called(lambda x, context: mix(x)))
    return fusable.layer(*[_connected(c, branch) for c, branch in zip(layer.sublayer, branches)])


def _context(layers: Sequence[Layer], x: Tensor, mask: Any, memory: Any, src_mask: Any) -> Context:
    """A mask is read only if one of our attentions needs it. The user's may take anything."""
    branches = [sublayer.branch for layer in layers for sublayer in layer.sublayers]
    kinds = [branch.cross for branch in branches if isinstance(branch, spec.Attention)]
    own = classic_layout(mask, x, x) if False in kinds else _UNMASKED
    if True not in kinds:
        return Context(own, None if memory is None else Memory(memory, _UNMASKED))
    memory = memory.expand(x.shape[0], -1, -1) if memory.shape[:-2] == (1,) else memory
    return Context(own, Memory(memory, classic_layout(src_mask, x, memory)))


def _run_alone(
    layer: Any, x: Tensor, mask: Any, memory: Any = None, src_mask: Any = None
) -> Tensor:
    described = _describe_layer(layer, mask, src_mask)
    if described is None:
        x = layer.sublayer[0](x, lambda x: layer.self_attn(x, x, x, mask))
        if isinstance(layer, DecoderLayer):
            x = layer.sublayer[1](x, lambda x: layer.src_attn(x, memory, memory, src_mask))
        return layer.sublayer[-1](x, layer.feed_forward)
    given = src_mask if isinstance(layer, DecoderLayer) else mask
    if isinstance(given, Context):  # from `hooked_layer`
        return run_layer(described, x, given, memory)
    return run_layer(described, x, _context([described], x, mask, memory, src_mask))


class EncoderLayer(nn.Module):
    """Two sublayers, called as `self_attn(x, x, x, mask)` and `feed_forward(x)`."""

    def __init__(
        self, size: int, self_attn: Attention, feed_forward: Function, dropout: float
    ) -> None:
        super().__init__()
        self.size, self.self_attn, self.feed_forward = size, self_attn, feed_forward
        self.sublayer = nn.ModuleList(SublayerConnection(size, dropout) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return _run_alone(self, x, mask)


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

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
    ) -> Tensor:
        return _run_alone(self, x, tgt_mask, memory, src_mask)


def _call_layer(layer: Any, mask: Any, src_mask: Any, x: Tensor, context: Context) -> Tensor:
    return layer(x, mask) if context.memory is None else layer(x, context.memory.x, src_mask, mask)


def _layer(layer: Any, mask: Any, src_mask: Any) -> Layer:
    ours = fusable.has_forward_of(layer, EncoderLayer, DecoderLayer)
    if ours and not has_hooks(layer, FSDP_HOOKS):
        described = _describe_layer(layer, mask, src_mask)
        if described is not None and not has_hooks(layer):
            return described
        if described is not None and described.padded_reason is None:
            return hooked_layer(layer, described)
    return fusable.called_layer(layer, partial(_call_layer, layer, mask, src_mask))


def describe_stack(stack: Any, mask: Any = None, src_mask: Any = None) -> StackSpec:
    return fusable.stack(stack, [_layer(one, mask, src_mask) for one in stack.layers], stack.norm)


class _Stack(nn.Module):
    def __init__(self, layer: Any, N: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(N))
        self.norm = LayerNorm(layer.size)

    def _run(self, x: Tensor, mask: Any, memory: Any = None, src_mask: Any = None) -> Tensor:
        described = describe_stack(self, mask, src_mask)
        context = _context(described.layers, x, mask, memory, src_mask)
        return run_stack(described, x, context.layout, memory=context.memory)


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
        return self._run(x, tgt_mask, memory, src_mask)
