"""Marian: BART's layers, with sinusoids for positions and no norm on the embeddings."""

from functools import partial

import torch
from torch import Tensor

from ....compat import DynamicModule as Module
from ..family import Seq2Seq, register
from . import bart_like


def _embed(stack: Module, ids: Tensor | None, embeds: Tensor | None) -> Tensor:
    x = stack.embed_tokens(ids) if embeds is None else embeds
    if stack._decodes:  # which, unlike the encoder, also scales embeddings that it is given
        positions = torch.arange(x.shape[1], device=x.device)
        x = x * stack.embed_scale + stack.embed_positions(x.shape[:2], 0, position_ids=positions)
    else:
        x = (x * stack.embed_scale if embeds is None else x) + stack.embed_positions(x.shape[:2])
    return bart_like.dropout(stack, x)


def _embed_step(stack: Module, ids: Tensor, step: Tensor) -> Tensor:
    added = stack.embed_positions(ids.shape, position_ids=step)
    return stack.embed_tokens(ids) * stack.embed_scale + added


MARIAN = Seq2Seq(
    stacks=("MarianEncoder", "MarianDecoder"),
    head="MarianMTModel",
    describe_layer=partial(bart_like.describe_layer, norm_first=False),
    embed=_embed,
    embed_step=_embed_step,
    positions=lambda stack: len(stack.embed_positions.weight),
    shift=bart_like.shift,
    logits_bias=bart_like.logits_bias,
)
register("marian", MARIAN)
