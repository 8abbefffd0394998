"""What a step costs the host, beside stock in one run. With short sentences a GPU waits for that.

Targets: 0.6 of stock's host time in training, 0.7 at batch 1, and a fifth for a generated token. On
the CPU, no more than stock's. With graphs, a fifth for BERT's fine-tuning and for a frozen
batch of 1. test_recipes.py has the other ways to train.
"""

import statistics
from functools import partial

import pytest

from fastformer.integrations.huggingface.families import relative_positions
from tests import simulator

from . import steps
from .measuring import in_turns

NAMES = ("fastformer, skip_padding", "stock", "fastformer", "fastformer, skip_padding, graphs")
CASES = {
    "BERT-base fine-tuning, batch 32, SST-2 lengths": steps.fine_tuning,
    "nn.Transformer base training, batch 32, Multi30k lengths": steps.translation,
    "BART-base fine-tuning, batch 32, Multi30k lengths": steps.bart_training,
    "BERT-base inference, batch 1, length 128": steps.inference,
}
ENCODERS = {
    f"{family}, base size, fine-tuning, "
    + ("8 images" if family in steps.ON_IMAGES else "batch 32, SST-2 lengths"): partial(
        steps.encoder_training, family
    )
    for family in steps.ENCODERS
}
SEARCHES = {
    "greedy": {},
    "beam 4": {"num_beams": 4},
    "greedy with scores": {"return_dict_in_generate": True, "output_scores": True},  # their loop
}


def record_costs(bench, group, case, works, count):
    """Each work does `count` of what is reported."""
    in_turns(works, 2, simulator.host_seconds)  # compiles, and fills the allocator's cache
    times = in_turns(works, bench.size(25, 1), simulator.host_seconds)
    for name, work in works.items():
        events = simulator.trace(work)
        counts = {
            "launches": events.count_of("launch") / count,
            "waits": events.count_of("wait") / count,
        }
        host_ms = 1000 * statistics.median(times[name]) / count
        bench.record(group, case, name, host_ms=host_ms, **counts)


@pytest.mark.simulator
@pytest.mark.parametrize("case", [*CASES, *ENCODERS])
def test_a_step_on_the_simulator(bench, case, monkeypatch):
    monkeypatch.setattr(relative_positions, "_buckets", {})  # what is made here holds no values
    count, sizes = bench.size((8, {}), (1, {"layers": 1}))

    def all_batches(step):
        for _ in range(count):
            step()

    with simulator.without_values():
        build = CASES.get(case) or ENCODERS[case]
        names = NAMES if case in CASES else (*NAMES[:2], NAMES[-1])
        names += ("fastformer, frozen",) * (build is steps.inference)
        works = {name: partial(all_batches, build(name, count, **sizes)) for name in names}
        record_costs(bench, "host time", case, works, count)


@pytest.mark.simulator
@pytest.mark.parametrize("search", SEARCHES)
def test_a_generated_token_on_the_simulator(bench, search):
    tokens, layers = bench.size((32, 6), (8, 1))
    with simulator.without_values():
        works = {
            name: steps.bart_search(name, tokens, layers, **SEARCHES[search]) for name in NAMES[:2]
        }
        case = f"BART-base, batch 16, 32 new tokens, {search}"
        record_costs(bench, "host time per generated token", case, works, tokens)
        ours, stock = map(simulator.trace, works.values())
    assert ours.count_of("replay") == tokens
    assert stock.names("launch")["aten::gelu"] == layers * (1 + tokens)


@pytest.mark.cpu_only
@pytest.mark.parametrize("head", ["BertModel", "BertForSequenceClassification"])
@pytest.mark.parametrize("length", [16, 128])
def test_batch_1_on_the_cpu(bench, head, length):
    options = {"layers": bench.size(12, 1), "head": head, "length": length, "device": "cpu"}
    works = {name: steps.inference(name, 1, **options) for name in NAMES[:2]}
    for name, times in in_turns(works, bench.size(60, 1)).items():
        case = f"{head}, base size, length {length}"
        bench.record("batch 1", case, name, wall_ms=1000 * statistics.median(times))
