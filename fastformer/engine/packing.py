"""Padded or packed: the one place that decides it, and that packs a batch.

Packing keeps the tokens in order, so causality and any positions added before it still hold.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..compat import is_compiled_for_here, offloads_activations
from ..ops import routing
from ..ops.attention import Visibility
from ..ops.compiled_packing import pack_tokens
from ..ops.host import download, read_obstacle, upload
from ..reference.dropout import Places
from .layout import Batch, Layout, is_causal_mask, padded, up_to_the_last

if TYPE_CHECKING:
    from .stack import Stack

# Off the GPU and unfrozen, attention pads the sequences again, at about this share of a layer.
_LEAST_SAVING_ON_CPU = 1 / 6
NO_PADDING = "the batch has no padding to skip"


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


def packed_whole(batch: Batch, device: torch.device) -> Layout:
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


def _needed(batch: Batch, device: torch.device | str) -> tuple[Tensor, Tensor | None]:
    """The positions to compute. If some of them may be unread, also those that someone reads."""
    if batch.padding is None or batch.read is True:
        return torch.ones(batch.sequences, batch.length, dtype=torch.bool, device=device), None
    kept = ~batch.padding.to(device)
    if isinstance(batch.read, Tensor):
        kept = kept | batch.read.to(device)
    if not (batch.pooled or batch.keeps_gaps or batch.whole_rows):
        return kept, None
    needed = kept.clone()
    if batch.pooled:
        needed[:, 0] = True
    if batch.whole_rows:
        needed = needed | (needed & batch.padding.to(device)).any(1, keepdim=True)
    if batch.keeps_gaps:
        needed = (needed.cumsum(1) > 0) & up_to_the_last(needed)
    return needed, kept


def _kept(batch: Batch) -> tuple[Tensor, Tensor | None]:
    """The positions to compute, and the padding that comes out as zeros if some of it is."""
    needed, read = _needed(batch, "cpu")
    return needed, None if read is None or torch.equal(needed, read) else ~read


def _packed_when_compiled(batch: Batch, device: torch.device) -> Layout:
    """It has the padded batch's number of rows, whatever the mask says."""
    (needed, read), sequences, length = _needed(batch, device), batch.sequences, batch.length
    order, starts = pack_tokens(needed)
    hidden = None  # padding that is computed and not attended to
    if batch.padding is not None and (read is not None or batch.read is not False):
        hidden = batch.padding.to(device).flatten().index_select(0, order)[None]
    return Layout(
        sequences,
        length,
        batch.batch_first,
        keys=Visibility(None, hidden, batch.causal),
        zeros=None if read is None else ~read,
        rows=order if batch.batch_first else order % length * sequences + order // length,
        starts=starts,
        longest=length,
        filler=~needed.flatten().index_select(0, order),
    )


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


def _stack_obstacle(stack: "Stack", x: Tensor, unasked: bool, compiled: bool) -> str | None:
    """What rules out packing, whatever the masks hold."""
    if reason := stack.spec.padded_reason or (None if compiled else read_obstacle(x)):
        return reason
    if x.dim() < 3:
        return "the input is unbatched"
    if unasked and stack.spec.calls_dropout:
        return "a called module drops by row, so skipping padding needs skip_padding=True"
    if unasked and stack.spec.drops and x.is_cuda and routing.obstacle(x):
        # Torch's dropout would have to draw for the padded batch, at a cost to the host.
        return "without the kernels, skipping padding has to be asked"
    return None


def _mask_obstacle(batches: Sequence[Batch], compiled: bool) -> str | None:
    """Unless the call is compiled, the masks have been through `read_on_host`."""
    for index, batch in enumerate(batches):
        if _trains(batch):
            return "a mask requires a gradient"
        if index and (batch.mask is not None or batch.causal):
            return "there is a memory_mask"
        if batch.mask is not None and compiled:
            return "a compiler cannot read an attention mask. For a causal one, pass is_causal=True"
        if batch.mask is not None:
            return "an attention mask says more than padding and causality"
        if batch.padding is not None and batch.padding.is_floating_point():
            return "a float padding mask may hold more than 0 and -inf"
        if batch.cuts is not None and compiled:
            return "a compiler cannot know how many sequences share a row"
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
    if not may_pack(stack, x, batches, skip):
        return [padded(batch, x.device) for batch in batches]
    compiled = is_compiled_for_here() and not routing.transform_obstacle()
    reason = obstacle or _stack_obstacle(stack, x, batches[0].unasked, compiled)
    if reason is None and not compiled:
        batches = read_on_host(batches)
    if reason := reason or _mask_obstacle(batches, compiled):
        routing.note("packing", "padded", reason, stack.module)
        if skip and any(batch.padding is not None for batch in batches):
            stack.warn_of_padding(reason)
        return [padded(batch, x.device) for batch in batches]
    batches = _keeping_positions(stack, batches, skip)
    if not compiled:
        return _pack_if_it_pays(stack, x, batches)
    layouts = [_packed_when_compiled(batch, x.device) for batch in batches]
    return _note_packed(stack, x, batches[0].unasked, layouts)


def _keeping_positions(stack: "Stack", batches: Sequence[Batch], skip: bool) -> Sequence[Batch]:
    """Packing closes the gaps in a sequence, which must not happen where positions count."""
    spec = stack.spec
    if spec.is_disentangled:  # where a padded query attends to every position alike
        batches = [batches[0]._replace(whole_rows=True, keeps_gaps=True), *batches[1:]]
    # Attention's dropout goes by position, and another call may take the same batch padded.
    if spec.drops and (batches[0].unasked or not skip):
        return [batch._replace(pooled=True, keeps_gaps=True) for batch in batches]
    window = spec.narrowest_window
    # Under a compiler, a look at the length would tie its graph to one side of the window.
    hides = window is not None and (torch.compiler.is_compiling() or batches[0].length > window + 1)
    if hides or spec.position_bias is not None:
        return [batches[0]._replace(keeps_gaps=True), *batches[1:]]
    return batches


def _with_places(layout: Layout) -> Layout:
    assert layout.rows is not None
    return layout._replace(places=Places(layout.rows, layout.sequences * layout.length))


def _note_packed(stack: "Stack", x: Tensor, unasked: bool, layouts: list[Layout]) -> list[Layout]:
    routing.note("packing", "packed", module=stack.module)
    # The kernels go by a token's place at no cost. Torch's ops would have to draw the padded
    # batch's masks, which is worth it only where another call may compute the padding.
    if stack.spec.drops and unasked:  # torch's attention then draws as for the padded batch
        layouts = [layout._replace(longest=layout.length) for layout in layouts]
    if stack.spec.drops and (unasked or routing.has_all_kernels(x)):
        return [*map(_with_places, layouts)]
    return layouts


def _pack_if_it_pays(stack: "Stack", x: Tensor, batches: Sequence[Batch]) -> list[Layout]:
    masked = any(batch.padding is not None or batch.cuts is not None for batch in batches)
    always = _always_packs(stack, x, batches)
    if not masked and not always:  # as for a lone query, where microseconds count
        routing.note("packing", "padded", NO_PADDING, stack.module)
        return [padded(batch, x.device) for batch in batches]
    if not masked and all(one.batch_first and one.sequences * one.length for one in batches):
        layouts = [packed_whole(batch, x.device) for batch in batches]
        return _note_packed(stack, x, batches[0].unasked, layouts)
    choices = [_kept(batch) for batch in batches]
    positions = sum(kept.numel() for kept, _ in choices)
    saved = positions - sum(np.count_nonzero(kept.numpy()) for kept, _ in choices)
    least = 0 if x.is_cuda or stack.is_frozen else _LEAST_SAVING_ON_CPU
    if saved > least * positions or batches[0].cuts is not None or always:
        layouts = [_packed(batch, x.device, *choice) for batch, choice in zip(batches, choices)]
        return _note_packed(stack, x, batches[0].unasked, layouts)
    reason = "the batch has little padding to skip" if saved else NO_PADDING
    routing.note("packing", "padded", reason, stack.module)
    layouts = [padded(batch, x.device) for batch in batches]
    if not saved:
        return layouts
    # As when it is packed, a NaN in the padding must reach nothing.
    return [one._replace(blank=upload(~kept, x.device)) for one, (kept, _) in zip(layouts, choices)]
