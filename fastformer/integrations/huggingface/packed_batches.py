"""Batches whose rows each hold several sequences, as `DataCollatorWithFlattening` makes them."""

import warnings
import weakref

import torch.nn.functional as F
from torch import Tensor, nn

# What the collator may add for flash attention. Every other attention passes over it.
FLASH_ARGUMENTS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def cuts(positions: Tensor, sequences: int) -> Tensor:
    """As `Batch.cuts`. Transformers starts a sequence wherever a position is not the next one."""
    return F.pad(positions.diff() != 1, (1, 0)).expand(sequences, -1)


def has_warned(model: nn.Module) -> bool:
    return model in _warned


def warn_if_packed(model: nn.Module, positions: Tensor, mask: Tensor | None) -> None:
    """For a call that attends across whole rows. The tensors are on the CPU."""
    restarts = positions.diff() < 0
    if mask is not None:
        restarts = restarts & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    if restarts.any():
        _warned.add(model)
        remedy = "pad the batch instead"
        if mask is not None and model._parts_sequences:
            remedy = "leave out attention_mask to keep them apart"
        warnings.warn(
            f"position_ids restart inside a row, as in a packed batch, and {type(model).__name__} "
            f"attends across those sequences, with or without fastformer: {remedy}",
            stacklevel=2,
        )
