"""A frozen model's graphs under traffic that changes, on the simulator's copy of the allocator.

Targets: after the first 200 batches of each phase, at least 90% replay. Reserved memory stays
within 1.3 times the peak without graphs.
"""

import math
import random
from collections import Counter

import pytest
import torch

import fastformer as ff
from tests import simulator

from . import steps

pytestmark = pytest.mark.simulator
PHASES = {"short": (range(1, 9), 25), "long": (range(8, 65), 140)}  # batch sizes, and mean length
SIGMA = 0.45


def masks(sizes, mean, count):
    """With log-normal lengths, up to BERT's 512."""
    draws, mu = random.Random(0), math.log(mean) - SIGMA**2 / 2
    for _ in range(count):
        drawn = [draws.lognormvariate(mu, SIGMA) for _ in range(draws.choice(sizes))]
        lengths = torch.tensor(drawn).round().clamp(2, 512).long()
        yield (torch.arange(lengths.max()) < lengths[:, None]).long()


@pytest.mark.parametrize("name", ["fastformer, frozen", "fastformer, frozen, no graphs"])
def test_batches_of_changing_sizes(bench, name):
    count, layers = bench.size((1000, 12), (5, 1))
    figures = {}
    with simulator.without_values(), steps.fresh_allocator(), torch.inference_mode():
        before = torch.cuda.memory_reserved()
        with torch.inference_mode(False):
            model = steps.served_bert(name, layers)
        for phase, (sizes, mean) in PHASES.items():
            calls = Counter()
            for index, mask in enumerate(masks(sizes, mean, count)):
                events = simulator.trace(lambda m=mask: model(m.cuda(), m.cuda()))
                if index >= count // 5:  # a call that has to capture first does not count
                    calls[events.count_of("replay") > 0 and not events.count_of("capture")] += 1
            figures[f"{phase}_replayed_percent"] = 100 * calls[True] / calls.total()
        mib = (torch.cuda.max_memory_reserved() - before) / 2**20
    case = "BERT-base, 1,000 batches of short sequences and then 1,000 of long ones"
    bench.record("changing traffic", case, name, reserved_mib=mib, **figures)


@pytest.mark.parametrize("sizes", [range(4, 65, 4), [64]], ids=["4 to 64", "64 alone"])
def test_memory_after_searches(bench, sizes):
    layers, sizes = bench.size((6, sizes), (1, [sizes[0]]))
    with simulator.without_values(), steps.fresh_allocator():
        with torch.device("cuda"):
            model = ff.freeze(steps.bart_base(layers).bfloat16())
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        for size in [*sizes, *sizes]:
            with steps.finite_scores():
                ids = torch.full((size, 48), 5).cuda()
                model.generate(ids, num_beams=4, min_new_tokens=16, max_new_tokens=16)
        torch.cuda.empty_cache()
        mib = (torch.cuda.memory_reserved() - before) / 2**20
    name = "fastformer, frozen, batches of " + ("4 to 64" if len(sizes) > 1 else f"{sizes[0]}")
    bench.record(
        "memory after searches", "BART-base, beam 4, 16 new tokens", name, reserved_mib=mib
    )
