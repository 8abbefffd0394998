"""Whisper: pre-norm layers, and an encoder that attends to every frame of the audio."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ....compat import DynamicModule as Module
from ..family import Seq2Seq, register
from . import bart_like


def _embed_audio(stack: Module, features: Tensor) -> Tensor:
    frames = stack.config.max_source_positions * stack.conv1.stride[0] * stack.conv2.stride[0]
    if features.shape[-1] != frames:
        raise ValueError(f"input_features has {features.shape[-1]} frames: pad it to {frames}")
    x = F.gelu(stack.conv2(F.gelu(stack.conv1(features)))).mT
    positions = torch.arange(stack.embed_positions.num_embeddings, device=x.device)
    return x + stack.embed_positions(positions)


def _embed(stack: Module, ids: Tensor | None, embeds: Tensor | None) -> Tensor:
    if not stack._decodes and ids is not None:
        return bart_like.dropout(stack, _embed_audio(stack, ids))
    x = stack.embed_tokens(ids) if embeds is None else embeds
    positions = torch.arange(x.shape[1], device=x.device).repeat(len(x), 1)
    added = stack.embed_positions(x if ids is None else ids, 0, position_ids=positions)
    return bart_like.dropout(stack, x + added.to(x.device))


def _embed_step(stack: Module, ids: Tensor, step: Tensor) -> Tensor:
    return stack.embed_tokens(ids) + stack.embed_positions(ids, position_ids=step)


WHISPER = Seq2Seq(
    stacks=("WhisperEncoder", "WhisperDecoder"),
    head="WhisperForConditionalGeneration",
    describe_layer=partial(bart_like.describe_layer, norm_first=True),
    embed=_embed,
    embed_step=_embed_step,
    positions=lambda stack: len(stack.embed_positions.weight),
    shift=bart_like.shift,
    output_layer="proj_out",
    final_norm=bart_like.final_norm,
    masks_source=False,
    transcribes=True,
)
register("whisper", WHISPER)
