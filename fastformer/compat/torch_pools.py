"""Allocating from the memory pool of CUDA graphs, outside a capture."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from . import names
from .probes import first_missing

if TYPE_CHECKING:
    PoolHandle = torch.cuda._POOL_HANDLE
else:
    PoolHandle = tuple[int, int]


def graph_obstacle() -> str | None:
    """Why no graph can be captured. A capture needs the pools, and a `replica` of what it calls."""
    return first_missing(*names.POOL_FUNCTIONS, "_modules", "_parameters")


@contextmanager
def allocating_from(pool: PoolHandle, release: bool = False) -> Iterator[None]:
    """This thread's memory comes from a graph pool. Without `release`, that lives for good."""
    device = torch.cuda.current_device()
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        stop_allocating_from(pool)
        if release:
            torch._C._cuda_releasePool(device, pool)


def stop_allocating_from(pool: PoolHandle) -> None:
    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
