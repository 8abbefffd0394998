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
    """Why no graph can be captured.

    A graph needs the pools, a `replica` of what it calls, `version_of` and `backward_pass_id`.
    """
    needed = ("_modules", "_parameters", "_version", "_current_graph_task_id")
    return first_missing(*names.POOL_FUNCTIONS, *needed)


@contextmanager
def allocating_from(pool: PoolHandle, release: bool = False) -> Iterator[None]:
    """This thread's memory comes from a graph pool. Without `release`, that is kept alive."""
    device = torch.cuda.current_device()
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        stop_allocating_from(pool)
        if release:
            torch._C._cuda_releasePool(device, pool)


def release_pool(pool: PoolHandle, device: torch.device) -> None:
    """One that `allocating_from` has kept."""
    torch._C._cuda_releasePool(device.index, pool)


def stop_allocating_from(pool: PoolHandle) -> None:
    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
