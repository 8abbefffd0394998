"""Attention over packed sequences, by padding them again for the attention alone.

On the CPU, where reading the lengths is free, sequences of like length are padded together, so
that one long sequence does not make the whole batch quadratic in its length.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import attention
from .visibility import PackedSequences, Visibility

_LENGTH_STEP = 16


class Grid(NamedTuple):
    rows: Tensor  # (sequences, length): the packed row of each slot
    real: Tensor

    @staticmethod
    def of(starts: Tensor, longest: int, n_rows: int) -> "Grid":
        return _grid(starts[:-1], starts.diff(), longest, n_rows)

    def hidden(self, padding: Tensor | None) -> Tensor:
        """The slots that are no keys, given any (1, rows) padding among the packed ones."""
        return ~self.real if padding is None else ~self.real | padding[0][self.rows]

    def slots(self, n_rows: int) -> Tensor:
        """Each packed row's place in the flattened grid. A row of no sequence gets the first."""
        targets = torch.where(self.real, self.rows, n_rows).flatten()
        places = torch.arange(len(targets), device=targets.device)
        return places.new_zeros(n_rows + 1).scatter_(0, targets, places)[:n_rows]


def _grid(starts: Tensor, lengths: Tensor, longest: int, n_rows: int) -> Grid:
    offsets = torch.arange(max(longest, 1), device=starts.device)
    real = offsets < lengths[:, None]
    # A spare slot repeats its own sequence's first row, so no NaN can cross between sequences.
    return Grid((starts[:, None] + offsets * real).clamp(max=n_rows - 1), real)


def hidden_slots(visibility: Visibility, length: int) -> Tensor:
    """Of the keys, padded to `length`: the (sequences, length) padding, in which True hides."""
    assert visibility.sequences is not None
    starts, padding = visibility.sequences.key_starts, visibility.padding
    if padding is None:
        return torch.arange(length, device=starts.device) >= starts.diff()[:, None]
    return Grid.of(starts, length, padding.shape[1]).hidden(padding)


def _groups(
    sequences: PackedSequences, n_queries: int, n_keys: int, regroup: bool
) -> list[list[Grid]]:
    starts = torch.stack([sequences.query_starts, sequences.key_starts]).long()
    starts, lengths = starts[:, :-1], starts.diff()
    parts = [(starts, lengths, [sequences.longest_query, sequences.longest_key])]
    if regroup:
        # Steps of 16 up to 64 tokens, and of about a fifth beyond.
        steps = (lengths.amax(0).clamp(min=1) / _LENGTH_STEP).ceil()
        classes = torch.where(steps <= 4, steps, (4 * steps.log2()).ceil())
        members = [classes == value for value in classes.unique()]
        parts = [(starts[:, m], lengths[:, m], lengths[:, m].amax(1).tolist()) for m in members]
    return [
        [_grid(first[i], length[i], longest[i], n) for i, n in enumerate((n_queries, n_keys))]
        for first, length, longest in parts
    ]


def _gather(x: Tensor, grids: list[Grid]) -> list[Tensor]:
    # One gather for all groups, so that backward fills one buffer.
    rows = x[0].transpose(0, 1).index_select(0, torch.cat([g.rows.flatten() for g in grids]))
    pieces = rows.split([g.rows.numel() for g in grids]) if len(grids) > 1 else [rows]
    return [p.unflatten(0, g.rows.shape).transpose(1, 2) for p, g in zip(pieces, grids)]


def fallback(
    q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scale: float, dropout_p: float
) -> Tensor:
    """On (1, heads, tokens, dim) tensors."""
    _, padding, causal, sequences, distances, window = visibility
    assert sequences is not None

    def attend(keys: Grid, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        seen = Visibility(None, keys.hidden(padding), causal, None, distances, window)
        return attention.fallback(q, k, v, seen, scale, dropout_p)

    return by_groups(q, k, v, sequences, attend)


def by_groups(
    q: Tensor, k: Tensor, v: Tensor, sequences: PackedSequences, attend: Callable[..., Tensor]
) -> Tensor:
    """`attend` takes the keys' `Grid`, and the padded Q, K and V of a group of sequences."""
    regroup = q.device.type == "cpu" and not sequences.static and not torch.compiler.is_compiling()
    n_queries, n_keys = q.shape[2], k.shape[2]
    if n_queries == 0 or n_keys == 0 or len(sequences.query_starts) == 1:
        return attention.explicit(q, k[:, :, :0], v[:, :, :0])
    groups = _groups(sequences, n_queries, n_keys, regroup)
    queries, keys = [group[0] for group in groups], [group[1] for group in groups]
    outs = []
    for grid, *inputs in zip(keys, _gather(q, queries), _gather(k, keys), _gather(v, keys)):
        outs.append(attend(grid, *inputs).transpose(1, 2).flatten(0, 1))
    # Spare slots land in an extra row, which is cut off.
    targets = torch.cat([torch.where(g.real, g.rows, n_queries).flatten() for g in queries])
    packed = outs[0].new_zeros(n_queries + 1, *outs[0].shape[1:])
    packed = packed.index_copy_(0, targets, torch.cat(outs) if len(outs) > 1 else outs[0])
    return packed[:n_queries].transpose(0, 1)[None]
