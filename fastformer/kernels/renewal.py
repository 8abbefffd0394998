"""Renewing copies of weights whose originals have changed, without the host learning which.

One kernel compares a sample of each original with what it saw last time. A second copies those
that differ, and returns at once for the others. They are apart because every program of a copy has
to go by the same verdict.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import Launch

_BLOCK = 2048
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


_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Renewal:
    """For contiguous tensors of one dtype, and their copies of one dtype. It holds neither."""

    def __init__(self, copies: Sequence[Tensor], originals: Sequence[Tensor], samples: int) -> None:
        pairs = [(x, copy) for x, copy in zip(originals, copies) if x.numel()]
        rows = [(x.data_ptr(), copy.data_ptr(), x.numel()) for x, copy in pairs]
        like, count = originals[0], len(rows)
        table = torch.tensor(rows, dtype=torch.int64, device="cpu").pin_memory()
        self.device, self.table = like.device, table.to(like.device, non_blocking=True)
        # As integers, so that a NaN equals itself.
        bits = torch.int32 if like.itemsize == 4 else torch.int16
        self.seen = like.new_zeros(count, samples, dtype=bits)
        self.changed = like.new_zeros(count, dtype=torch.int32)
        kinds = (_TYPES[like.dtype], _TYPES[copies[0].dtype])
        with torch.cuda.device(self.device):
            self.find = Launch(find_changed_weights, (count, 1), samples)
            self.copy = Launch(
                copy_changed_weights, (count * _PROGRAMS, 1), *kinds, _PROGRAMS, _BLOCK
            )

    def __call__(self) -> None:
        with torch.cuda.device(self.device):
            self.find(self.changed, self.seen, self.table)
            self.copy(self.changed, self.table)
