"""What a step costs the host, beside stock in one run. With short sentences a GPU waits for that.

Targets: 0.6 of stock's host time in training, and 0.7 at batch 1. On the CPU, no more than stock's.
"""

import statistics
import time
from functools import partial

import pytest

from tests import simulator

from . import steps

NAMES = ("fastformer, skip_padding", "stock", "fastformer", "fastformer, skip_padding, graphs")
CASES = {
    "BERT-base fine-tuning, batch 32, SST-2 lengths": steps.fine_tuning,
    "nn.Transformer base training, batch 32, Multi30k lengths": steps.translation,
    "BERT-base inference, batch 1, length 128": steps.inference,
}


def in_turns(works, rounds, seconds):
    """Each one's times. They take turns, so that noise falls on all alike."""
    times = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            times[name].append(seconds(work))
    return times


@pytest.mark.simulator
@pytest.mark.parametrize("case", CASES)
def test_on_the_simulator(bench, case):
    count, sizes = bench.size((8, {}), (1, {"layers": 1}))

    def all_batches(step):
        for _ in range(count):
            step()

    with simulator.without_values():
        works = {name: partial(all_batches, CASES[case](name, count, **sizes)) for name in NAMES}
        in_turns(works, 2, simulator.host_seconds)  # compiles, and fills the allocator's cache
        times = in_turns(works, bench.size(20, 1), simulator.host_seconds)
        for name, work in works.items():
            events = simulator.trace(work)
            row = {
                "host_ms": 1000 * min(times[name]) / count,
                "launches": round(events.count_of("launch") / count),
                "waits": round(events.count_of("wait") / count),
            }
            bench.record("host time", case, name, **row)


@pytest.mark.cpu_only
@pytest.mark.parametrize("head", ["BertModel", "BertForSequenceClassification"])
@pytest.mark.parametrize("length", [16, 128])
def test_batch_1_on_the_cpu(bench, head, length):
    def seconds(work):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    options = {"layers": bench.size(12, 1), "head": head, "length": length, "device": "cpu"}
    works = {name: steps.inference(name, 1, **options) for name in NAMES[:2]}
    for name, times in in_turns(works, bench.size(60, 1), seconds).items():
        case = f"{head}, base size, length {length}"
        bench.record("batch 1", case, name, wall_ms=1000 * statistics.median(times))
