"""A copy whose target is read from device memory, so that it can change between replays."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import Launch

_BLOCK = 4096
ALIGNMENT = 16  # of offsets and counts, in elements


@triton.jit(do_not_specialize=["offset", "count"])
def deliver_kernel(Address, Source, offset, count, BLOCK: tl.constexpr):
    target = tl.multiple_of(tl.load(Address).to(Source.dtype), 16)
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = cells < count // 16 * 16
    tl.store(target + offset // 16 * 16 + cells, tl.load(Source + cells, mask=inside), mask=inside)


def deliver(address: Tensor, offset: int, source: Tensor) -> None:
    """Copy a vector to `offset` elements past the int64 `address`, which is a multiple of 16."""
    count = source.numel()
    Launch(deliver_kernel, (-(-count // _BLOCK), 1), offset, count, _BLOCK)(address, source)
