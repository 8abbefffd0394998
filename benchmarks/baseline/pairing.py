"""The ratio of two times on a noisy machine, from turns that are taken side by side."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple


class Pair(NamedTuple):
    ours: float
    baseline: float


class Ratio(NamedTuple):
    """Our time over the baseline's."""

    overall: float
    lowest: float  # of the ratios that the runs give one by one
    highest: float


def take_turns(ours: Callable[[], float], baseline: Callable[[], float], count: int) -> list[Pair]:
    """They go first in turn, so that a drift in the machine's speed favours neither."""
    pairs = []
    for index in range(count):
        if index % 2:
            pairs.append(Pair(baseline=baseline(), ours=ours()))
        else:
            pairs.append(Pair(ours=ours(), baseline=baseline()))
    return pairs


def ratio(runs: Sequence[Sequence[Pair]]) -> Ratio:
    """A slow spell cancels within each pair, and the median drops a burst that hit one side."""
    ratios = [[pair.ours / pair.baseline for pair in run] for run in runs]
    by_run = [*map(median, ratios)]
    return Ratio(median(one for run in ratios for one in run), min(by_run), max(by_run))
