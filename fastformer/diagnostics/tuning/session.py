"""What the experiments of one run share, and the usual experiment: a contest of candidates."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch

from ...kernels import tuned
from ...kernels.tuned import Choice, Choices
from ..clock import Clock, Step

# Makes the tensors for about that many tokens, on the current GPU. Workers get it by pickle.
Workload = Callable[[int], Step]
MARGIN = 0.97  # of the time to beat. Anything closer may be noise.


class Finding(NamedTuple):
    choice: Choice
    default_seconds: float
    seconds: float
    remark: str


class Experiment(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, session: "Session", deadline: float) -> Finding | None:
        """None if time ran out before anything could be said."""


def _compile(index: int, choices: Choices, workload: Workload) -> None:
    """In a worker. The binary reaches the main process through Triton's cache on disk."""
    with torch.cuda.device(index), tuned.trying(index, choices):
        workload(1)()
        torch.cuda.synchronize()


class Session:
    def __init__(self, clock: Clock, tokens: int, choices: dict[str, Choice], workers: int) -> None:
        self.clock, self.device, self.tokens, self.choices = clock, clock.device, tokens, choices
        spawn = multiprocessing.get_context("spawn")
        self.pool = ProcessPoolExecutor(workers, spawn) if workers > 0 else None

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        if self.pool is not None:
            self.pool.shutdown(cancel_futures=True)

    def trying(self, changes: Choices) -> AbstractContextManager[None]:
        return tuned.trying(self.device.index, self.choices | dict(changes))

    def compile_ahead(self, trials: Sequence[Choices], workload: Workload, deadline: float) -> None:
        """Only a saving: whatever fails or is left here is compiled when it is timed."""
        if self.pool is None:
            return
        with suppress(BrokenExecutor):
            index = self.device.index
            jobs = [
                self.pool.submit(_compile, index, self.choices | dict(t), workload) for t in trials
            ]
            _, pending = wait(jobs, max(0.0, (deadline - self.clock.now()) / 2))
            # A worker that still launches kernels would disturb the timing.
            wait([job for job in pending if not job.cancel()])


class Contest(NamedTuple):
    name: str
    default: Choice
    candidates: Sequence[Choice]  # the likeliest first
    workload: Workload
    is_right: Callable[[], bool]  # under the choices that are being tried
    describe: Callable[[Choice], str]
    beside: Choices = MappingProxyType({})  # what else must be chosen for this to have any effect

    def run(self, session: Session, deadline: float) -> Finding | None:
        from triton.errors import TritonError

        trials = {c: {**self.beside, self.name: c} for c in (self.default, *self.candidates)}
        session.compile_ahead([*trials.values()], self.workload, deadline)
        with session.trying(trials[self.default]):
            step = self.workload(session.tokens)

        def seconds(choice: Choice) -> float:
            with session.trying(trials[choice]):
                return session.clock.gpu_seconds(step)

        # What an earlier run chose is timed in any case, or a shorter run could undo it.
        earlier = session.choices.get(self.name, self.default)
        trials.setdefault(earlier, {**self.beside, self.name: earlier})
        times = {choice: seconds(choice) for choice in dict.fromkeys([self.default, earlier])}
        for choice in trials:
            if choice not in times and session.clock.now() < deadline:
                with suppress(TritonError):  # most often, too much shared memory
                    times[choice] = seconds(choice)
        if len(times) == 1:
            return None

        remark = ""
        for choice in sorted(times, key=times.__getitem__)[:3]:
            if times[choice] > MARGIN * times[self.default]:
                break
            # The best of many is flattered by its luck, so the two meet again.
            default_seconds, own_seconds = seconds(self.default), seconds(choice)
            if own_seconds > MARGIN * default_seconds:
                continue
            with session.trying(trials[choice]), suppress(TritonError):
                if self.is_right():
                    return Finding(
                        choice, default_seconds, own_seconds, self.describe(choice) + remark
                    )
                remark += f"; faster but WRONG: {self.describe(choice)}"
        return Finding(
            self.default, times[self.default], times[self.default], "the default" + remark
        )
