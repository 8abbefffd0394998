"""Time, memory and hardware peaks of one step."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import cache

import torch

from fastformer.compat import spin_gpu
from tests.harness.device import DEVICE, ON_GPU, SIMULATED

REAL_GPU = ON_GPU and not SIMULATED
Step = Callable[[], object]


def wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def host_ms(step: Step, rounds: int) -> float:
    """How long the call keeps the host busy, starting from an idle device."""
    times = []
    for _ in range(rounds):
        wait()
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    wait()
    return 1000 * statistics.median(times)


def _seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def in_turns(
    steps: dict[str, Step], rounds: int, seconds: Callable[[Step], float] = _seconds
) -> dict[str, list[float]]:
    """Each one's times. They take turns, so that noise falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(seconds(step))
    return times


def gpu_ms(step: Step, rounds: int, head_start_ms: float) -> float:
    """The GPU's time with a cold L2. It spins first, so that it never waits for the host."""
    flush, times = torch.empty(2**28 if REAL_GPU else 1, dtype=torch.int8, device=DEVICE), []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.zero_()
        spin_gpu(head_start_ms / 1000)
        start.record()
        step()
        end.record()
        wait()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def peak_mib(step: Step) -> float:
    """The most that the step holds at once, beyond what was there before it."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as p:
        step()
    events = [e for e in p.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = (e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))
    return max(itertools.accumulate(sizes, initial=0)) / 2**20


def _best_ms(step: Step) -> float:
    step()
    return gpu_ms(step, 10, 0.2) if ON_GPU else host_ms(step, 3)


@cache
def copy_bytes_per_ms() -> float:
    """Bytes read plus bytes written by a large copy."""
    source = torch.empty(2**30 if REAL_GPU else 2**20, dtype=torch.int8, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _best_ms(lambda: target.copy_(source))


@cache
def matrix_flops_per_ms() -> float:
    size = 8192 if REAL_GPU else 64
    square = torch.randn(size, size, dtype=torch.bfloat16, device=DEVICE)
    return 2 * size**3 / _best_ms(lambda: square @ square)
