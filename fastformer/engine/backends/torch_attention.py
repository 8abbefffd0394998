"""Torch's attention on a GPU that our kernels do not serve, at about stock's host time.

The mask, and the indices that pad a packed batch, are made once for all layers. Each view is a node
of autograd, and costs the host about half a launch, so there are as few as can be.
"""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.attention import Visibility, merge_heads, split_inputs
from ...reference import attention
from ...reference.packed_attention import Grid
from ..context import Context, Projected
from ..plan import Attend


def applies(op: Attend, context: Context, projected: Projected) -> bool:
    """All else takes the general route of `ops.attention`."""
    if torch.compiler.is_compiling() or context.request.maps is not None or op.scale <= 0:
        return False
    given = [x for x in projected if x is not None]
    is_batch = given[0].dim() == 3 or context.layout.starts is not None
    return is_batch and all(x.numel() and x.dtype is given[0].dtype for x in given)


def _padded(x: Tensor, grid: Grid) -> Tensor:
    """From packed rows to (sequences, length, width)."""
    return x.index_select(0, grid.rows.view(-1)).view(*grid.rows.shape, -1)


class TorchAttention:
    """For a call's attentions of one kind, which all see the same keys."""

    def __init__(self, op: Attend, context: Context, projected: Projected) -> None:
        self.keys, self.axis = context.keys(op), 0 if context.layout.batch_first else 1
        self.grids: tuple[Grid, Grid] | None = None  # of packed queries, and of their keys
        self.masks: tuple[Tensor | None, Tensor | None] | None = None
        self.may_be_blind = True  # whether a query that counts may see no key
        if (sequences := self.keys.sequences) is not None:
            q, k, _ = projected
            self.tokens = len(q)
            queries = keys = Grid.of(sequences.query_starts, sequences.longest_query, len(q))
            if op.cross and k is not None:
                keys = Grid.of(sequences.key_starts, sequences.longest_key, len(k))
            self.grids, self.may_be_blind = (
                (queries, keys),
                op.cross or self.keys.padding is not None,
            )
            self.keys = self.keys._replace(padding=keys.hidden(self.keys.padding), sequences=None)
        self.is_causal = self.keys.causal and self.keys._replace(causal=False).is_plain()

    @cached_property
    def slots(self) -> Tensor:
        assert self.grids is not None
        return self.grids[0].slots(self.tokens)

    def _masks(self, q: Tensor, k: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """What is added to the scores, and the queries whose output has to be zeroed."""
        if self.is_causal or (mask := attention.dense_mask(q, k, self.keys)) is None:
            return None, None
        mask, blind = attention.open_blind_rows(mask, q.dtype)
        return attention.additive_mask(q, k, Visibility(mask)), blind if self.may_be_blind else None

    def _heads(self, op: Attend, projected: Projected) -> list[Tensor]:
        (q, k, v), axis = projected, self.axis
        if self.grids is not None:
            q, axis = _padded(q, self.grids[0]), 0
            k, v = (None if x is None else _padded(x, self.grids[1]) for x in (k, v))
        q, k, v = split_inputs(q, k, v, op.heads, axis, op.kv_heads)
        # With a mask, torch's fused kernels take no grouped keys.
        return [q, attention.ungroup(k, op.heads), attention.ungroup(v, op.heads)]

    def __call__(self, op: Attend, projected: Projected) -> Tensor:
        q, k, v = self._heads(op, projected)
        mask, blind = self.masks = self.masks or self._masks(q, k)
        rate = 0.0 if op.dropout is None else op.dropout.rate
        out = F.scaled_dot_product_attention(q, k, v, mask, rate, self.is_causal, scale=op.scale)
        out = out if blind is None else out.masked_fill(blind, 0)
        if self.grids is None:
            return merge_heads(out, True, self.axis)
        return out.transpose(1, 2).reshape(-1, op.heads * op.head_dim).index_select(0, self.slots)
