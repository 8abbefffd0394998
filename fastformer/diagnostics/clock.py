"""The one place where tuning, the demo and `compare` read a time, so tests can stand in for it."""

import time
from collections.abc import Callable
from statistics import median

import torch

from .. import compat

Step = Callable[[], object]
_ROUNDS = 5


def forward_backward(forward: Callable[[], torch.Tensor], leaves: list[torch.Tensor]) -> Step:
    """A training step without the accumulation into `.grad`."""
    incoming = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, incoming)


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def now(self) -> float:
        return time.perf_counter()

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        elif self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def _round(self, step: Step, calls: int) -> float:
        self._wait()
        start = self.now()
        for _ in range(calls):
            step()
        self._wait()
        return (self.now() - start) / calls

    def seconds(self, step: Step) -> float:
        """Of a single call, until the device has finished it."""
        return self._round(step, 1)

    def _calls(self, step: Step) -> tuple[int, float]:
        """How many calls make a round of a few milliseconds, and the seconds of one."""
        step()
        seconds = self.seconds(step)
        return max(1, min(20, int(0.004 / seconds))), seconds

    def wall_seconds(self, step: Step) -> float:
        """Per call, when one follows another. The slower of the host and the device decides."""
        calls, _ = self._calls(step)
        return median(self._round(step, calls) for _ in range(_ROUNDS))

    def gpu_seconds(self, step: Step) -> float:
        """Per call, without the host: the GPU spins until a whole round is queued."""
        (calls, seconds), times = self._calls(step), []
        for _ in range(_ROUNDS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            compat.spin_gpu(2 * calls * min(seconds, 0.001))
            start.record()
            for _ in range(calls):
                step()
            end.record()
            self._wait()
            times.append(start.elapsed_time(end) / 1000 / calls)
        return median(times)
