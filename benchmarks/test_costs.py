"""What the simulated GPU counts: launches, waits, saved bytes, compilations, graphs and FLOPs.

Targets: a layer's step takes at most 28 launches, and keeps 25 bytes per token and dimension. New
lengths compile nothing and keep no memory. 16 graphs serve 99% of batches with 10% filler. A BERT
step does at most 1.05 times the FLOPs that its real tokens need.
"""

import gc
from collections import Counter

import pytest
import torch

import fastformer as ff
from fastformer.diagnostics.clock import forward_backward
from fastformer.diagnostics.memory import saved_bytes
from fastformer.graphs.buckets import bucket
from tests import simulator
from tests.harness.launchers import triton_launches

from . import lengths
from .measuring import DEVICE
from .test_layer import layer_step

pytestmark = pytest.mark.simulator


@pytest.fixture(autouse=True)
def _without_values():
    with simulator.without_values():
        yield


@pytest.mark.parametrize("name", ["fastformer", "eager"])
def test_launches_and_saved_bytes(bench, name):
    batch, length, width = 2, 128, bench.size(768, 64)
    module, forward, leaves = layer_step(name, batch, length, width)
    step = forward_backward(forward, leaves)
    step()
    events = simulator.trace(step)
    row = {
        "launches": events.count_of("launch"),
        "copies": events.count_of("copy"),
        "waits": events.count_of("wait"),
        "saved_bytes": saved_bytes(module, forward) / (batch * length * width),
    }
    bench.record("layer costs", "768 wide, bf16; bytes per token and dimension", name, **row)


def test_changing_lengths_compile_nothing_and_leak_nothing(bench):
    model = ff.models.make_model(50, 50, layers=1, d_model=64, d_ff=64, heads=1)
    model.to(DEVICE, torch.bfloat16)
    batches = iter(lengths.translation_batches(16, bench.size(210, 12), 50))

    with triton_launches() as kernels, ff.backend("fused"):

        def run(steps):
            for _, batch in zip(steps, batches):
                model.loss(*batch).backward()
            gc.collect()
            return {kernel.hash for kernel in kernels}, torch.cuda.memory_allocated()

        for length in (9, 40):  # one batch for each row of the tile table
            ids = torch.randint(1, 50, (3, length))
            ids[0, -2:] = 0  # without padding it would not be packed
            model.loss(ids, ids).backward()
        (seen, before), (all_seen, after) = run(range(10)), run(range(200))
    row = {
        "kernels": len(seen),
        "later_compilations": len(all_seen - seen),
        "bytes_gained": after - before,
    }
    bench.record("changing lengths", "200 steps after the first 10", "fastformer", **row)
    assert seen, "no kernel of ours was launched"
    assert all_seen == seen, "a new length compiled a kernel"
    assert after <= before, "memory stayed allocated"


@pytest.mark.parametrize(
    "data, batch", [("sst2", 32), ("wikitext", 64), ("multi30k", 32), ("multi30k", 256)]
)
def test_buckets(bench, data, batch):
    count = bench.size(5000, 20)
    totals = lengths.draw(data, batch * count).view(count, batch, -1).sum(1).tolist()
    keys = [tuple(map(bucket, total)) for total in totals]
    served = [*dict.fromkeys(keys)][:16]  # graphs go to the first buckets that come
    row = {
        "graphs": len(served),
        "share_served": sum(Counter(keys)[key] for key in served) / count,
        "share_of_filler": sum(map(sum, keys)) / sum(map(sum, totals)) - 1,
    }
    bench.record("graph buckets", f"{data}, batch {batch}", "fastformer", **row)


def test_bert_flops(bench):
    """Of the linear layers. Attention's are counted only when its kernels are executed."""
    sizes = bench.size({}, {"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1})
    config = ff.models.BertConfig(**sizes)
    with DEVICE:
        model = ff.models.BertForPreTraining(config)
    (inputs,) = lengths.bert_batches("wikitext", bench.size(8, 2), 1)
    with simulator.tracing() as events:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
    real, width = inputs["attention_mask"].sum(), config.hidden_size
    layer = real * width * (4 * width + 2 * config.intermediate_size)
    head = (inputs["labels"] != -100).sum() * width * (width + config.vocab_size)
    needed = 6 * int(config.num_hidden_layers * layer + head)
    done = sum(event.flops for event in events)
    case = "BERT-base pre-training step, WikiText lengths, batch 8"
    bench.record("FLOPs of the linear layers", case, "fastformer", times_needed=done / needed)
