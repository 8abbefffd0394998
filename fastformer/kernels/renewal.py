"""Renewing copies of weights whose originals have changed, without the host learning which.

One kernel compares a sample of each original with what it saw last time. A second copies those
that differ, and returns at once for the others. They are apart because every program of a copy has
to go by the same verdict.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import Launch

_BLOCK = 2048
_MERGE_BLOCK = 512
_PROGRAMS = 16  # for each weight


@triton.jit
def find_changed_weights(Changed, Seen, Table, SAMPLES: tl.constexpr):
    """`Table` has a row for each weight: the original's address, the copy's, and their length."""
    weight = tl.program_id(0)
    original = tl.load(Table + 3 * weight).to(Seen.dtype)
    last = tl.load(Table + 3 * weight + 2) - 1
    samples = tl.arange(0, SAMPLES)
    now = tl.load(original + samples.to(tl.int64) * last // (SAMPLES - 1))
    before = tl.load(Seen + weight * SAMPLES + samples)
    tl.store(Changed + weight, tl.max((now != before).to(tl.int32)))
    tl.debug_barrier()  # warps may hold the same samples
    tl.store(Seen + weight * SAMPLES + samples, now)


@triton.jit
def copy_changed_weights(
    Changed, Table, SOURCE: tl.constexpr, TARGET: tl.constexpr,
    PROGRAMS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    weight, program = tl.program_id(0) // PROGRAMS, tl.program_id(0) % PROGRAMS
    if tl.load(Changed + weight) != 0:
        original = tl.load(Table + 3 * weight).to(tl.pointer_type(SOURCE))
        copy = tl.load(Table + 3 * weight + 1).to(tl.pointer_type(TARGET))
        length = tl.load(Table + 3 * weight + 2)
        for start in range(program.to(tl.int64) * BLOCK, length, PROGRAMS * BLOCK):
            cells = start + tl.arange(0, BLOCK)
            values = tl.load(original + cells, mask=cells < length)
            tl.store(copy + cells, values.to(tl.float32).to(TARGET), mask=cells < length)


@triton.jit
def merge_changed_weights(
    BaseChanged, AdapterChanged, Bases, Merges, Adapters, Scales,
    BASE: tl.constexpr, ADAPTER: tl.constexpr, TARGET: tl.constexpr,
    PROGRAMS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`copy = base + scale * up @ down`, summed over a weight's adapters in float32.

    `Merges` has a row for each weight: its width, its first adapter, and the one past its last.
    `Adapters` is a table of watched weights, in which each `down` is followed by its `up`.
    """
    weight, program = tl.program_id(0) // PROGRAMS, tl.program_id(0) % PROGRAMS
    first, end = tl.load(Merges + 3 * weight + 1), tl.load(Merges + 3 * weight + 2)
    changed = tl.load(BaseChanged + weight)
    for index in range(2 * first, 2 * end):
        changed |= tl.load(AdapterChanged + index)
    if changed != 0:
        base = tl.load(Bases + 3 * weight).to(tl.pointer_type(BASE))
        copy = tl.load(Bases + 3 * weight + 1).to(tl.pointer_type(TARGET))
        length, width = tl.load(Bases + 3 * weight + 2), tl.load(Merges + 3 * weight)
        for start in range(program.to(tl.int64) * BLOCK, length, PROGRAMS * BLOCK):
            cells = start + tl.arange(0, BLOCK)
            inside, rows, columns = cells < length, cells // width, cells % width
            total = tl.load(base + cells, mask=inside).to(tl.float32)
            for adapter in range(first, end):
                down = tl.load(Adapters + 6 * adapter).to(tl.pointer_type(ADAPTER))
                up = tl.load(Adapters + 6 * adapter + 3).to(tl.pointer_type(ADAPTER))
                rank = tl.load(Adapters + 6 * adapter + 2) // width
                update = tl.zeros((BLOCK,), tl.float32)
                for r in range(rank):
                    left = tl.load(up + rows * rank + r, mask=inside).to(tl.float32)
                    update += left * tl.load(down + r * width + columns, mask=inside).to(tl.float32)
                total += tl.load(Scales + adapter) * update
            tl.store(copy + cells, total.to(TARGET), mask=inside)


_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def _uploaded(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    return (
        torch.tensor(values, dtype=dtype, device="cpu").pin_memory().to(device, non_blocking=True)
    )


class _Watch:
    """Finds out which of some contiguous tensors of one dtype have changed. It holds none."""

    def __init__(self, copies: Sequence[Tensor], originals: Sequence[Tensor], samples: int) -> None:
        rows = [(x.data_ptr(), copy.data_ptr(), x.numel()) for x, copy in zip(originals, copies)]
        like, count = originals[0], len(rows)
        self.table = _uploaded(rows, torch.int64, like.device)
        # As integers, so that a NaN equals itself.
        bits = torch.int32 if like.itemsize == 4 else torch.int16
        self.seen = like.new_zeros(count, samples, dtype=bits)
        self.changed = like.new_zeros(count, dtype=torch.int32)
        self.find = Launch(find_changed_weights, (count, 1), samples)

    def __call__(self) -> Tensor:
        self.find(self.changed, self.seen, self.table)
        return self.changed


class Renewal:
    """For contiguous tensors of one dtype, and their copies of one dtype. It holds neither."""

    def __init__(self, copies: Sequence[Tensor], originals: Sequence[Tensor], samples: int) -> None:
        self.device, kinds = (
            originals[0].device,
            (_TYPES[originals[0].dtype], _TYPES[copies[0].dtype]),
        )
        copies, originals = ([x for x in side if x.numel()] for side in (copies, originals))
        grid = (len(copies) * _PROGRAMS, 1)
        with torch.cuda.device(self.device):
            self.watch = _Watch(copies, originals, samples)
            self.copy = Launch(copy_changed_weights, grid, *kinds, _PROGRAMS, _BLOCK)

    def __call__(self) -> None:
        with torch.cuda.device(self.device):
            self.copy(self.watch(), self.watch.table)


class Merge(NamedTuple):
    copy: Tensor
    base: Tensor
    adapters: Sequence[tuple[Tensor, Tensor, float]]  # each one's down, up and scale


class MergeRenewal:
    """The same for copies that have adapters merged in. The merges must be alike in dtypes."""

    def __init__(self, merges: Sequence[Merge], samples: int) -> None:
        copies, bases, adapters = zip(*merges)
        factors = [x for own in adapters for down, up, _ in own for x in (down, up)]
        ends = [*accumulate(map(len, adapters))]
        rows = [(base.shape[1], first, end) for base, first, end in zip(bases, [0, *ends], ends)]
        self.device, grid = bases[0].device, (len(merges) * _PROGRAMS, 1)
        self.merges = _uploaded(rows, torch.int64, self.device)
        scales = [scale for own in adapters for _, _, scale in own]
        self.scales = _uploaded(scales, torch.float32, self.device)
        kinds = [_TYPES[tensors[0].dtype] for tensors in (bases, factors, copies)]
        with torch.cuda.device(self.device):
            self.bases, self.adapters = (
                _Watch(copies, bases, samples),
                _Watch(factors, factors, samples),
            )
            self.merge = Launch(merge_changed_weights, grid, *kinds, _PROGRAMS, _MERGE_BLOCK)

    def __call__(self) -> None:
        with torch.cuda.device(self.device):
            tables = (self.bases.table, self.merges, self.adapters.table, self.scales)
            self.merge(self.bases(), self.adapters(), *tables)
