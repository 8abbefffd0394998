"""Capturing CUDA graphs that share a memory pool, many times in the life of a process.

A captured matmul holds the address of cuBLAS's workspace, which torch caches per thread and stream
and frees when asked to, or from 2.12 on whenever a graph of that stream dies. Inductor makes it a
temporary of each graph by clearing all workspaces, and so frees those of anyone else's graphs. Here
nothing is cleared: our streams take their workspaces from a pool that serves nothing else and
outlives their graphs, so the address stays good whoever frees it.
"""

import gc
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import compat
from ..ops.arguments import autocast_dtype
from ..ops.routing import current_backend

_ONE_AT_A_TIME = threading.RLock()


class CaptureError(RuntimeError):
    """The work cannot be a graph, as when it reads a value. CUDA is usable as before."""


def numeric_modes(x: Tensor) -> Hashable:
    """The global settings that decide how a graph of work on `x` computes."""
    return current_backend(), autocast_dtype(x), torch.backends.cuda.matmul.fp32_precision


def uncached_autocast() -> torch.autocast:
    """The present autocast without its cache, which would be freed long before a graph is."""
    low, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    return torch.autocast("cuda", low, enabled, cache_enabled=False)


def _segments(pool: "compat.PoolHandle") -> list[dict[str, int]]:
    return [one for one in torch.cuda.memory_snapshot() if one["segment_pool_id"] == pool]


class _SideStream:
    """The stream that captures for another, and the pool of its workspaces."""

    def __init__(self, main: torch.cuda.Stream) -> None:
        # Graphs that may run at once must not share a workspace. Torch hands out 32 streams of each
        # priority in turn, so one of high priority is the least likely to be someone else's too.
        self.main, self.stream = main, torch.cuda.Stream(main.device, priority=-1)
        self.workspaces: compat.PoolHandle | None = None
        self.pools = 0  # of graphs, which use those workspaces

    def _set_up_workspaces(self) -> None:
        x, y = torch.zeros(2, 16, 16, device=self.main.device)
        is_held = self.workspaces is not None
        self.workspaces = self.workspaces or torch.cuda.graph_pool_handle()
        from_the_pool = compat.allocating_from(self.workspaces, release=is_held)
        with torch.autocast("cuda", enabled=False), from_the_pool:
            torch.mm(x, x, out=y), F.linear(x, x, x[0])  # cuBLAS, and cuBLASLt

    def release_workspaces(self) -> None:
        """Torch 2.11 still holds them after the last graph has died. Their pool then stays."""
        pool = self.workspaces
        if pool is not None and not any(one["active_size"] for one in _segments(pool)):
            compat.release_pool(pool, self.main.device)
            self.workspaces = None

    @contextmanager
    def working(self) -> Iterator[None]:
        # Pools and workspaces are set up for this thread alone, so backward must stay on it.
        single = torch.autograd.set_multithreading_enabled(False)
        with _ONE_AT_A_TIME, single, torch.cuda.device(self.main.device):
            collecting = gc.isenabled()
            gc.disable()  # collecting some dead graph in the middle of a capture would break it
            self.stream.wait_stream(self.main)
            try:
                with torch.cuda.stream(self.stream):
                    self._set_up_workspaces()
                    yield
            finally:
                self.main.wait_stream(self.stream)
                if collecting:
                    gc.enable()


_side_of = cache(_SideStream)


def _record(work: Callable[[], object], pool: "compat.PoolHandle | None") -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # The generator's state, made here, must stay usable outside inference mode. Other threads, such
    # as a data loader's, may go on using CUDA.
    with torch.inference_mode(False):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        work()
    except BaseException:
        with suppress(RuntimeError):  # its error says less than the first
            graph.capture_end()
        raise
    graph.capture_end()
    return graph


class Graph:
    def __init__(self, captured: torch.cuda.CUDAGraph, pool: "Pool") -> None:
        self.captured, self.pool = captured, pool

    def __call__(self) -> None:
        with _ONE_AT_A_TIME:  # a rehearsal on the side stream may be using its workspace
            self.captured.replay()

    def __del__(self, lock: AbstractContextManager[object] = _ONE_AT_A_TIME) -> None:
        with lock:  # or it would free the workspace of another thread's capture, midway
            del self.captured


class Pool:
    """Memory for graphs that replay on the current stream, and never need it at the same time."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.handle = device, torch.cuda.graph_pool_handle()
        self._keeper: torch.cuda.CUDAGraph | None = None
        with _ONE_AT_A_TIME:
            self._side = _side_of(torch.cuda.current_stream(device))
            self._side.pools += 1
        # Torch ends a pool with its last graph, and an empty graph draws a warning.
        self._keeper = self._captured(lambda: torch.zeros(1, device=device))

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_exiting() or not torch.cuda.is_initialized():  # as it is not in a forked worker
            return
        # With expandable segments, the allocator waits only for the side stream before it unmaps
        # this memory. The last replay is on the main one.
        self._side.main.synchronize()
        with _ONE_AT_A_TIME:
            self._keeper = None
            self._side.pools -= 1
            if not self._side.pools:
                self._side.release_workspaces()

    def reserved_bytes(self) -> int:
        return sum(segment["total_size"] for segment in _segments(self.handle))

    @contextmanager
    def memory(self) -> Iterator[None]:
        """A block that runs at once, and takes its memory from here."""
        with self._side.working(), compat.allocating_from(self.handle, release=True):
            yield

    def capture(self, work: Callable[[], object]) -> Graph:
        """Record `work`, which must have run once already.

        `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
        """
        return Graph(self._captured(work), self)

    def _captured(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        with self._side.working():
            try:
                return _record(work, self.handle)
            except BaseException as error:
                # A failed capture leaves the allocator and the generator believing it goes on.
                with suppress(RuntimeError):
                    compat.stop_allocating_from(self.handle)
                _record(lambda: torch.zeros(1, device=self.device), None)
                if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, Exception):
                    raise
                raise CaptureError(str(error).partition("\n")[0] or type(error).__name__) from error
