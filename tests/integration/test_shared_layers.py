"""ALBERT's layers run several times each, and share their weights, their copies and a gradient."""

import copy

import pytest
import torch
from torch.testing import assert_close

import fastformer as ff
from fastformer.engine.state import state_of
from tests.harness.compare import EVERYTHING
from tests.serving import checks

from .encoders import CLASSES, IDS, INPUTS, LABELS, build, check, loss, pair, paths
from .test_lora import adapted


@pytest.mark.parametrize("depth, groups, inner", [(3, 1, 1), (5, 2, 1), (2, 2, 2), (2, 3, 1)])
def test_the_groups_run_in_stocks_order(depth, groups, inner):
    sizes = {"num_hidden_layers": depth, "num_hidden_groups": groups, "inner_group_num": inner}
    check(*pair("Albert", options={}, **sizes), INPUTS)


def test_a_new_depth_in_the_config_is_followed():
    ours, stock = pair("Albert", options={})
    ours(**INPUTS)
    ours.config.num_hidden_layers = stock.config.num_hidden_layers = 3
    check(ours, stock, INPUTS)


@pytest.mark.parametrize(
    "path, is_fused",
    [
        ("encoder.albert_layer_groups.0", False),
        ("encoder.embedding_hidden_mapping_in", True),
        ("pooler", True),
        ("pooler_activation", True),
    ],
)
@pytest.mark.parametrize("prepare", [ff.accelerate, ff.freeze])
def test_a_hook_is_heeded(path, is_fused, prepare):
    stock = build("Albert", "ForSequenceClassification").eval()
    ours = prepare(copy.deepcopy(stock))
    with torch.no_grad():
        ours(**INPUTS)
        for model in (ours, stock):
            model.albert.get_submodule(path).register_forward_hook(lambda module, args, out: -out)
        checks.check(ours, stock, lambda model: model(**INPUTS).logits, wholly=False)
        assert paths(ours, "model", **INPUTS) == (set() if is_fused else {"transformers"})


def test_the_pre_training_head_keeps_its_loss():
    given = INPUTS | {"labels": LABELS.roll(1, 1), "sentence_order_label": CLASSES}
    check(*pair("Albert", "ForPreTraining"), given, call=loss)


@pytest.mark.gpu
def test_under_autocast_on_the_kernels():
    ours, stock = pair("Albert", "ForSequenceClassification")
    with torch.autocast("cuda", torch.bfloat16):
        check(ours, stock, INPUTS | {"labels": CLASSES}, EVERYTHING, loss)


@pytest.mark.gpu
@pytest.mark.parametrize("with_lora", [False, True])
def test_a_frozen_model_copies_each_weight_once(with_lora):
    ours = build("Albert", num_hidden_layers=3)
    ff.freeze(adapted(ours) if with_lora else ours, torch.bfloat16)
    with torch.no_grad():
        ours(IDS)
    (kept,) = state_of(ours).frozen.copies.values()
    matrices = kept.copies.matrices.values()
    assert (len(matrices), len({one.weight.data_ptr() for one in matrices})) == (12, 4)


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_frozen_model_sees_an_uncounted_write(with_lora):
    stock = (adapted(build("Albert"), ["query"]) if with_lora else build("Albert")).eval()
    ours = ff.freeze(copy.deepcopy(stock))
    with torch.no_grad():
        before = checks.real_states(ours, **INPUTS)
    for model in (ours, stock):
        for name, parameter in model.named_parameters():
            parameter.data.mul_(-1 if "query" in name and "lora_A" not in name else 1)
    checks.check(ours, stock, checks.real_states, **INPUTS)
    with torch.no_grad(), pytest.raises(AssertionError):
        assert_close(checks.real_states(ours, **INPUTS), before)
