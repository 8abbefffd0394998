"""Masks as torch.nn's modules take them, where True hides: checked, and described as a `Batch`."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.context import Context
from ..engine.layout import Batch, is_causal_mask
from ..ops.attention_functions import check_mask_dtype
from ..ops.host import read_obstacle, upload


class Masks(NamedTuple):
    """One attention's arguments, as the caller gave them."""

    attn_mask: Tensor | None = None
    key_padding_mask: Tensor | None = None
    is_causal: bool | None = False  # torch's hint that `attn_mask` is causal. None means unknown.

    def causal(self) -> bool:
        """An unknown mask is looked at only on the CPU, where that costs no wait."""
        mask = self.attn_mask
        if self.is_causal is not None or mask is None or mask.dim() != 2 or mask.requires_grad:
            return bool(self.is_causal)
        return mask.device.type == "cpu" and not read_obstacle(mask) and is_causal_mask(mask)

    def keywords(
        self, names: tuple[str, str, str], x: Tensor, floats: bool = False
    ) -> dict[str, Tensor | bool | None]:
        """For a module that has to be called. Torch's encoders hand on their masks as `floats`."""
        masks = [None if mask is None else upload(mask, x.device) for mask in self[:2]]
        if floats:
            masks = [_as_float(mask, x.dtype) for mask in masks]
        return {names[0]: masks[0], names[1]: masks[1], names[2]: self.causal()}

    def with_hint(self) -> "Masks":
        """Torch's stacks look at the mask once, wherever it is, and tell their layers."""
        mask = self.attn_mask
        if self.is_causal is not None or mask is None or mask.dim() != 2 or read_obstacle(mask):
            return self
        return self._replace(is_causal=not mask.requires_grad and is_causal_mask(mask))


def _as_float(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)


NO_MASKS = Masks()


def given_masks(context: Context) -> tuple[Masks, Masks]:
    """Of self-attention and of cross-attention, for a module that has to be called."""
    own, cross = (*context.arguments, NO_MASKS, NO_MASKS)[:2]
    assert isinstance(own, Masks) and isinstance(cross, Masks)
    return own, cross


ATTENTION = ("attn_mask", "key_padding_mask", "is_causal")
SOURCE = ("src_mask", "src_key_padding_mask", "is_causal")
TARGET = ("tgt_mask", "tgt_key_padding_mask", "tgt_is_causal")
MEMORY = ("memory_mask", "memory_key_padding_mask", "memory_is_causal")


def batch_and_length(name: str, x: Tensor, batch_first: bool) -> tuple[int, int]:
    if x.dim() == 2:
        return 1, x.shape[0]
    if x.dim() != 3:
        raise ValueError(f"{name} must have 2 or 3 dimensions, got shape {tuple(x.shape)}")
    return (x.shape[0], x.shape[1]) if batch_first else (x.shape[1], x.shape[0])


def describe_batch(
    masks: Masks, names: tuple[str, ...], query: Tensor, key: Tensor, batch_first: bool
) -> Batch:
    batch, n_queries = batch_and_length("the query", query, batch_first)
    key_batch, n_keys = batch_and_length("the key", key, batch_first)
    if key.dim() != query.dim() or key_batch != batch:
        raise ValueError(
            f"the queries {tuple(query.shape)} and the keys {tuple(key.shape)} differ in "
            f"batch size (batch_first={batch_first})"
        )
    mask, padding, _ = masks
    if mask is not None:
        check_mask_dtype(names[0], mask)
        shape, scores = tuple(mask.shape), (n_queries, n_keys)
        if shape[-2:] != scores or len(shape) > 3 or (len(shape) == 3 and shape[0] % max(batch, 1)):
            raise ValueError(
                f"{names[0]} has shape {shape}, expected {scores} or "
                f"({batch} * heads, {n_queries}, {n_keys})"
            )
        leading = (1, 1) if len(shape) == 2 else (batch, shape[0] // max(batch, 1))
        mask = mask.reshape(*leading, *scores)
    causal = masks.causal()
    if causal and mask is not None and not mask.requires_grad:
        mask = None
    if padding is not None:
        check_mask_dtype(names[1], padding)
        expected = (batch, n_keys) if query.dim() == 3 else (n_keys,)
        if padding.shape != expected:
            raise ValueError(
                f"{names[1]} has shape {tuple(padding.shape)}, expected {expected} "
                f"(batch_first={batch_first})"
            )
        padding = padding if query.dim() == 3 else padding[None]
    return Batch(batch, n_keys, batch_first, padding, mask, causal, read=True)
