"""Pre-norm layers and stacks around any sublayers, with the classic tutorial's signatures.

The dropout, residual add and norm between two sublayers are one kernel, whatever the sublayers are.
Masks reach a sublayer of the user's exactly as they were given.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..compat import FSDP_HOOKS, has_hooks
from ..engine import fusable
from ..engine.context import Context, Memory
from ..engine.fusable import is_fusable
from ..engine.layout import Layout
from ..engine.run import run_alone, run_layer, run_stack
from ..engine.spec import Branch, Called, Layer, StackSpec, Sublayer, attentions
from ..engine.stack import prepare
from ..nn.normalization import LayerNorm
from .parts import MultiHeadedAttention, PositionwiseFeedForward, classic_layout

Attention = Callable[[Tensor, Tensor, Tensor, Any], Tensor]
Function = Callable[[Tensor], Tensor]
Masks = tuple[Tensor | None, Tensor | None]  # of self-attention, and of cross-attention
_UNMASKED = Layout(0, 0)  # for a layer whose attentions are all called, and read their own masks


class SublayerConnection(nn.Module):
    """`x + dropout(sublayer(norm(x)))`."""

    def __init__(self, size: int, dropout: float) -> None:
        super().__init__()
        self.norm = LayerNorm(size)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, sublayer: Function) -> Tensor:
        def describe(connection: SublayerConnection) -> Layer:
            return fusable.layer(_connected(connection, Called(_call_given_sublayer)))

        return run_layer(self, describe, x, Context(_UNMASKED, arguments=(sublayer,)))


def _call_given_sublayer(x: Tensor, context: Context) -> Tensor:
    return context.arguments[0](x)  # type: ignore[operator]


def _connected(connection: SublayerConnection, branch: Branch) -> Sublayer:
    dropout, norm = fusable.dropout(connection.dropout), fusable.norm(connection.norm)
    return Sublayer(branch, dropout, norm, norm_first=True)


def _call_attention(attention: Attention, cross: bool, x: Tensor, context: Context) -> Tensor:
    """The context's arguments are the masks of self-attention and of cross-attention."""
    source = context.source(x, cross)
    # Dynamo in torch 2.11 cannot index a tuple with a bool.
    return attention(x, source, source, context.arguments[1 if cross else 0])


def _attention(attention: Attention, cross: bool) -> Branch:
    if isinstance(attention, MultiHeadedAttention) and is_fusable(attention, MultiHeadedAttention):
        return attention._describe(cross)
    module = attention if isinstance(attention, nn.Module) else None
    return Called(partial(_call_attention, attention, cross), module)


def _feed_forward(mix: Function) -> Branch:
    """One of the user's may mix positions, as a convolution does."""
    if isinstance(mix, PositionwiseFeedForward) and is_fusable(mix, PositionwiseFeedForward):
        return mix._describe()
    return Called(lambda x, context: mix(x), mix if isinstance(mix, nn.Module) else None)


def _connections(layer: "EncoderLayer | DecoderLayer") -> list[SublayerConnection]:
    """Empty if one of them has to be called."""
    own = [one for one in layer.sublayer if isinstance(one, SublayerConnection)]
    whole = len(own) == len(layer.sublayer)
    return own if whole and all(is_fusable(one, SublayerConnection) for one in own) else []


def _describe_layer(layer: "EncoderLayer | DecoderLayer") -> Layer:
    branches = [_attention(layer.self_attn, False)]
    if isinstance(layer, DecoderLayer):
        branches.append(_attention(layer.src_attn, True))
    branches.append(_feed_forward(layer.feed_forward))
    return fusable.layer(*[_connected(*pair) for pair in zip(_connections(layer), branches)])


def _context(spec: StackSpec, x: Tensor, memory: Tensor | None, masks: Masks) -> Context:
    """A mask is read only if one of our attentions needs it. The user's may take anything."""
    kinds = [part.cross for layer in spec.layers for part in attentions(layer)]
    own, source = classic_layout(masks[0], x, x) if False in kinds else _UNMASKED, _UNMASKED
    if memory is not None and True in kinds:
        memory = memory.expand(x.shape[0], -1, -1) if memory.shape[:-2] == (1,) else memory
        source = classic_layout(masks[1], x, memory)
    return Context(own, None if memory is None else Memory(memory, source), arguments=masks)


def _run_alone(
    layer: "EncoderLayer | DecoderLayer", x: Tensor, memory: Tensor | None, masks: Masks
) -> Tensor:
    if not _connections(layer):
        x = layer.sublayer[0](x, lambda x: layer.self_attn(x, x, x, masks[0]))
        if isinstance(layer, DecoderLayer) and memory is not None:
            x = layer.sublayer[1](x, lambda x: layer.src_attn(x, memory, memory, masks[1]))
        return layer.sublayer[-1](x, layer.feed_forward)
    given = masks[1] if isinstance(layer, DecoderLayer) else masks[0]
    if isinstance(given, Context):  # from `hooked_layer`
        return run_layer(layer, _describe_layer, x, given, memory)
    stack = prepare(layer, lambda module: fusable.stack([_describe_layer(module)]))
    return run_alone(stack, x, _context(stack.spec, x, memory, masks))


class EncoderLayer(nn.Module):
    """Two sublayers, called as `self_attn(x, x, x, mask)` and `feed_forward(x)`."""

    def __init__(
        self, size: int, self_attn: Attention, feed_forward: Function, dropout: float
    ) -> None:
        super().__init__()
        self.size, self.self_attn, self.feed_forward = size, self_attn, feed_forward
        self.sublayer = nn.ModuleList(SublayerConnection(size, dropout) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return _run_alone(self, x, None, (mask, None))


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
        return _run_alone(self, x, memory, (tgt_mask, src_mask))


def _call_layer(layer: nn.Module, x: Tensor, context: Context) -> Tensor:
    mask, src_mask = context.arguments
    return layer(x, mask) if context.memory is None else layer(x, context.memory.x, src_mask, mask)


def _layer(layer: nn.Module) -> Layer:
    ours = fusable.has_forward_of(layer, EncoderLayer, DecoderLayer)
    if isinstance(layer, EncoderLayer | DecoderLayer) and ours and _connections(layer):
        described = _describe_layer(layer)
        if not has_hooks(layer):
            return described
        if described.padded_reason is None and not has_hooks(layer, FSDP_HOOKS):
            return fusable.hooked_layer(layer, described)
    return fusable.called_layer(layer, partial(_call_layer, layer))


def describe_stack(stack: "_Stack") -> StackSpec:
    norm = None if stack.norm is None else fusable.norm(stack.norm)
    return fusable.stack([_layer(one) for one in stack.layers], norm)


class _Stack(nn.Module):
    def __init__(self, layer: nn.Module, N: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(N))
        self.norm = LayerNorm(layer.size)  # type: ignore[arg-type]

    def _run(self, x: Tensor, memory: Tensor | None, masks: Masks) -> Tensor:
        stack = prepare(self, describe_stack)
        context = _context(stack.spec, x, memory, masks)
        return run_stack(stack, x, context.layout, memory=context.memory, arguments=masks)


class Encoder(_Stack):
    """`N` copies of a layer, and a final norm."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._run(x, None, (mask, None))


class Decoder(_Stack):
    """`N` copies of a layer, and a final norm."""

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
    ) -> Tensor:
        return self._run(x, memory, (tgt_mask, src_mask))
