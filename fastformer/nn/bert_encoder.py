"""BERT's layers as sublayers, for any modules that are laid out like those of transformers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops import routing
from ..ops.attention import Visibility
from ..ops.host import upload
from .attention import attend_heads, project_separately
from .children import linear_parameters
from .masks import Masks
from .packing import Packing, plan_packing, run_packed
from .sublayers import Branch, Sublayer, feed_forward, project_out, run


class BertLayer(NamedTuple):
    """The children of one post-norm layer."""

    attention: nn.Module  # the owner of the projections, whose mode decides on their dropout
    projections: tuple[nn.Module, nn.Module, nn.Module]
    heads: int
    attention_dropout: float
    out: nn.Module
    dropout1: nn.Module | None
    norm1: nn.Module
    linear1: nn.Module
    activation: Callable[[Tensor], Tensor]
    linear2: nn.Module
    dropout2: nn.Module
    norm2: nn.Module
    checkpoint: Callable[..., Tensor] | None = None


def bert_layer(layer: Any, activation: Any, checkpoint: Any = None) -> BertLayer:
    own, first, second = layer.attention.self, layer.attention.output, layer.output
    return BertLayer(
        own, (own.query, own.key, own.value), own.num_attention_heads, own.dropout.p,
        first.dense, first.dropout, first.LayerNorm,
        layer.intermediate.dense, activation, second.dense, second.dropout, second.LayerNorm,
        checkpoint,
    )  # fmt: skip


def _attention(owner: nn.Module, layer: BertLayer, masks: Masks, x: Tensor, seed: Any) -> Branch:
    p = layer.attention_dropout if owner.training else 0.0
    projections = project_separately(layer.projections, x, x, x)
    return project_out(layer.out, attend_heads(projections, masks, layer.heads, 0, p, seed))


def _sublayers(layer: BertLayer, masks: Masks) -> list[Sublayer]:
    attention = partial(_attention, layer.attention, layer, masks)
    mix = partial(feed_forward, layer.linear1, layer.activation, None, layer.linear2)
    linear_input = all(map(linear_parameters, layer.projections))
    return [
        Sublayer(attention, layer.dropout1, layer.norm1, False, linear_input),
        Sublayer(mix, layer.dropout2, layer.norm2, False, bool(linear_parameters(layer.linear1))),
    ]


def _run(
    layers: Sequence[BertLayer],
    x: Tensor,
    masks: Masks,
    training: bool,
    states: list[Tensor] | None,
) -> Tensor:
    if states is None and not any(layer.checkpoint for layer in layers):
        return run([one for layer in layers for one in _sublayers(layer, masks)], x, training)
    for layer in layers:
        step = partial(run, _sublayers(layer, masks), training=training)
        # A map recorded inside a checkpoint would be recorded again by its backward.
        x = layer.checkpoint(step, x) if layer.checkpoint and masks.maps is None else step(x)
        if states is not None:
            states.append(x)
    return x


class Tokens(NamedTuple):
    """Which positions of a batch are real, and which must be computed all the same."""

    real: Tensor | None  # boolean (batch, length); None if all are
    needed: Tensor | None = None
    skip: bool = False  # whether the rest come out as zeros
    obstacle: str | None = None  # why they cannot be left out; else both masks are on the CPU
    causal: bool = False


class Encoded(NamedTuple):
    """`last` is packed if `plan` is set."""

    last: Tensor
    plan: Packing | None
    states: tuple[Tensor, ...] | None
    maps: tuple[Tensor, ...] | None

    def padded(self) -> Tensor:
        return self.last if self.plan is None else self.plan.unpack(self.last)


def encode(
    owner: nn.Module,
    layers: Sequence[BertLayer],
    x: Tensor,
    tokens: Tokens,
    want_states: bool = False,
    want_maps: bool = False,
    before: tuple[nn.Module, ...] = (),
) -> Encoded:
    """Run the layers on (batch, length, width) embeddings, after the modules `before`."""
    real, needed, skip, reason, causal = tokens
    states: list[Tensor] | None = [] if want_states else None
    maps: list[Tensor] | None = [] if want_maps else None

    def stack(x: Tensor, masks: Masks) -> Tensor:
        for module in before:
            x = module(x)
        if states is not None:
            states.append(x)
        return _run(layers, x, masks, owner.training, states)

    reason = reason or ("the attention weights were asked for" if want_maps else None)
    if skip and reason is None:
        real = torch.ones(x.shape[:2], dtype=torch.bool, device="cpu") if real is None else real
        plan = plan_packing(real, x.device, needed=needed)
        # A graph returns one tensor, and would replay a checkpoint's recomputation for nothing.
        fixed = states is None and not any(layer.checkpoint for layer in layers)
        last = run_packed(
            (owner, *before),
            causal if fixed else None,
            lambda x, own: stack(x, own.seeing(own, causal)),
            [x],
            [plan],
        )
        return Encoded(last, plan, states and tuple(map(plan.unpack, states)), None)

    if skip:
        routing.note("packing", "padded", reason or "")
    real = None if real is None else upload(real, x.device)
    last = stack(x, Masks(Visibility(None, None if real is None else ~real, causal), maps=maps))
    if skip and real is not None:
        unread = ~(real if needed is None else real | upload(needed, x.device))
        last = last.masked_fill(unread[..., None], 0)
        states = states and [state.masked_fill(unread[..., None], 0) for state in states]
    return Encoded(last, None, states and tuple(states), maps and tuple(maps))
