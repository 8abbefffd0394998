"""Transformers' `BertForMaskedLM` with `fused_loss=True`, and the loss over a large vocabulary.

Targets on the simulator: a quarter of stock's matrix FLOPs and of its reserved memory, and at most
35 GB moved by the loss at 8,192 tokens and 250,002 words. On an H100: 3 times transformers.
"""

import pytest
import torch.nn.functional as F

import fastformer as ff
from tests import simulator

from . import steps
from .test_bert import BATCHES, PEERS, batches_for, build_model, feed, training_step, wrapped

CASE = "BertForMaskedLM, base size, batch 64, WikiText lengths"


@pytest.mark.simulator
@pytest.mark.parametrize("name", ["fastformer, fused_loss", "stock", "fastformer, skip_padding"])
def test_flops_and_reserved_memory(bench, name):
    count, layers = bench.size((40, 12), (2, 1))
    with simulator.without_values(), simulator.tracing() as events:
        mib = steps.reserved_mib(lambda: steps.masked_lm(name, count, layers), count)
    flops = sum(event.flops for event in events) / count
    bench.record("masked LM", CASE, name, matrix_tflop=flops / 1e12, reserved_mib=mib)


@pytest.mark.simulator
@pytest.mark.parametrize("name", ["fastformer", "eager"])
def test_bytes_that_the_loss_moves(bench, name):
    def eager(hidden, weight, target, bias):
        return F.cross_entropy(F.linear(hidden, weight, bias), target)

    function = eager if name == "eager" else ff.functional.linear_cross_entropy
    moved, peak = steps.moved_by_the_loss(function, *bench.size((8192, 250002), (64, 50)))
    case = "8,192 tokens, 250,002 words, width 768, bf16 autocast"
    bench.record("linear + cross entropy", case, name, moved_gb=moved / 1e9, peak_mib=peak)


@pytest.mark.parametrize("name", ["fastformer", *PEERS])
def test_training(bench, name):
    batches = batches_for(bench, name, "wikitext", 64, "shuffled")

    def build():
        model = build_model(bench, name, "BertForMaskedLM")
        if name == "fastformer":
            ff.accelerate(model, fused_loss=True)
        run, keys = wrapped(bench, name, model), ("input_ids", "attention_mask", "labels")
        return training_step(model, lambda batch: run(**feed(name, batch, keys)).loss, batches)

    bench("masked-LM training", CASE, name, build, rounds=3, warmup=1, per=BATCHES)
