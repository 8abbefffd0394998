"""A copy whose target is read from device memory, so that it can change between replays."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import Launch

_BLOCK = 4096
ALIGNMENT = 16  # of a vector's length, which lets the kernel move 16 bytes at a time


@triton.jit(do_not_specialize=["slot", "count"])
def copy_to_address(Addresses, Source, slot, count, BLOCK: tl.constexpr):
    address = tl.load(Addresses + slot)
    target = tl.multiple_of(tl.abs(address).to(Source.dtype), 16)
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = cells < count // 16 * 16
    values = tl.load(Source + cells, mask=inside)
    if address < 0:
        values += tl.load(target + cells, mask=inside)
    tl.store(target + cells, values, mask=inside)


def deliver(addresses: Tensor, slot: int, source: Tensor) -> None:
    """Copy a vector to the int64 `addresses[slot]`, which is a multiple of 16.

    An address that is given negated has the vector added to what it holds.
    """
    count = source.numel()
    Launch(copy_to_address, (-(-count // _BLOCK), 1), slot, count, _BLOCK)(addresses, source)
