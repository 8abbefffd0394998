"""What a piece of code asks of the simulated GPU, and how long the host takes to ask it."""

import ctypes
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

ACTIVE = "SIMULATED_GPU_TORCH" in os.environ


class Event(NamedTuple):
    # launch, copy, wait, op (one of torch's), capture (a launch that a graph records), replay,
    # or node (a launch inside a replay)
    kind: str
    name: str
    bytes: int  # of an op's tensors, of a copy, or of the sectors that an executed kernel touched
    flops: int  # of matrix products
    instructions: int  # per warp, of an executed kernel


class Trace(list[Event]):
    def count_of(self, *kinds: str) -> int:
        return sum(event.kind in kinds for event in self)

    def names(self, *kinds: str) -> Counter[str]:
        return Counter(event.name for event in self if event.kind in kinds)


_open_traces: list[Trace] = []


@cache
def driver() -> ctypes.CDLL:
    if not ACTIVE:
        raise RuntimeError("this process is not on the simulator: use `python -m tests.simulator`")
    library = ctypes.CDLL("libcuda.so.1")
    library.simulated_gpu_end_trace.restype = ctypes.c_char_p
    library.simulated_gpu_device_seconds.restype = ctypes.c_double
    return library


def attach() -> None:
    """The first allocation attaches the simulator to torch, which resets SDPA's back ends."""
    import torch

    torch.empty(1, device="cuda")


def check_kernels() -> None:
    """On sm_75 the package checks its kernels at their first use, which takes values."""
    import torch

    if all(torch.cuda.get_device_capability(i) >= (8, 0) for i in range(torch.cuda.device_count())):
        return
    from fastformer.ops import turing

    before = driver().simulated_gpu_set_values(1)
    for index in filter(turing.is_turing, range(torch.cuda.device_count())):
        for group in turing.GROUPS:
            turing.obstacle(index, group)
    driver().simulated_gpu_set_values(before)


def _collect() -> None:
    """The device has one log, so each open trace takes a copy whenever one begins or ends."""
    rows = (line.split("\t") for line in driver().simulated_gpu_end_trace().decode().splitlines())
    events = [Event(kind, name, *map(int, counts)) for kind, name, *counts in rows]
    for open_trace in _open_traces:
        open_trace.extend(events)


@contextmanager
def tracing() -> Iterator[Trace]:
    """The events of all threads inside the block, complete once it ends. Blocks may nest."""
    if _open_traces:
        _collect()
    _open_traces.append(Trace())
    driver().simulated_gpu_begin_trace()
    try:
        yield _open_traces[-1]
    finally:
        _collect()
        _open_traces.pop()
        if _open_traces:
            driver().simulated_gpu_begin_trace()


def trace(work: Callable[[], object]) -> Trace:
    with tracing() as events:
        work()
    return events


def host_seconds(work: Callable[[], object]) -> float:
    """CPU time of the whole process, less the simulator's. A real driver adds some per launch."""
    device_seconds = driver().simulated_gpu_device_seconds
    start = time.process_time() - device_seconds()
    work()
    return time.process_time() - device_seconds() - start


@contextmanager
def without_values() -> Iterator[None]:
    """Skip kernels and floating-point work, and let SDPA choose as it does on a GPU.

    Floating-point tensors and graphs that are made inside the block are of no use after it.
    """
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    attach()
    check_kernels()
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    before = driver().simulated_gpu_set_values(0)
    try:
        with sdpa_kernel(backends):
            yield
    finally:
        driver().simulated_gpu_set_values(before)
        torch.cuda.empty_cache()  # a full-size model's blocks would exhaust the real memory
