"""Host time and launches on the simulator, beside those of commit 945e79a in the same run.

Targets: fine-tuning BERT-base, BART and ViT takes at most 1.05 of that commit's time, in no more
launches. Inference at batch 1 takes at most 0.85 of its time.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import pytest

from tests.harness.processes import ROOT

from .baseline import pairing, trees
from .baseline.pairing import Pair
from .baseline.worker import CASES

pytestmark = pytest.mark.simulator
BASELINE = "945e79a"
GROUP = "host time beside an earlier commit"


def one_run(bench, old_tree: Path, seed: int) -> Iterator[tuple[str, Pair, list[Pair]]]:
    """Each case with its launches and its turns, from two new processes."""
    batches, turns, sizes = bench.size((8, 20, {}), (1, 2, {"layers": 1}))
    with trees.worker_in(ROOT, seed) as ours, trees.worker_in(old_tree, seed) as old:
        for worker, tree in ((ours, ROOT), (old, old_tree)):
            assert Path(worker.ask("package")).resolve().parents[1] == tree.resolve()
            worker.pin(max(os.sched_getaffinity(0)))  # two cores can differ in speed for minutes
        for case in CASES:
            launches = Pair(*(one.ask("prepare", case, batches, sizes) for one in (ours, old)))
            take = [partial(one.ask, "turn") for one in (ours, old)]
            yield case, launches, pairing.take_turns(*take, turns)


def test_host_time_beside_the_baseline(bench, tmp_path):
    # A rehearsal takes HEAD, whose extension and kernels are compiled already.
    commit, run_count = bench.size((BASELINE, 3), ("HEAD", 1))
    if reason := trees.missing(commit):
        pytest.skip(reason)
    old_tree = trees.export(commit, tmp_path)
    launches, runs = {}, {case: [] for case in CASES}
    # One process can be a few percent faster than another for its whole life, so there are several.
    for seed in range(run_count):
        for case, counted, turns in one_run(bench, old_tree, seed):
            assert launches.setdefault(case, counted) == counted, "the runs did different work"
            runs[case].append(turns)
    for case, counted in launches.items():
        host_ms = Pair(*map(median, zip(*(pair for run in runs[case] for pair in run))))
        ratio = pairing.ratio(runs[case])
        ours = {"host_ms": host_ms.ours, "launches": counted.ours, "times_baseline": ratio.overall}
        spread = {"lowest_run": ratio.lowest, "highest_run": ratio.highest}
        bench.record(GROUP, case, "fastformer", **ours, **spread)
        old = {"host_ms": host_ms.baseline, "launches": counted.baseline}
        bench.record(GROUP, case, f"commit {commit}", **old)
    if not bench.rehearsing:  # uncommitted work may differ from HEAD in any way
        assert not {case: pair for case, pair in launches.items() if pair.ours > pair.baseline}
