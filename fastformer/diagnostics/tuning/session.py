"""What the experiments of one run share, and the usual experiment: a contest of candidates."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from multiprocessing import get_context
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
        self.workers = workers
        self.pool: ProcessPoolExecutor | None = None

    def close(self) -> None:
        if self.pool is not None:
            self.pool.shutdown(cancel_futures=True)
        self.pool = None

    def trying(self, changes: Choices) -> AbstractContextManager[None]:
        return tuned.trying(self.device.index, self.choices | dict(changes))

    def compile_ahead(
        self, trials: Sequence[Choices], workload: Workload, deadline: float
    ) -> list[bool | None]:
        """Whether each trial compiled and ran in a worker, or None if none tried it.

        The first is the default. If that fails, the fault is the workers', and they are let go.
        """
        if self.workers < 1:
            return [None] * len(trials)
        self.pool = self.pool or ProcessPoolExecutor(self.workers, get_context("spawn"))
        index = self.device.index
        jobs = [self.pool.submit(_compile, index, self.choices | dict(t), workload) for t in trials]
        wait(jobs, max(0.0, deadline - self.clock.now()))
        # A worker that still launches kernels would disturb the timing.
        wait([job for job in jobs if not job.cancel()])
        errors = [job.exception() for job in jobs if not job.cancelled()]
        if any(isinstance(error, RuntimeError) for error in errors):
            self.close()  # after a CUDA error, a process can run nothing more
        if errors and errors[0] is not None:
            self.workers = 0
            return [None] * len(trials)
        return [None if job.cancelled() else job.exception() is None for job in jobs]


@contextmanager
def _passing_over_a_misfit() -> Iterator[None]:
    """One that needs too much shared memory, or on which a pass of the compiler fails."""
    from triton.errors import TritonError

    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (TritonError, RuntimeError):
        torch.cuda.synchronize()  # raises again if the GPU itself has faulted


class Contest(NamedTuple):
    name: str
    default: Choice
    candidates: Sequence[Choice]  # the likeliest first
    workload: Workload
    is_right: Callable[[], bool]  # under the choices that are being tried
    describe: Callable[[Choice], str]
    beside: Choices = MappingProxyType({})  # what else must be chosen for this to have any effect
    other_workload: Workload | None = None  # which the choice serves too, and must not slow down

    def _trial(self, choice: Choice) -> Choices:
        return {**self.beside, self.name: choice}

    def _timer(self, session: Session, workload: Workload) -> Callable[[Choice], float]:
        with session.trying(self._trial(self.default)):
            step = workload(session.tokens)

        def seconds(choice: Choice) -> float:
            with session.trying(self._trial(choice)):
                return session.clock.gpu_seconds(step)

        return seconds

    def run(self, session: Session, deadline: float) -> Finding | None:
        # What an earlier run chose is timed in any case, or a shorter run could undo it.
        earlier = session.choices.get(self.name, self.default)
        choices = [*dict.fromkeys([self.default, earlier, *self.candidates])]
        compiled = session.compile_ahead([*map(self._trial, choices)], self.workload, deadline)
        seconds = self._timer(session, self.workload)
        times = {self.default: seconds(self.default)}
        for choice, ready in zip(choices[1:], compiled[1:]):
            # Timing takes milliseconds. It is compiling that the budget has to bound.
            if ready or (ready is None and (choice == earlier or session.clock.now() < deadline)):
                with _passing_over_a_misfit():
                    times[choice] = seconds(choice)
        return self._decide(session, seconds, times) if len(times) > 1 else None

    def _decide(
        self, session: Session, seconds: Callable[[Choice], float], times: dict[Choice, float]
    ) -> Finding:
        remark, usual = "", times[self.default]
        for choice in sorted(times, key=times.__getitem__)[:3]:
            if times[choice] > MARGIN * usual:
                break
            # The best of many is flattered by its luck, so the two meet again.
            before, after = seconds(self.default), seconds(choice)
            if after > MARGIN * before:
                continue
            if self.other_workload is not None:
                other_seconds = self._timer(session, self.other_workload)
                if other_seconds(choice) > other_seconds(self.default):
                    continue
            with session.trying(self._trial(choice)), _passing_over_a_misfit():
                if self.is_right():
                    return Finding(choice, before, after, self.describe(choice) + remark)
                remark += f"; faster but WRONG: {self.describe(choice)}"
        return Finding(self.default, usual, usual, "the default" + remark)
