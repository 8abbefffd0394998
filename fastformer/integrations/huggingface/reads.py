"""What a task head tells its base model that it will read, and what it may get back."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...graphs.fingerprint import Modules

# The keyword under which a head passes its request. The base model's `forward` takes it out.
READS = "fastformer_head_reads"
IGNORE = -100


def one_in_each_row(positions: Tensor, length: int) -> Tensor:
    """As `HeadReads.read`, from a position for each sequence."""
    return torch.arange(length, device=positions.device) == positions[:, None]


class Classifier(NamedTuple):
    """All that a head does with its base model's output, for the base model's graph to hold."""

    # Takes the (batch, 1, width) states of position 0, and then any pooler's output.
    logits: Callable[..., Tensor]
    modules: Modules
    kind: type


class HeadReads(NamedTuple):
    """To an encoder."""

    first_only: bool = False  # position 0 is all that anyone sees of the last layer
    read: Tensor | None = None  # the positions that are read, even where they are padding
    masks_padding: bool = False  # whether no one sees any other padding
    labels: Tensor | None = None  # (batch, length), if the head can do with `Scored` alone
    classifier: Classifier | None = None  # if the head can do with its logits alone
    # For a decoder that the call does not ask for a cache: whether to give one if the config says
    # so. By default a frozen model gives none.
    wants_cache: bool | None = None

    def unseen(self) -> bool:
        """Whether padding may be skipped without being asked."""
        return self.first_only or self.masks_padding or self.labels is not None


class Scored(NamedTuple):
    """In place of an encoder's output: the rows that have labels, and no others."""

    hidden: Tensor
    positions: Tensor  # on the CPU: where the rows stand in the flattened batch
    labels: Tensor  # on the CPU. A few may be IGNORE.
    pooled: Tensor | None


class Seq2SeqReads(NamedTuple):
    """To both stacks of an encoder-decoder, from a head that has read its masks with one wait."""

    copies: tuple[tuple[Tensor, Tensor], ...] = ()  # masks and labels, each with its CPU copy
    unlabelled: Tensor | None = None  # the decoder's padding, if it is given no mask
    scored: Tensor | None = None  # the decoder's positions that are read, even under its mask
    # On the CPU, the only positions of the flattened decoder that anyone sees. It gives their rows.
    positions: Tensor | None = None
    everything: bool = False  # whether all of the decoder's padding is read

    def on_host(self, tensor: Tensor) -> Tensor:
        return next((copy for given, copy in self.copies if given is tensor), tensor)

    def padding(self, mask: Tensor | None) -> Tensor | None:
        return None if mask is None else self.on_host(mask) == 0
