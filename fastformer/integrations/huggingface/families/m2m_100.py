"""M2M100 and NLLB: pre-norm layers, and positions that count from the padding's id."""

from functools import partial

import torch
from torch import Tensor

from ....compat import DynamicModule as Module
from ..family import Seq2Seq, register
from . import bart_like


def _embed(stack: Module, ids: Tensor | None, embeds: Tensor | None) -> Tensor:
    x = stack.embed_tokens(ids) if embeds is None else embeds
    added = stack.embed_positions(ids, x, 0) if stack._decodes else stack.embed_positions(ids, x)
    return bart_like.dropout(stack, x + added.to(x.device))


def _embed_step(stack: Module, ids: Tensor, step: Tensor) -> Tensor:
    table, padding = stack.embed_positions.weights, stack.embed_positions.padding_idx
    return stack.embed_tokens(ids) + table[torch.where(ids == padding, 0, step + 1) + padding]


def _positions(stack: Module) -> int:
    return len(stack.embed_positions.weights) - stack.embed_positions.padding_idx - 1


M2M100 = Seq2Seq(
    stacks=("M2M100Encoder", "M2M100Decoder"),
    head="M2M100ForConditionalGeneration",
    describe_layer=partial(bart_like.describe_layer, norm_first=True),
    embed=_embed,
    embed_step=_embed_step,
    positions=_positions,
    shift=bart_like.shift,
    final_norm=bart_like.final_norm,
)
register("m2m_100", M2M100)
