"""A batch as its caller masked it, and its layout on the device: padded, or packed."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..compat import in_forward_mode
from ..ops.attention import PackedSequences, Visibility
from ..ops.attention_functions import visibility
from ..ops.host import upload
from ..reference.dropout import Places


class Batch(NamedTuple):
    """The tokens that an attention takes its keys from, as the caller masked them.

    In a mask True hides, and a float is added to the scores. Masks may be on the CPU.
    """

    sequences: int
    length: int
    batch_first: bool = True
    padding: Tensor | None = None  # (sequences, length)
    mask: Tensor | None = None  # broadcasts to (sequences, heads, queries, length)
    causal: bool = False
    read: Tensor | bool = False  # the padding that someone reads; the rest comes out as zeros
    pooled: bool = False  # whether a pooler needs position 0, even where that is unread padding
    keeps_gaps: bool = False  # whether packing must leave the gaps within a sequence
    whole_rows: bool = False  # whether padding that is read needs all the padding of its row
    # (sequences, length), in place of any padding: where a row goes on with a sequence of its own
    cuts: Tensor | None = None
    # Whether we skip the padding on our own, because no caller sees it. Dropout must then draw as
    # on the padded batch, so that a call which asks for hidden states gets the same masks.
    unasked: bool = False


class Layout(NamedTuple):
    """Everything that changes with the batch, on the device. Packed, tensors are (tokens, ...)."""

    sequences: int
    length: int
    batch_first: bool = True
    keys: Visibility = Visibility()  # which of these tokens a query sees
    zeros: Tensor | None = None  # (sequences, length): what is computed and comes out as zeros
    rows: Tensor | None = None  # each packed token's index into the two leading axes, flattened
    starts: Tensor | None = None  # int32: each sequence's first packed token, and the total
    longest: int = 0
    kept: Tensor | None = None  # (sequences, length) on the CPU: the packed positions, unless all
    static: bool = False  # in a graph's buffers, whose values nothing may read
    blank: Tensor | None = None  # (sequences, length): padding that goes in as zeros
    rotary: Tensor | None = None  # (..., tables, dim): each token's cosines and sines
    places: Places | None = None  # set if packed tokens are dropped as in the padded batch
    # Set under a compiler, where the padding follows the real tokens: which rows are that filler.
    filler: Tensor | None = None
    # Set for a memory of position embeddings: the int32 row for each distance, key less query, from
    # -reach to reach. Those beyond are like the ends.
    buckets: Tensor | None = None

    def _is_a_view(self, x: Tensor) -> bool:
        """Whether packing moves no row. Under autograd it copies, so results are no views."""
        is_whole = self.kept is None and self.filler is None
        return is_whole and self.batch_first and not x.requires_grad

    def _zero_filler(self, x: Tensor) -> Tensor:
        if self.filler is None:
            return x
        return x.masked_fill(self.filler.view(-1, *[1] * (x.dim() - 1)), 0)

    def pack(self, x: Tensor) -> Tensor:
        if self.rows is not None:
            x = x.flatten(0, 1)
            return x if self._is_a_view(x) else self._zero_filler(x.index_select(0, self.rows))
        return x if self.blank is None else x.masked_fill(self._along(self.blank, x), 0)

    def unpack(self, x: Tensor) -> Tensor:
        if self.rows is not None:
            shape = (self.sequences, self.length)
            if not self._is_a_view(x):
                padded = x.new_zeros(self.sequences * self.length, *x.shape[1:])
                x = padded.index_copy_(0, self.rows, self._zero_filler(x))
            x = x.unflatten(0, shape if self.batch_first else shape[::-1])
            # A view that was made without gradients could not be changed in place with them.
            if not (x.requires_grad or torch.compiler.is_compiling() or in_forward_mode()):
                x = x.detach()
        return x

    def output(self, x: Tensor) -> Tensor:
        """Unpacked, with zeros at all unread padding."""
        x = self.unpack(x)
        return x if self.zeros is None else x.masked_fill(self._along(self.zeros, x), 0)

    def with_unread(self, output: Tensor, x: Tensor) -> Tensor:
        """`output` with what was computed in place of its zeros, and still a function of it."""
        if self.zeros is None:
            return output
        return torch.where(self._along(self.zeros, output), self.unpack(x), output)

    def _along(self, mask: Tensor, x: Tensor) -> Tensor:
        """A (sequences, length) mask in the shape of a padded `x`."""
        return (mask if self.batch_first else mask.T).reshape(*x.shape[:-1], 1)

    def pack_labels(self, labels: Tensor) -> Tensor:
        """`pack` for a (sequences, length) tensor on the CPU. Any filler keeps its labels."""
        if self.filler is not None and self.rows is not None:
            labels = (labels if self.batch_first else labels.T).to(self.rows.device)
            return labels.flatten().index_select(0, self.rows)
        if self.kept is not None:
            return labels[self.kept]
        return labels if self.rows is None else labels.flatten()

    def first_rows(self, device: torch.device) -> Tensor:
        """The row of each sequence's position 0, if the batch was `pooled`."""
        if self.starts is not None and len(self.starts) == self.sequences + 1:  # no row is cut
            return self.starts[:-1].long()
        step = self.length if self.batch_first else 1
        return torch.arange(0, self.sequences * step, step, device=device)

    def with_rotary(self, tables: Tensor) -> "Layout":
        """From (sequences or 1, length, tables, dim)."""
        tables = tables.expand(self.sequences, *tables.shape[1:])
        packed = self.rows is not None
        return self._replace(rotary=self.pack(tables) if packed else tables.contiguous())

    def padded_keys(self) -> Tensor:
        """Of a packed layout, the (sequences, length) padding, in which True hides."""
        assert self.rows is not None
        hidden = self.keys.padding
        visible = torch.ones_like(self.rows, dtype=torch.bool) if hidden is None else ~hidden[0]
        return ~self.unpack(visible) if self.batch_first else ~self.unpack(visible).T

    def rows_of(self, positions: Tensor) -> Tensor:
        """On the CPU, the rows of computed positions of the flattened (sequences, length)."""
        return positions if self.kept is None else self.kept.flatten().cumsum(0)[positions] - 1

    def visibility(self, queries: "Layout") -> Visibility:
        if self.starts is None or queries.starts is None:
            return self.keys
        sequences = PackedSequences(
            queries.starts, self.starts, queries.longest, self.longest, self.static
        )
        return Visibility(None, self.keys.padding, self.keys.causal, sequences)


def hidden_by(padding: Tensor) -> Tensor:
    return padding if padding.dtype == torch.bool else padding.isneginf()


def up_to_the_last(flags: Tensor) -> Tensor:
    """Each row's positions up to and including its last True."""
    return flags.cumsum(1) - flags.long() < flags.sum(1, keepdim=True)


def is_causal_mask(mask: Tensor) -> bool:
    """Whether a (queries, keys) mask hides exactly the future. On a GPU, the host waits."""
    future = torch.ones_like(mask, dtype=torch.bool).triu(1)
    if mask.is_floating_point():
        future = torch.zeros_like(mask).masked_fill(future, -torch.inf)
    return mask.shape[0] == mask.shape[1] and torch.equal(mask, future)


def _saveable(mask: Tensor) -> Tensor:
    """Backward cannot keep a mask that was made in inference mode, as a cached one may be."""
    training = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return mask.clone() if training and mask.is_inference() else mask


def padded(batch: Batch, device: torch.device) -> Layout:
    mask, padding, zeros = batch.mask, batch.padding, None
    if mask is not None:
        mask = upload(mask, device)
        mask = ~mask if mask.dtype == torch.bool else _saveable(mask)
    if batch.cuts is not None:
        sequence = upload(batch.cuts, device).cumsum(1)[:, None]
        mask = sequence[..., None] == sequence[..., None, :]
    if padding is not None:
        padding = upload(padding, device)
        # Torch makes a copy, so a caller may refill its buffer before the backward pass.
        padding = padding.clone() if torch.is_grad_enabled() else padding
        if batch.read is not True:
            zeros = hidden_by(padding)
        if zeros is not None and isinstance(batch.read, Tensor):
            zeros = zeros & ~upload(batch.read, device)
    keys = visibility(mask, padding, batch.causal)
    return Layout(batch.sequences, batch.length, batch.batch_first, keys, zeros)
