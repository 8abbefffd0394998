"""BART, which is post-norm, and mBART, which is pre-norm. Both normalise their embeddings."""

from functools import partial

import torch
from torch import Tensor

from ....compat import DynamicModule as Module
from ..family import Seq2Seq, register
from . import bart_like


def _embed(stack: Module, ids: Tensor | None, embeds: Tensor | None) -> Tensor:
    x = stack.embed_tokens(ids) if embeds is None else embeds
    if stack._decodes:
        positions = torch.arange(x.shape[1], device=x.device)
        added = stack.embed_positions(ids, 0, position_ids=positions)
    else:
        added = stack.embed_positions(x[:, :, -1])
    return bart_like.dropout(stack, stack.layernorm_embedding(x + added.to(x.device)))


def _embed_step(stack: Module, ids: Tensor, step: Tensor) -> Tensor:
    added = stack.embed_positions(ids, position_ids=step)
    return stack.layernorm_embedding(stack.embed_tokens(ids) + added)


BART = Seq2Seq(
    stacks=("BartEncoder", "BartDecoder"),
    head="BartForConditionalGeneration",
    describe_layer=partial(bart_like.describe_layer, norm_first=False),
    embed=_embed,
    embed_step=_embed_step,
    positions=lambda stack: len(stack.embed_positions.weight) - stack.embed_positions.offset,
    shift=bart_like.shift,
    logits_bias=bart_like.logits_bias,
)
MBART = BART._replace(
    stacks=("MBartEncoder", "MBartDecoder"),
    head="MBartForConditionalGeneration",
    describe_layer=partial(bart_like.describe_layer, norm_first=True),
    shift=lambda head, labels: bart_like.shift_tokens(head, labels, head.config.pad_token_id),
    final_norm=bart_like.final_norm,
    heeds_return_dict=False,
)
register("bart", BART)
register("mbart", MBART)
