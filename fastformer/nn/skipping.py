"""`skip_padding=True` for torch.nn's stacks: when their masks allow packing, and what if not."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import routing
from ..ops.host import download, read_obstacle, upload
from . import packing
from .masks import Masks, batch_and_length, says_causal
from .packing import Packing, plan_packing
from .stacks import padded_only


def _padded(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask.isneginf()


def _plans(
    own: Masks, inputs: Sequence[tuple[Tensor, Tensor | None]], batch_first: bool, skip: bool
) -> list[Packing] | str:
    given = [mask for _, mask in inputs] + [None if own.visibility.causal else own.attn_mask]
    if any(mask is not None and mask.requires_grad for mask in (own.attn_mask, *given)):
        return "a mask requires a gradient"
    copies = iter(download(*(mask for mask in given if mask is not None)))
    *paddings, attn_mask = (None if mask is None else next(copies) for mask in given)
    if attn_mask is not None and not says_causal(attn_mask):
        return "the attention mask is not the causal one"
    plans: list[Packing] = []
    for (x, _), mask in zip(inputs, paddings):
        if mask is None:
            mask = torch.zeros(
                batch_and_length("x", x, batch_first), dtype=torch.bool, device="cpu"
            )
        real = ~_padded(mask)
        if mask.is_floating_point() and mask[real].any():
            return "a float padding mask holds more than 0 and -inf"
        everything = None if skip or plans else torch.ones_like(real)
        plans.append(plan_packing(real, x.device, batch_first, everything))
    return plans


def plan(
    stack: Any,
    own: Masks,
    inputs: Sequence[tuple[Tensor, Tensor | None]],
    batch_first: bool,
    skip: bool,
    cross: Masks | None = None,
) -> list[Packing] | None:
    """A packing for each (tensor, padding mask), or None if this call runs padded.

    Without `skip`, the first input's padding is packed along with its real tokens.
    """
    x, padding = inputs[0]
    if not (packing.graphing() or (skip and padding is not None)):
        return None
    result: list[Packing] | str | None = read_obstacle(x) or padded_only(stack)
    if result is None and x.dim() == 2:
        result = "the input is unbatched"
    if result is None and cross and (cross.attn_mask is not None or cross.visibility.causal):
        result = "there is a memory_mask"
    result = result or _plans(own, inputs, batch_first, skip)
    if isinstance(result, str):
        routing.note("packing", "padded", result)
        return None
    return result


def zero_padding(x: Tensor, padding: Tensor | None, batch_first: bool) -> Tensor:
    """Make a padded run's output what the packed run's would have been."""
    if padding is None:
        return x
    padded = upload(_padded(padding), x.device)
    return x.masked_fill((padded if batch_first or x.dim() == 2 else padded.T)[..., None], 0)


def decoder_reads_padding(src_padding: Tensor | None, memory_padding: Tensor | None) -> bool:
    """Whether the decoder may attend to a position that the encoder's mask calls padding."""
    if src_padding is None or src_padding is memory_padding:
        return False
    if memory_padding is None or src_padding.shape != memory_padding.shape:
        return True
    if read_obstacle(src_padding):
        return True
    source, memory = map(_padded, download(src_padding, memory_padding))
    return bool((source & ~memory).any())
