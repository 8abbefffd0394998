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
from .packing import Packing, graphing, plan_packing, run_packed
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


def _heads(owner: nn.Module, layer: BertLayer, masks: Masks, x: Tensor, seed: Any) -> Tensor:
    p = layer.attention_dropout if owner.training else 0.0
    return attend_heads(
        project_separately(layer.projections, x, x, x), masks, layer.heads, 0, p, seed
    )


def _attention(layer: BertLayer, masks: Masks, x: Tensor, seed: Any) -> Branch:
    return project_out(layer.out, _heads(layer.attention, layer, masks, x, seed))


def _sublayers(layer: BertLayer, masks: Masks) -> list[Sublayer]:
    attention = partial(_attention, layer, masks)
    mix = partial(feed_forward, layer.linear1, layer.activation, None, layer.linear2)
    plain = [linear_parameters(one) is not None for one in (*layer.projections, layer.linear1)]
    return [
        Sublayer(attention, layer.dropout1, layer.norm1, False, all(plain[:3])),
        Sublayer(mix, layer.dropout2, layer.norm2, False, plain[3]),
    ]


def run_layer(layer: BertLayer, x: Tensor, masks: Masks) -> Tensor:
    return run(_sublayers(layer, masks), x, layer.attention.training)


def _run_rows(layer: Any, x: Tensor, masks: Masks, rows: Tensor) -> Tensor:
    """`run_layer(...)[rows]`. After the attention, three quarters of a layer is done row by row."""
    attended = project_out(layer.out, _heads(layer.attention, layer, masks, x, None)[rows])
    first, second = _sublayers(layer, masks)
    return run(
        [first._replace(branch=lambda *_: attended), second], x[rows], layer.attention.training
    )


# A layer that has hooks or a wrapper stands as itself, and is called as `layer(x, masks)`.
Layers = Sequence[BertLayer | nn.Module]


def _separate(layers: Layers) -> bool:
    return any(isinstance(layer, nn.Module) or layer.checkpoint for layer in layers)


def _run(
    layers: Any, x: Tensor, masks: Masks, training: bool, states: list[Tensor] | None
) -> Tensor:
    if states is None and not _separate(layers):
        return run([one for layer in layers for one in _sublayers(layer, masks)], x, training)
    for layer in layers:
        if isinstance(layer, nn.Module):
            x = layer(x, masks)
        # A map recorded inside a checkpoint would be recorded again by its backward.
        elif layer.checkpoint and masks.maps is None:
            x = layer.checkpoint(partial(run_layer, layer, masks=masks), x)
        else:
            x = run_layer(layer, x, masks)
        if states is not None:
            states.append(x)
    return x


class Tokens(NamedTuple):
    """Which positions of a batch are real, and which must be computed all the same."""

    real: Tensor | None  # boolean (batch, length); None if all are
    needed: Tensor | None = None  # padding that someone reads
    pooled: bool = False  # whether a pooler needs position 0, which no one else then sees
    skip: bool = False  # whether the rest come out as zeros
    obstacle: str | None = None  # why they cannot be left out; else both masks are on the CPU
    causal: bool = False
    only_first: bool = False  # whether position 0 is all that anyone reads of the last layer


class Encoded(NamedTuple):
    """`last` is packed if `plan` is set."""

    last: Tensor
    plan: Packing | None
    unread: Tensor | None  # (batch, length, 1): what was computed and is shown as zeros
    states: tuple[Tensor, ...] | None = None
    maps: tuple[Tensor, ...] | None = None

    def shown(self, x: Tensor) -> Tensor:
        """Rows laid out like `last`, as the caller gets them."""
        x = x if self.plan is None else self.plan.unpack(x)
        return x if self.unread is None else x.masked_fill(self.unread, 0)

    def first(self) -> Tensor:
        """Position 0 of each sentence, as (batch, 1, width)."""
        if self.plan is None:
            return self.last[:, :1]
        return self.last.index_select(0, self.plan.starts[:-1])[:, None]


def encode(
    owner: nn.Module,
    layers: Layers,
    x: Tensor,
    tokens: Tokens,
    want_states: bool = False,
    want_maps: bool = False,
    before: tuple[nn.Module, ...] = (),
) -> Encoded:
    """Run the layers on (batch, length, width) embeddings, after the modules `before`."""
    real, needed, pooled, skip, reason, causal, only_first = tokens
    states: list[Tensor] | None = [] if want_states else None
    maps: list[Tensor] | None = [] if want_maps else None
    read = real if real is None or needed is None else real | needed

    def stack(x: Tensor, masks: Masks) -> Tensor:
        for module in before:
            x = module(x)
        if states is not None:
            states.append(x)
        return _run(layers, x, masks, owner.training, states)

    def packed(x: Tensor, own: Packing) -> Tensor:
        return stack(x, own.seeing(own, causal))

    if want_maps:
        reason = "the attention weights were asked for"
    elif any(isinstance(layer, nn.Module) for layer in layers):
        reason = "a layer has hooks or a wrapper, and expects padded tensors"
    if skip and reason is None:
        if real is None or read is None:
            real = read = torch.ones(x.shape[:2], dtype=torch.bool, device="cpu")
        only_pooled = pooled and not read[:, 0].all()
        kept = (
            read.index_fill(1, read.new_zeros(1, dtype=torch.int64), True) if only_pooled else read
        )
        plan = plan_packing(real, x.device, needed=kept)
        # A graph returns one tensor, and would replay a checkpoint's recomputation for nothing.
        variant = None if states is not None or _separate(layers) else causal
        if only_first and variant is not None and not before and not graphing():
            routing.note("packing", "packed")
            masks, firsts = plan.seeing(plan, causal), plan.starts[:-1]
            x = _run(layers[:-1], plan.pack(x), masks, owner.training, None)
            starts = torch.arange(len(plan.starts), dtype=torch.int32, device=x.device)
            plan = plan._replace(rows=plan.rows[firsts], starts=starts)
            return Encoded(_run_rows(layers[-1], x, masks, firsts), plan, None)
        last = run_packed((owner, *before), variant, packed, [x], [plan])
        encoded = Encoded(last, plan, upload(~read[..., None], x.device) if only_pooled else None)
    else:
        if skip:
            routing.note("packing", "padded", reason or "")
        padding = None if real is None else upload(~real, x.device)
        last = stack(x, Masks(Visibility(None, padding, causal), maps=maps))
        unread = upload(~read[..., None], x.device) if skip and read is not None else None
        encoded = Encoded(last, None, unread)
    shown = None if states is None else tuple(map(encoded.shown, states))
    return Encoded(*encoded[:3], shown, None if maps is None else tuple(maps))
