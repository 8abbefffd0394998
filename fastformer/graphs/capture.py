"""Capturing CUDA graphs that share a memory pool, many times in the life of a process."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from .. import _compat

_ONE_AT_A_TIME = threading.Lock()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _undisturbed() -> Iterator[None]:
    with _ONE_AT_A_TIME:
        # Collecting some dead graph in the middle of a capture would break the capture.
        collecting = gc.isenabled()
        gc.disable()
        # As in Inductor, cuBLAS's workspace becomes a temporary of each graph. A cached one can be
        # freed under a live graph, which torch 2.14 does whenever any other graph dies.
        _compat.clear_cublas_workspaces()
        try:
            yield
        finally:
            _compat.clear_cublas_workspaces()
            if collecting:
                gc.enable()


class Pool:
    """Memory for graphs that never need it at the same time."""

    def __init__(self) -> None:
        self._latest: torch.cuda.CUDAGraph | None = None  # a pool dies with its last graph

    def capture(self, work: Callable[[], None], device: torch.device) -> Callable[[], None]:
        """Record `work`, which must have run once already, and return what replays it.

        `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
        """
        graph, stream = torch.cuda.CUDAGraph(), _stream(device)
        current = torch.cuda.current_stream(device)
        with _undisturbed(), torch.cuda.device(device), torch.cuda.stream(stream):
            stream.wait_stream(current)
            # The generator's state, made here, must stay usable outside inference mode. Other
            # threads, such as a data loader's, may go on using CUDA.
            with torch.inference_mode(False):
                pool = None if self._latest is None else self._latest.pool()
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
            current.wait_stream(stream)
            self._latest = graph
        return graph.replay
