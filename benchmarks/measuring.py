"""Time, memory and hardware peaks of one step."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from fastformer.compat import spin_gpu
from fastformer.diagnostics.memory import peak_bytes
from tests.harness.device import DEVICE, ON_GPU, SIMULATED

REAL_GPU = ON_GPU and not SIMULATED
Step = Callable[[], object]
# A busy host can miss one head start, so it gets longer ones before the step is said to wait.
HEAD_STARTS = (1, 3, 9) if REAL_GPU else (1,)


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


class Split(NamedTuple):
    host_ms: float
    gpu_ms: float


def _queued_behind_a_spin(step: Step, head_start_ms: float) -> Split | None:
    """One call's times, or None if the GPU stopped spinning before the host had queued it all."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    spin_gpu(head_start_ms / 1000)
    start.record()
    seconds = _seconds(step)
    end.record()
    caught_up = start.query()
    wait()
    times = Split(1000 * seconds, start.elapsed_time(end))
    return None if caught_up else times


def split(step: Step, rounds: int) -> Split | None:
    """The host's time and the GPU's, each without the other's, and with a cold L2.

    They can be parted only if the host queues the whole step before the GPU begins it. A step that
    waits for the device never does, however long its head start, and gives None.
    """
    flush = torch.empty(2**28 if REAL_GPU else 1, dtype=torch.int8, device=DEVICE)
    head_start_ms = 0.2 + 1.5 * host_ms(step, min(rounds, 3))
    samples = []
    for _ in range(rounds):
        for factor in HEAD_STARTS:
            flush.zero_()
            if sample := _queued_behind_a_spin(step, factor * head_start_ms):
                samples.append(sample)
                break
        else:
            return None
    return Split(*map(statistics.median, zip(*samples)))


def peak_mib(step: Step) -> float:
    """The most that the step holds at once, beyond what was there before it."""
    if ON_GPU:
        return peak_bytes(step, DEVICE) / 2**20
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as p:
        step()
    events = [e for e in p.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = (e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))
    return max(itertools.accumulate(sizes, initial=0)) / 2**20


def _best_ms(step: Step) -> float:
    step()
    if ON_GPU and (times := split(step, 10)):
        return times.gpu_ms
    return host_ms(lambda: (step(), wait()), 3)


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
