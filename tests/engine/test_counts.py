"""What a step asks of the device. The simulator's counts are exact, so they are held here."""

import gc
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

import fastformer as ff
from benchmarks import lengths, steps
from benchmarks.test_layer import layer_step
from fastformer.diagnostics.clock import forward_backward
from fastformer.diagnostics.memory import saved_bytes
from fastformer.integrations.huggingface.families import relative_positions
from tests import simulator
from tests.harness.launchers import triton_launches

# In one process, so that the kernels of these sizes are compiled once.
pytestmark = [pytest.mark.simulator, pytest.mark.xdist_group("counts")]
SKIPPING = "fastformer, skip_padding"


@pytest.fixture(autouse=True)
def _without_values(monkeypatch):
    monkeypatch.setattr(relative_positions, "_buckets", {})  # what is made here holds no values
    with simulator.without_values():
        yield


def traced(step):
    step()
    return simulator.trace(step)


@pytest.mark.parametrize(
    "build, name, most_launches, waits",
    [
        (steps.fine_tuning, SKIPPING, 380, 1),
        (steps.fine_tuning, "fastformer", 380, 1),
        (steps.translation, SKIPPING, 480, 1),
        (steps.inference, SKIPPING, 110, 1),
        (steps.inference, "fastformer", 110, 0),
    ],
)
def test_launches_and_waits_of_a_whole_step(build, name, most_launches, waits):
    events = traced(build(name, 1))
    assert events.count_of("launch") <= most_launches and events.count_of("wait") == waits
    assert events.names("launch")["attention_forward"] == (18 if build is steps.translation else 12)


def test_a_layer_adds_24_launches_and_none_is_a_cast():
    shallow, deep = (traced(steps.fine_tuning(SKIPPING, 1, n)) for n in (2, 3))
    added = deep.names("launch") - shallow.names("launch")
    del added["aten::_foreach_copy_"]  # torch 2.11 launches it again for each 21 million elements
    assert added.total() == 24 and added["aten::mm"] + added["aten::addmm"] == 12
    assert not {"aten::copy_", "aten::cat", "aten::add"} & {*added}
    assert deep.names("op")["aten::_foreach_copy_"] == 1


def python_calls(step):
    """Of fastformer's own functions, which the host's time follows and no machine changes.

    Comprehensions are left out, since they are calls in some versions of Python and not in others.
    """
    package, calls = str(Path(ff.__file__).parent), Counter()

    def count(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(package):
            calls[code.co_name] += not code.co_name.startswith("<")

    step(), step()
    sys.setprofile(count)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # backward runs on this thread
            step()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    "build, per_layer, per_step", [(steps.fine_tuning, 216, 336), (steps.inference, 65, 242)]
)
def test_python_calls_of_a_step(build, per_layer, per_step):
    """After a change that is meant, time it with benchmarks/test_baseline.py and update these."""
    shallow, deep = (python_calls(build(SKIPPING, 1, layers)) for layers in (2, 3))
    assert not deep["describe_layers"] and not deep["lower"]
    added = deep.total() - shallow.total()
    assert (added, shallow.total() - 2 * added) == (per_layer, per_step)


def test_a_classifiers_last_layer_finishes_one_row_per_sentence():
    def flops(head):
        return sum(event.flops for event in traced(steps.inference("fastformer", 1, 1, head)))

    skipped = 2 * (128 - 1) * 9 * 768**2  # the output projection and the feed-forward
    assert flops("BertModel") - flops("BertForSequenceClassification") == skipped - 2 * 2 * 768


def test_frozen_weights_cost_no_products_and_keep_no_inputs():
    module, forward, (x, *_) = layer_step("fastformer", 2, 128, 768)
    training = saved_bytes(module, forward)
    module.requires_grad_(False)
    launched = traced(forward_backward(forward, [x])).names("launch")
    assert launched["aten::mm"] + launched["aten::addmm"] == 8 and "add_norm_reduce" not in launched
    assert training - saved_bytes(module, forward) == 2 * x.nbytes


def test_a_layer_keeps_24_bytes_per_token_and_dimension():
    module, forward, (x, *_) = layer_step("fastformer", 2, 128, 768)
    assert 24 <= saved_bytes(module, forward) / x.numel() <= 24.2


@pytest.mark.parametrize("ids_on, waits", [("cuda", 1), ("cpu", 0)])
@pytest.mark.parametrize("padded", [False, True])
def test_our_models_wait_once_and_only_for_ids_on_the_device(ids_on, waits, padded):
    with torch.device("cuda"):
        translator = ff.models.make_model(50, 50, layers=1, d_model=64, d_ff=64, heads=1)
        bert = ff.models.BertForPreTraining(ff.models.BertConfig(50, 64, 1, 1, 64))
    ids = torch.tensor([[5, 6, 7], [8, 9, 0 if padded else 4]], device=ids_on)
    losses = (lambda: translator.loss(ids, ids), lambda: bert(ids, ids != 0, labels=ids).loss)
    for loss in losses:
        with torch.no_grad():
            assert traced(loss).count_of("wait") == waits


def test_new_lengths_compile_nothing_and_keep_no_memory():
    model = ff.models.make_model(50, 50, layers=1, d_model=64, d_ff=64, heads=1)
    model.to("cuda", torch.bfloat16)
    batches = lengths.translation_batches(16, 40, 50)

    def run(batches):
        with triton_launches() as kernels:
            for batch in batches:
                model.loss(*batch).backward()
        gc.collect()
        return {kernel.hash for kernel in kernels}, torch.cuda.memory_allocated()

    (seen, before), (later, after) = run(batches[:2]), run(batches[2:])
    assert seen and later <= seen and after == before


@pytest.mark.parametrize(
    "build, waits",
    [
        (partial(steps.masked_lm, "fastformer, fused_loss"), 1),
        (partial(steps.bart_training, SKIPPING), 1),
        (partial(steps.bart_training, SKIPPING + ", fused_loss"), 1),
        (partial(steps.encoder_training, "ModernBert", SKIPPING), 1),
        (partial(steps.encoder_training, "MPNet", SKIPPING), 1),
        (partial(steps.encoder_training, "Dinov2", SKIPPING), 0),
    ],
)
def test_each_family_waits_at_most_once_and_casts_no_layers_weights_apart(build, waits):
    shallow, deep = (traced(build(1, layers)) for layers in (2, 3))
    added = deep.names("launch") - shallow.names("launch")
    assert deep.count_of("wait") == waits and added["attention_forward"]
    assert not {"aten::copy_", "aten::cat", "aten::mul"} & {*added}


@pytest.mark.parametrize("beams", [1, 4])
def test_a_generated_token_is_one_replay_and_every_fourth_waits(beams):
    short, long = (traced(steps.bart_search(SKIPPING, n, 1, num_beams=beams)) for n in (8, 16))
    added = [long.count_of(kind) - short.count_of(kind) for kind in ("replay", "wait", "launch")]
    assert added == [8, 2, 0]


def test_the_loss_over_250002_words_moves_35_gb_at_most():
    moved, peak = steps.moved_by_the_loss(ff.functional.linear_cross_entropy, 8192, 250002)
    weights = 250002 * 768 * (2 + 4) / 2**20  # the cast copy, and the gradient
    assert moved <= 35e9 and peak - weights < 1024 + 64
