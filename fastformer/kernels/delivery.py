"""A copy whose target is read from device memory, so that it can change between replays."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import Launch

_BLOCK = 4096
ALIGNMENT = 16  # of a vector's length, which lets the kernel move 16 bytes at a time


@triton.jit(do_not_specialize=["slot", "count"])
def copy_to_address(Addresses, Source, slot, count, BLOCK: tl.constexpr):
    target = tl.multiple_of(tl.load(Addresses + slot).to(Source.dtype), 16)
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = cells < count // 16 * 16
    tl.store(target + cells, tl.load(Source + cells, mask=inside), mask=inside)


def deliver(addresses: Tensor, slot: int, source: Tensor) -> None:
    """Copy a vector to the int64 `addresses[slot]`, which is a multiple of 16."""
    count = source.numel()
    Launch(copy_to_address, (-(-count // _BLOCK), 1), slot, count, _BLOCK)(addresses, source)
