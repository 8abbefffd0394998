"""Capturing CUDA graphs that share a memory pool, many times in the life of a process.

A captured matmul holds the address of cuBLAS's workspace, which torch caches per thread and stream
and frees when asked to, or from 2.12 on whenever a graph of that stream dies. Inductor makes it a
temporary of each graph by clearing all workspaces, and so frees those of anyone else's graphs. Here
nothing is cleared: our streams take their workspaces from a pool that is never released and serves
nothing else, so the address stays good whoever frees it.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache

import torch
import torch.nn.functional as F

from .. import compat

_ONE_AT_A_TIME = threading.RLock()


class CaptureError(RuntimeError):
    """The work cannot be a graph, as when it reads a value. CUDA is usable as before."""


@cache
def _side(replay_stream: torch.cuda.Stream) -> tuple[torch.cuda.Stream, "compat.PoolHandle"]:
    """The stream that captures for another, and the pool of its workspaces.

    Graphs that may run at once must not share a workspace. Torch hands out 32 streams of each
    priority in turn, so one of high priority is the least likely to be someone else's too.
    """
    return torch.cuda.Stream(replay_stream.device, priority=-1), torch.cuda.graph_pool_handle()


@contextmanager
def _on_the_side(device: torch.device) -> Iterator[None]:
    current = torch.cuda.current_stream(device)
    # Pools and workspaces are set up for this thread alone, so backward must stay on it.
    single = torch.autograd.set_multithreading_enabled(False)
    with _ONE_AT_A_TIME, single, torch.cuda.device(device):
        stream, workspaces = _side(current)
        collecting = gc.isenabled()
        gc.disable()  # collecting some dead graph in the middle of a capture would break it
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                x, y = torch.zeros(2, 16, 16, device=device)
                with torch.autocast("cuda", enabled=False), compat.allocating_from(workspaces):
                    torch.mm(x, x, out=y), F.linear(x, x, x[0])  # cuBLAS, and cuBLASLt
                yield
        finally:
            current.wait_stream(stream)
            if collecting:
                gc.enable()


class Graph:
    def __init__(self) -> None:
        self.captured = torch.cuda.CUDAGraph()

    def __call__(self) -> None:
        with _ONE_AT_A_TIME:  # a rehearsal on the side stream may be using its workspace
            self.captured.replay()

    def __del__(self, lock: AbstractContextManager[object] = _ONE_AT_A_TIME) -> None:
        with lock:  # or it would free the workspace of another thread's capture, midway
            vars(self).clear()


class Pool:
    """Memory for graphs that never need it at the same time."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.handle = device, torch.cuda.graph_pool_handle()
        # A pool dies with its last graph, and an empty one draws a warning.
        self._keeper = self.capture(lambda: torch.zeros(1, device=device))

    @contextmanager
    def memory(self) -> Iterator[None]:
        """A block that runs at once, and takes its memory from here."""
        with _on_the_side(self.device), compat.allocating_from(self.handle, release=True):
            yield

    def capture(self, work: Callable[[], object]) -> Graph:
        """Record `work`, which must have run once already, for replay on the current stream.

        `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
        """
        with _on_the_side(self.device):
            try:
                return self._record(work, self.handle)
            except Exception as error:
                # A failed capture leaves the allocator and the generator believing it goes on.
                with suppress(RuntimeError):
                    compat.stop_allocating_from(self.handle)
                self._record(lambda: torch.zeros(1, device=self.device), None)
                raise CaptureError(str(error).partition("\n")[0] or type(error).__name__) from error

    @staticmethod
    def _record(work: Callable[[], object], pool: "compat.PoolHandle | None") -> Graph:
        graph = Graph()
        # The generator's state, made here, must stay usable outside inference mode. Other
        # threads, such as a data loader's, may go on using CUDA.
        with torch.inference_mode(False):
            graph.captured.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):  # its error says less than the first
                graph.captured.capture_end()
            raise
        graph.captured.capture_end()
        return graph
