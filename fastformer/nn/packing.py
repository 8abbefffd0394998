"""Packing the real tokens of a padded batch into (tokens, width), and back."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.attention import Sentences, Visibility


class Packing(NamedTuple):
    """Tokens keep their order, so causality and any positions added before packing still hold."""

    rows: Tensor  # each packed token's index into the two leading axes, flattened
    starts: Tensor  # int32: each sentence's first packed token, and the total
    longest: int
    shape: tuple[int, int]  # of the two leading axes
    hidden: Tensor | None = None  # (1, tokens): padding that is computed but not attended to

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.rows)

    def unpack(self, x: Tensor) -> Tensor:
        """Padded positions get zeros."""
        padded = x.new_zeros(self.shape[0] * self.shape[1], *x.shape[1:])
        return padded.index_copy_(0, self.rows, x).unflatten(0, self.shape)

    def seeing(self, keys: "Packing", causal: bool = False) -> Visibility:
        sentences = Sentences(self.starts, keys.starts, self.longest, keys.longest)
        return Visibility(None, keys.hidden, causal, sentences)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a small result of host work without waiting for the device."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def plan_packing(
    real: Tensor, device: torch.device, batch_first: bool = True, needed: Tensor | None = None
) -> Packing:
    """From a boolean (batch, length) mask on the CPU. `needed` adds padding that someone reads."""
    batch, length = real.shape
    kept = real if needed is None else real | needed
    sentence, position = kept.nonzero().unbind(1)
    lengths = kept.sum(1)
    hidden = ~real[sentence, position]
    return Packing(
        upload(
            sentence * length + position if batch_first else position * batch + sentence, device
        ),
        upload(F.pad(lengths.cumsum(0), (1, 0)).int(), device),
        int(lengths.max()) if batch else 0,
        (batch, length) if batch_first else (length, batch),
        upload(hidden[None], device) if hidden.any() else None,
    )


def packing_obstacle(x: Tensor) -> str | None:
    """Why the masks' values may not be read now."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or x.is_meta:
        return "the model is being compiled or traced, where shapes cannot depend on the mask"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    return None
