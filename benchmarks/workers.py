"""Runtimes that are timed in turns. In one process, their threads would slow each other."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial

import torch

from fastformer import native

from .measuring import in_turns


@lru_cache(1)
def _built(build, subject, int8, threads):
    torch.set_num_threads(threads if getattr(build, "uses_torch", False) else 1)
    return build(subject, int8, threads)


def in_torch(build):
    """Marks a runtime whose threads are torch's. For any other, torch keeps to one."""
    build.uses_torch = True
    return build


def _timed(settings, batches, options):
    run, start = _built(*settings), time.perf_counter()
    results = [run(batch, **options) for batch in batches]
    seconds = time.perf_counter() - start
    return [row for batch in results for row in _plain(batch)], seconds


def _plain(rows):
    return rows.tolist() if torch.is_tensor(rows) else rows


class Workers(ExitStack):
    """`runtimes` maps a name to `build(subject, int8, threads)`, which returns `run(batch)`."""

    def __init__(self, runtimes):
        super().__init__()
        self.runtimes, spawn = runtimes, multiprocessing.get_context("spawn")
        self.pools = {name: self.enter_context(ProcessPoolExecutor(1, spawn)) for name in runtimes}

    def ask(self, name, subject, int8, threads, batches, **options):
        """A result for each row of the batches, and the seconds that they took together."""
        time.sleep(0.05)  # for the last one's threads to stop spinning
        settings = (self.runtimes[name], subject, int8, threads)
        return self.pools[name].submit(_timed, settings, batches, options).result()

    def race(self, names, rounds, *settings, **options):
        """Each runtime's results, and its best time."""
        works = {name: partial(self.ask, name, *settings, **options) for name in names}
        turns = in_turns(works, rounds, lambda work: work())
        return {name: min(own, key=lambda turn: turn[1]) for name, own in turns.items()}


def in_batches(rows, size):
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def case_name(model, precision, threads, shape):
    return f"{model}, {precision}, {threads} thread{'s' * (threads > 1)}, {shape}"


def group_name(title):
    return f"{title}, with {native.load_error() or native.instruction_set()}"


def over_the_best_peer(seconds):
    """The column that the targets are read from. Stock is no peer."""
    peers = [
        one for name, one in seconds.items() if not name.startswith(("fastformer", "transformers"))
    ]
    return seconds["fastformer"] / min(peers)
