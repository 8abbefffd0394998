"""DeBERTa's disentangled attention, on (batch, heads, rows, dim) tensors.

With b the bucket of the distance from query i to key j, the score is

    scale * (q[i] . k[j] + position_queries[b] . k[j] + q[i] . position_keys[b])

A query that is padding attends to every position alike, padding included, since DeBERTa gives all
of its scores the same least value.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Positions(NamedTuple):
    """Each table is (heads, buckets, dim). One that is None leaves its term out."""

    queries: Tensor | None
    keys: Tensor | None
    # For each key less query from -reach to reach. Those beyond are like the ends.
    buckets: Tensor | None


def _terms(x: Tensor, table: Tensor, buckets: Tensor) -> Tensor:
    """Each row of `x` times the table's rows that `buckets` names for it."""
    batch, _, rows, _ = x.shape
    products = x.transpose(0, 1).flatten(1, 2) @ table.mT  # so the table is not copied per sequence
    products = products.unflatten(1, (batch, rows)).transpose(0, 1)
    return products.gather(-1, buckets.expand(*x.shape[:2], -1, -1))


def weights(
    q: Tensor, k: Tensor, positions: Positions, scale: float,
    padding: Tensor | None = None, exists: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The softmax of the scores, before dropout.

    `padding` is (batch, rows). So is `exists`, in which False marks a slot that is no position.
    """
    q = q * scale  # ahead of the matmuls, whose results might otherwise overflow float16
    scores = q @ k.mT
    if positions.buckets is not None:
        reach, steps = len(positions.buckets) // 2, torch.arange(q.shape[2], device=q.device)
        buckets = positions.buckets.long()[(steps - steps[:, None]).clamp(-reach, reach) + reach]
        if positions.queries is not None:
            scores = scores + _terms(k, positions.queries * scale, buckets.T).mT
        if positions.keys is not None:
            scores = scores + _terms(q, positions.keys, buckets)
    least = torch.finfo(scores.dtype).min
    if padding is not None:
        scores = scores.masked_fill(padding[:, None, None, :] | padding[:, None, :, None], least)
    if exists is not None:  # a sequence with no position at all would have a softmax of NaN
        absent = ~exists & exists.any(1, keepdim=True)
        scores = scores.masked_fill(absent[:, None, None, :], -torch.inf)
    return scores.softmax(-1)


def explicit(
    q: Tensor, k: Tensor, v: Tensor, positions: Positions, scale: float,
    padding: Tensor | None = None, dropout: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`dropout` multiplies the weights: 0 or 1 / (1 - p)."""
    attended = weights(q, k, positions, scale, padding)
    return (attended if dropout is None else attended * dropout).to(v.dtype) @ v
