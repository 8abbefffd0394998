"""One way to run any encoder or decoder: torch.nn's kind, the classic blocks, or any callable."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import nn as drop_ins
from ..nn import stacks
from ..nn.children import plain
from ..nn.masks import Masks
from ..ops.attention import Visibility
from . import blocks

_TORCH = (nn.TransformerEncoder, nn.TransformerDecoder)


class Keep(NamedTuple):
    """A mask in the tutorial's form, and what is known about it."""

    mask: Tensor  # (batch or 1, queries or 1, keys); True keeps
    real: Tensor  # (batch, keys): False where a token is padding
    causal: bool | None  # whether `mask` is `real` with or without causality; None if neither

    def visibility(self) -> Visibility:
        if self.causal is None:
            return Visibility(mask=self.mask[:, None])
        return Visibility(padding=~self.real, causal=self.causal)


def batch_first(stack: Any) -> bool:
    return not isinstance(stack, _TORCH) or stack.layers[0].self_attn.batch_first


def padded_only(stack: Any) -> str | None:
    """Why the stack has to be called on padded tensors, if it has."""
    if plain(stack, drop_ins.TransformerEncoder, drop_ins.TransformerDecoder, *_TORCH):
        return stacks.padded_only(stack)
    if plain(stack, blocks.Encoder, blocks.Decoder):
        return blocks.padded_only(stack)
    return "the encoder or decoder is custom or has hooks, and expects padded tensors"


def run_encoder(stack: Any, x: Tensor, masks: Masks) -> Tensor:
    """For a stack that is not `padded_only`. `x` is packed, or in the stack's own layout."""
    return (
        stacks.run_encoder(stack, x, masks) if isinstance(stack, _TORCH) else stack._run(x, masks)
    )


def run_decoder(stack: Any, x: Tensor, memory: Tensor, own: Masks, cross: Masks) -> Tensor:
    if isinstance(stack, _TORCH):
        return stacks.run_decoder(stack, x, memory, own, cross)
    return stack._run(x, memory, cross, own)


def _torch_masks(stack: Any, keep: Keep, x: Tensor) -> Masks:
    """The same mask for a module with torch's signature, where True hides."""
    batch, queries = x.shape[:2] if batch_first(stack) else x.shape[1::-1]
    if keep.causal is None:
        hidden = ~keep.mask.expand(batch, queries, -1)
        return Masks(Visibility(), hidden.repeat_interleave(stack.layers[0].self_attn.num_heads, 0))
    future = None
    if keep.causal:
        future = torch.ones(queries, queries, dtype=torch.bool, device=x.device).triu(1)
    return Masks(Visibility(causal=keep.causal), future, ~keep.real)


def encode_padded(stack: Any, x: Tensor, keep: Keep, maps: list[Tensor] | None = None) -> Tensor:
    if padded_only(stack) is None:
        return run_encoder(stack, x, Masks(keep.visibility(), maps=maps))
    if not isinstance(stack, _TORCH):
        return stack(x, keep.mask)
    mask, padding, causal = _torch_masks(stack, keep, x).originals(x.device)
    return stack(x, mask, padding, causal)


def decode_padded(
    stack: Any, x: Tensor, memory: Tensor, own: Keep, cross: Keep, maps: list[Tensor] | None = None
) -> Tensor:
    if padded_only(stack) is None:
        masks = [Masks(keep.visibility(), maps=maps) for keep in (own, cross)]
        return run_decoder(stack, x, memory, *masks)
    if not isinstance(stack, _TORCH):
        return stack(x, memory, cross.mask, own.mask)
    masks = [_torch_masks(stack, keep, x) for keep in (own, cross)]
    return stack(x, memory, **stacks.decoder_arguments(masks[0], masks[1], x))
