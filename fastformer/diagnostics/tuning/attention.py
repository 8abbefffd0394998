"""A contest for each kernel of each row of the attention tables."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import tuned
from ...kernels.attention import tiles
from ...kernels.target import architecture
from ...kernels.tuned import Choice
from ...ops import attention as op
from ...reference import attention as reference
from ..clock import Step
from ..selfcheck import worst_result
from .session import Contest

_RATE, _REACH, _MOST_CANDIDATES = 0.1, 128, 12
_LONG = 2048
TWO_KERNELS: Choice = ()  # in place of a joint kernel


class Row(NamedTuple):
    dim: int
    length: int  # sequences have 20% to 90% of it
    dtype: torch.dtype
    dense: bool

    def lengths(self, count: int) -> Tensor:
        return (torch.linspace(0.2, 0.9, count) * self.length).int()


def _starts(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0)).to("cuda", torch.int32)


def _workload(row: Row, backward: bool, tokens: int) -> Step:
    """Packed sequences with dropout, and in the table for dense masks T5's bias."""
    lengths, heads = row.lengths(max(2, 2 * tokens // row.length)), 768 // row.dim
    qkv = torch.randn(int(lengths.sum()), 3 * 768, dtype=row.dtype, device="cuda")
    starts, seed = _starts(lengths), torch.tensor([1], device="cuda")
    bias = torch.randn(heads, 2 * _REACH + 1, device="cuda") if row.dense else None
    mask = padding = None
    causal, scale, batch_axis = False, 0.1, 0
    tensors = (qkv, None, None, mask, padding, starts, starts, seed)
    inputs = (*tensors, _RATE, causal, scale, heads, batch_axis, bias)
    if not backward:
        return partial(op.forward, *inputs)
    out, stats = op.forward(*inputs)
    return partial(op.backward, torch.randn_like(out), out, stats, row.dense, *inputs)


def _dropout_factors(q: Tensor, seed: Tensor) -> Tensor:
    """As the default tiles draw them. With equal scores, one-hot values show which were kept."""
    length, dim = q.shape[2:]
    blank, keys = torch.zeros_like(q), op.Visibility()
    one_hot = torch.eye(length, dim * math.ceil(length / dim)).to(q).expand(*q.shape[:2], -1, -1)
    with tuned.trying(q.get_device(), {}):
        kept = [
            op.attend(blank, blank, values.contiguous(), keys, dropout_p=_RATE, seed=seed) != 0
            for values in one_hot.split(dim, -1)
        ]
    return torch.cat(kept, -1)[..., :length].double() / (1 - _RATE)


def _is_right(row: Row) -> bool:
    """Packed as it was timed, and then padded with the masks that take the most shared memory."""
    lengths = row.lengths(2)
    length, starts, seed = int(lengths.max()), _starts(lengths), torch.tensor([7], device="cuda")
    real = (torch.arange(length) < lengths[:, None]).cuda()
    qkv = [torch.randn(2, 2, length, row.dim, dtype=row.dtype, device="cuda") for _ in range(3)]
    dropout = _dropout_factors(qkv[0], seed)
    attend = partial(op.attend, dropout_p=_RATE, seed=seed)

    def pack(x: Tensor) -> Tensor:
        return x.transpose(1, 2)[real].transpose(0, 1)[None]

    def packed(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        sequences = op.PackedSequences(starts, starts, length, length)
        bias = None if bias is None else bias.float()
        return attend(pack(q), pack(k), pack(v), op.Visibility(sequences=sequences, distances=bias))

    def packed_explicit(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        mask = reference.with_distances(q, k, None, bias)
        return pack(reference.explicit(q, k, v, mask, ~real, dropout=dropout))

    def padded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return attend(q, k, v, op.Visibility(mask, ~real, causal=True))

    padded_explicit = partial(reference.explicit, padding=~real, causal=True, dropout=dropout)
    bias = [torch.randn(2, 2 * _REACH + 1).to(qkv[0])] * row.dense
    mask = [torch.randn(1, 1, length, length, device="cuda")] * row.dense
    return (
        worst_result(packed, packed_explicit, qkv + bias, grads=True).ok
        and worst_result(padded, padded_explicit, qkv + mask, grads=True).ok
    )


def _candidates(row: Row, kernel: str, default: tiles.Tile) -> list[Choice]:
    """A program owns some rows with some warps, and loops over tiles of the other side."""
    if row.length <= 96 or row.dense or row.dtype == torch.float32 or row.dim > 128:
        owned, others, stages = [(16, 1), (16, 2), (32, 2), (32, 4), (64, 4)], [16, 32, 64], [1]
    else:
        owned, others, stages = [(64, 4), (128, 4), (128, 8)], [16, 32, 64, 128], [2, 3]
    if row.dim <= 32:  # see `tiles._NARROW`
        owned = [(16, 1), (32, 1), (32, 2), (64, 2)]
    found = [
        (other, own, warps, depth) if kernel == "key_value" else (own, other, warps, depth)
        for (own, warps), other, depth in itertools.product(owned, others, stages)
        if own == other or kernel != "joint"
        if own >= other or not (row.dense and kernel == "query")  # see `distances.add_diagonals`
    ]
    found.sort(key=lambda tile: sum(abs(math.log2(a / b)) for a, b in zip(tile, default)))
    return [TWO_KERNELS, *found] if kernel == "joint" else [*found[:_MOST_CANDIDATES]]


def _describe(choice: Choice) -> str:
    return "{} x {}, {} warps, {} stages".format(*choice) if choice else "two kernels"


def _row_contests(table: str, key: tuple[int, float], row: Row) -> Iterator[Contest]:
    name = partial(tiles.choice_name, table, key)
    for kernel, default in tiles.TABLES[table][key]._asdict().items():
        if default is None:
            continue
        backward, apart = kernel != "forward", kernel in ("query", "key_value")
        long = partial(_workload, row._replace(length=_LONG), backward)
        yield Contest(
            name(kernel),
            tuple(default),
            _candidates(row, kernel, default),
            partial(_workload, row, backward),
            partial(_is_right, row),
            _describe,
            beside={name("joint"): TWO_KERNELS} if apart else {},
            other_workload=long if key[1] == tiles.ANY else None,
        )


def contests(device: torch.device) -> tuple[list[Contest], list[Contest]]:
    """Those of half precision at head dimension 64, and the rest."""
    common: list[Contest] = []
    rare: list[Contest] = []
    for dtype, dense in ((torch.bfloat16, False), (torch.float32, False), (torch.bfloat16, True)):
        table = tiles.table_name(architecture(device), dtype, dense)
        for dim, longest in tiles.TABLES[table]:
            # A row for any length is timed well beyond those of the rows before it.
            before = [n for d, n in tiles.TABLES[table] if d >= dim and n < longest]
            row = Row(dim, int(min(longest, max([256, *(2 * n for n in before)]))), dtype, dense)
            is_common = dim == 64 and dtype == torch.bfloat16 and not dense
            (common if is_common else rare).extend(_row_contests(table, (dim, longest), row))
    return common, rare
