"""Masks as torch.nn's modules take them (True hides), checked and converted once per stack."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.attention import Visibility
from ..ops.attention_functions import check_mask_dtype, visibility
from ..ops.host import read_obstacle, upload


class Masks(NamedTuple):
    """What the masks mean to the kernels, and the caller's own for a child that must be called."""

    visibility: Visibility
    attn_mask: Tensor | None = None
    key_padding_mask: Tensor | None = None
    maps: list[Tensor] | None = None  # if given, each attention appends its weights

    def originals(self, device: torch.device) -> tuple[Tensor | None, Tensor | None, bool]:
        mask = None if self.attn_mask is None else upload(self.attn_mask, device)
        return mask, self.key_padding_mask, self.visibility.causal


def batch_and_length(name: str, x: Tensor, batch_first: bool) -> tuple[int, int]:
    if x.dim() == 2:
        return 1, x.shape[0]
    if x.dim() != 3:
        raise ValueError(f"{name} must have 2 or 3 dimensions, got shape {tuple(x.shape)}")
    return (x.shape[0], x.shape[1]) if batch_first else (x.shape[1], x.shape[0])


def says_causal(mask: Tensor) -> bool:
    """Whether a mask hides exactly the future. On a GPU, reading it makes the host wait."""
    if mask.dim() != 2 or mask.shape[0] != mask.shape[1] or mask.requires_grad:
        return False
    future = torch.ones_like(mask, dtype=torch.bool).triu(1)
    if mask.is_floating_point():
        future = torch.zeros_like(mask).masked_fill(future, -torch.inf)
    return torch.equal(mask, future)


def read_masks(
    attn_mask: Tensor | None,
    key_padding_mask: Tensor | None,
    is_causal: bool | None,
    query: Tensor,
    key: Tensor,
    batch_first: bool,
    names: tuple[str, str] = ("attn_mask", "key_padding_mask"),
) -> Masks:
    """`is_causal` is torch's hint that `attn_mask` is the causal mask. None means unknown."""
    batch, n_queries = batch_and_length("the query", query, batch_first)
    key_batch, n_keys = batch_and_length("the key", key, batch_first)
    if key.dim() != query.dim() or key_batch != batch:
        raise ValueError(
            f"the queries {tuple(query.shape)} and the keys {tuple(key.shape)} differ in "
            f"batch size (batch_first={batch_first})"
        )
    mask = padding = None
    if attn_mask is not None:
        check_mask_dtype(names[0], attn_mask)
        shape, scores = tuple(attn_mask.shape), (n_queries, n_keys)
        if shape[-2:] != scores or len(shape) > 3 or (len(shape) == 3 and shape[0] % max(batch, 1)):
            raise ValueError(
                f"{names[0]} has shape {shape}, expected {scores} or "
                f"({batch} * heads, {n_queries}, {n_keys})"
            )
        if is_causal is None and attn_mask.device.type == "cpu" and not read_obstacle(attn_mask):
            is_causal = says_causal(attn_mask)
        if not is_causal or attn_mask.requires_grad:
            mask = attn_mask = upload(attn_mask, query.device)
            mask = ~mask if mask.dtype == torch.bool else mask
            leading = (1, 1) if len(shape) == 2 else (batch, shape[0] // max(batch, 1))
            mask = mask.reshape(*leading, *scores)
    if key_padding_mask is not None:
        check_mask_dtype(names[1], key_padding_mask)
        expected = (batch, n_keys) if query.dim() == 3 else (n_keys,)
        if key_padding_mask.shape != expected:
            raise ValueError(
                f"{names[1]} has shape {tuple(key_padding_mask.shape)}, expected {expected} "
                f"(batch_first={batch_first})"
            )
        padding = key_padding_mask = upload(key_padding_mask, query.device)
        padding = padding if query.dim() == 3 else padding[None]
    return Masks(visibility(mask, padding, bool(is_causal)), attn_mask, key_padding_mask)
