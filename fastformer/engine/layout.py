"""Padded or packed: the one place that decides it, and what follows for a batch's tensors.

Packing keeps the tokens in order, so causality and any positions added before it still hold.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compat import offloads_activations
from ..ops import routing
from ..ops.attention import PackedSequences, Visibility
from ..ops.attention_functions import visibility
from ..ops.host import download, read_obstacle, upload
from ..reference.dropout import Places

if TYPE_CHECKING:
    from .stack import Stack

# Off the GPU and unfrozen, attention pads the sequences again, at about this share of a layer.
_LEAST_SAVING_ON_CPU = 1 / 6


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

    def _is_a_view(self, x: Tensor) -> bool:
        """Whether packing moves no row. Under autograd it copies, so results are no views."""
        return self.batch_first and self.kept is None and not x.requires_grad

    def pack(self, x: Tensor) -> Tensor:
        if self.rows is not None:
            x = x.flatten(0, 1)
            return x if self._is_a_view(x) else x.index_select(0, self.rows)
        return x if self.blank is None else x.masked_fill(self._along(self.blank, x), 0)

    def unpack(self, x: Tensor) -> Tensor:
        if self.rows is not None:
            shape = (self.sequences, self.length)
            if not self._is_a_view(x):
                padded = x.new_zeros(self.sequences * self.length, *x.shape[1:])
                x = padded.index_copy_(0, self.rows, x)
            x = x.unflatten(0, shape if self.batch_first else shape[::-1])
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
        """`pack` for a (sequences, length) tensor on the CPU."""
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


def _packed(batch: Batch, device: torch.device, kept: Tensor, zeros: Tensor | None) -> Layout:
    sequences, length, batch_first = batch.sequences, batch.length, batch.batch_first
    flags = kept.numpy()  # on such small arrays, NumPy takes a fraction of torch's time
    sequence, position = flags.nonzero()
    rows = sequence * length + position if batch_first else position * sequences + sequence
    firsts = np.concatenate([[0], flags.sum(1).cumsum()])
    if batch.cuts is not None:
        firsts = np.append(
            np.flatnonzero(batch.cuts.numpy().flatten() | (position == 0)), len(rows)
        )
    hidden = None  # padding that is computed and not attended to
    if batch.padding is not None and (among_kept := batch.padding.numpy()[flags]).any():
        hidden = upload(torch.from_numpy(among_kept[None]), device)
    return Layout(
        sequences,
        length,
        batch_first,
        keys=Visibility(None, hidden, batch.causal),
        zeros=None if zeros is None else upload(zeros, device),
        rows=upload(torch.from_numpy(rows), device),
        starts=upload(torch.from_numpy(firsts.astype(np.int32)), device),
        longest=int(np.diff(firsts).max(initial=0)),
        kept=kept,
    )


def _packed_whole(batch: Batch, device: torch.device) -> Layout:
    """For a batch-first batch without padding, which needs nothing from the host."""
    sequences, length, tokens = batch.sequences, batch.length, batch.sequences * batch.length
    return Layout(
        sequences,
        length,
        keys=Visibility(causal=batch.causal),
        rows=torch.arange(tokens, device=device),
        starts=torch.arange(0, tokens + 1, length, dtype=torch.int32, device=device),
        longest=length,
    )


def _kept(batch: Batch) -> tuple[Tensor, Tensor | None]:
    """The positions to compute, and the padding that comes out as zeros if some of it is."""
    if batch.padding is None or batch.read is True:
        return torch.ones(batch.sequences, batch.length, dtype=torch.bool, device="cpu"), None
    kept = ~batch.padding if batch.read is False else ~batch.padding | batch.read
    if not (batch.pooled or batch.keeps_gaps):
        return kept, None
    needed = kept.clone()
    if batch.pooled:
        needed[:, 0] = True
    if batch.keeps_gaps:
        needed = (needed.cumsum(1) > 0) & up_to_the_last(needed)
    return needed, None if torch.equal(needed, kept) else ~kept


def _trains(batch: Batch) -> bool:
    return any(x is not None and x.requires_grad for x in (batch.padding, batch.mask))


def read_on_host(batches: Sequence[Batch]) -> list[Batch]:
    """With one wait, bring the padding to the CPU and drop the masks that say nothing more."""
    wanted: list[Tensor | None] = []
    for batch in batches:
        mask = batch.mask
        if mask is not None and mask.shape[:2] != (1, 1):
            mask = mask.any()  # it is large, and is not taken for the causal mask
        read = batch.read if isinstance(batch.read, Tensor) else None
        wanted += batch.padding, mask, read, batch.cuts
    copies, simplified = iter(download(*wanted)), []
    for batch, padding, mask, read, cuts in zip(batches, *[copies] * 4):
        if cuts is not None:
            batch = batch._replace(cuts=cuts if cuts.any() else None)
        if not _trains(batch):
            if padding is not None and not padding.any():
                padding = None
            elif padding is not None and padding.is_floating_point():
                only_hides = (padding.isneginf() | (padding == 0)).all()
                padding = padding.isneginf() if only_hides else padding
            batch = batch._replace(padding=padding, read=batch.read if read is None else read)
            if mask is not None and not mask.any():
                batch = batch._replace(mask=None)
            elif mask is not None and mask.dim() and is_causal_mask(mask[0, 0]):
                batch = batch._replace(mask=None, causal=True)
        simplified.append(batch)
    return simplified


def _mask_obstacle(batches: Sequence[Batch]) -> str | None:
    for index, batch in enumerate(batches):
        if _trains(batch):
            return "a mask requires a gradient"
        if index and (batch.mask is not None or batch.causal):
            return "there is a memory_mask"
        if batch.mask is not None:
            return "an attention mask says more than padding and causality"
        if batch.padding is not None and batch.padding.is_floating_point():
            return "a float padding mask holds more than 0 and -inf"
    return None


def _for_a_graph(stack: "Stack", x: Tensor) -> bool:
    """A CUDA graph holds a packed stack, so for one a batch is packed even if nothing is saved."""
    return x.is_cuda and stack.graphs is not None and not offloads_activations()


def _always_packs(stack: "Stack", x: Tensor, batches: Sequence[Batch]) -> bool:
    """The native engine needs each sequence's tokens side by side, and packing puts them so."""
    is_interleaved = not batches[0].batch_first and batches[0].sequences > 1
    return (is_interleaved and stack.is_frozen and not x.is_cuda) or _for_a_graph(stack, x)


def may_pack(stack: "Stack", x: Tensor, batches: Sequence[Batch], skip: bool) -> bool:
    for batch in batches:
        if (skip and batch.padding is not None) or batch.cuts is not None:
            return True
    return _always_packs(stack, x, batches)


def lay_out(
    stack: "Stack",
    x: Tensor,
    batches: Sequence[Batch],
    skip: bool = True,
    obstacle: str | None = None,
) -> list[Layout]:
    """The layouts of a stack's input `x` and of any memory, which are packed together or not.

    `obstacle` is the caller's own reason against packing. Packing reads the masks on the host.
    """
    if may_pack(stack, x, batches, skip):
        reason = obstacle or stack.spec.padded_reason or read_obstacle(x)
        if reason is None and x.dim() < 3:
            reason = "the input is unbatched"
        if reason is None and stack.spec.calls_dropout and batches[0].unasked:
            reason = "a called module drops by row, so skipping padding needs skip_padding=True"
        if reason is None:
            batches = read_on_host(batches)
            reason = _mask_obstacle(batches)
        if reason is None:
            return _pack_if_it_pays(stack, x, _keeping_positions(stack, batches, skip))
        routing.note("packing", "padded", reason, stack.module)
        if skip and any(batch.padding is not None for batch in batches):
            stack.warn_of_padding(reason)
    return [padded(batch, x.device) for batch in batches]


def _keeping_positions(stack: "Stack", batches: Sequence[Batch], skip: bool) -> Sequence[Batch]:
    """Packing closes the gaps in a sequence, which must not happen where positions count."""
    spec = stack.spec
    # Attention's dropout goes by position, and another call may take the same batch padded.
    if spec.drops and (batches[0].unasked or not skip):
        return [batch._replace(pooled=True, keeps_gaps=True) for batch in batches]
    if spec.has_window or spec.position_bias is not None:
        return [batches[0]._replace(keeps_gaps=True), *batches[1:]]
    return batches


def _with_places(layout: Layout) -> Layout:
    assert layout.rows is not None
    return layout._replace(places=Places(layout.rows, layout.sequences * layout.length))


def _note_packed(stack: "Stack", x: Tensor, unasked: bool, layouts: list[Layout]) -> list[Layout]:
    routing.note("packing", "packed", module=stack.module)
    # The kernels go by a token's place at no cost. Torch's ops would have to draw the padded
    # batch's masks, which is worth it only where another call may compute the padding.
    if stack.spec.drops and (unasked or routing.has_all_kernels(x)):
        return [*map(_with_places, layouts)]
    return layouts


def _pack_if_it_pays(stack: "Stack", x: Tensor, batches: Sequence[Batch]) -> list[Layout]:
    masked = any(batch.padding is not None or batch.cuts is not None for batch in batches)
    always = _always_packs(stack, x, batches)
    if not masked and not always:  # as for a lone query, where microseconds count
        routing.note("packing", "padded", "the batch has no padding to skip", stack.module)
        return [padded(batch, x.device) for batch in batches]
    if not masked and all(one.batch_first and one.sequences * one.length for one in batches):
        layouts = [_packed_whole(batch, x.device) for batch in batches]
        return _note_packed(stack, x, batches[0].unasked, layouts)
    choices = [_kept(batch) for batch in batches]
    positions = sum(kept.numel() for kept, _ in choices)
    saved = positions - sum(np.count_nonzero(kept.numpy()) for kept, _ in choices)
    least = 0 if x.is_cuda or stack.is_frozen else _LEAST_SAVING_ON_CPU
    if saved > least * positions or batches[0].cuts is not None or always:
        layouts = [_packed(batch, x.device, *choice) for batch, choice in zip(batches, choices)]
        return _note_packed(stack, x, batches[0].unasked, layouts)
    reason = f"the batch has {'little' if saved else 'no'} padding to skip"
    routing.note("packing", "padded", reason, stack.module)
    layouts = [padded(batch, x.device) for batch in batches]
    if not saved:
        return layouts
    # As when it is packed, a NaN in the padding must reach nothing.
    return [one._replace(blank=upload(~kept, x.device)) for one, (kept, _) in zip(layouts, choices)]
