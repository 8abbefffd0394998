"""What `auto` gives to torch's own kernels, and what it never does."""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer.functional import scaled_dot_product_attention as sdpa
from fastformer.kernels import tuned
from fastformer.ops import hand_offs
from fastformer.reference import tolerance
from tests import simulator
from tests.harness.compare import assert_within_tolerance, differentiate, randn, randomized
from tests.harness.device import DEVICE
from tests.harness.kernels import launches

pytestmark = pytest.mark.gpu
HALF = torch.bfloat16


@pytest.fixture(autouse=True)
def _torch_has_its_kernels(monkeypatch):
    """With values, the simulator switches them off, and SDPA takes its math back end."""
    for name in ("flash_sdp_enabled", "cudnn_sdp_enabled"):
        monkeypatch.setattr(torch.backends.cuda, name, lambda: True)


def table(case, *modes):
    return tuned.trying(0, {hand_offs.choice_name(case, mode): (20, 2**62) for mode in modes})


def is_handed_off(function, *args, **kwargs):
    """By what was launched, which `explain` has to agree with."""
    with launches() as counts:
        step = ff.explain(function, *args, **kwargs)[0]
    assert ("faster here" in step.reason) == (step.path == "reference") == (not +counts)
    return not +counts


def heads(length=24, dim=64, dtype=HALF):
    return [randn(1, 2, length, dim, dtype=dtype) for _ in range(3)]


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.simulator
@pytest.mark.parametrize(
    "arch, dim, least", [(80, 64, 512), (80, 128, 512), (90, 64, 4096), (90, 128, 512)]
)
def test_the_published_rules_take_inference_and_never_training(monkeypatch, arch, dim, least):
    monkeypatch.setattr(hand_offs, "architecture", lambda device: arch)
    with simulator.without_values():
        q, k, v = heads(least, dim)
        assert is_handed_off(sdpa, q, k, v)
        assert not is_handed_off(sdpa, q[:, :, 1:], k, v)
        assert not is_handed_off(sdpa, q, k, v.requires_grad_())
        monkeypatch.setattr(torch.backends.cuda, "cudnn_sdp_enabled", lambda: False)
        assert is_handed_off(sdpa, q, k, v.detach()) == (arch == 80)
        monkeypatch.setattr(torch.backends.cuda, "flash_sdp_enabled", lambda: False)
        assert not is_handed_off(sdpa, q, k, v.detach())


def test_only_plain_attention_without_dropout_is_handed_off():
    q, k, v = heads()
    nothing = torch.zeros(1, 24, dtype=torch.bool, device=DEVICE)
    with table(hand_offs.attention_case(64), False):
        assert is_handed_off(sdpa, q, k, v)
        for options in (
            {"dropout_p": 0.1},
            {"is_causal": True},
            {"window": 3},
            {"key_padding_mask": nothing},
            {"attn_mask": randn(24, 24, dtype=HALF)},
        ):
            assert not is_handed_off(sdpa, q, k, v, **options)
        assert not is_handed_off(sdpa, *heads(dtype=torch.float32))
        assert not is_handed_off(sdpa, randn(1, 2, 24, 65, dtype=HALF)[..., 1:], k, v)


@pytest.mark.parametrize("forbidding", [deterministic, partial(ff.backend, "fused")])
def test_a_tuned_table_alone_hands_off_training_and_two_settings_forbid_it(forbidding):
    norm, x = ff.nn.LayerNorm(32, device=DEVICE), randn(4, 32)
    inputs = [x.requires_grad_() for x in heads()]
    for case, call in (
        (hand_offs.attention_case(64), partial(is_handed_off, sdpa, *inputs)),
        (hand_offs.LAYER_NORM, partial(is_handed_off, norm, x)),
    ):
        with table(case, False):
            assert not call()
        with table(case, True):
            assert call()
            with forbidding():
                assert not call()


@torch.no_grad()
def test_a_small_lone_layer_norm_is_torchs_unless_the_table_says_otherwise():
    norm, x = ff.nn.LayerNorm(32, device=DEVICE), randn(4, 32)
    assert is_handed_off(norm, x)
    assert not is_handed_off(ff.functional.dropout_add_layer_norm, x, x, None, None)
    with tuned.trying(0, {hand_offs.choice_name(hand_offs.LAYER_NORM, False): ()}):
        assert not is_handed_off(norm, x)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_stack_gives_stocks_results_through_a_hand_off(batch_first, training):
    layer = nn.TransformerDecoderLayer(128, 2, 64, 0.0, batch_first=batch_first)
    stock = randomized(nn.TransformerDecoder(layer, 1)).to(HALF)
    ours = ff.accelerate(copy.deepcopy(stock))
    shapes = {"tgt": (2, 21, 128), "memory": (2, 30, 128)}
    inputs = {name: randn(*shape, dtype=HALF) for name, shape in shapes.items()}
    inputs = {name: x if batch_first else x.transpose(0, 1) for name, x in inputs.items()}

    def run(module, **inputs):
        if training:
            return differentiate(module, inputs, module.named_parameters())
        return {"output": module(**inputs)}

    with nullcontext() if training else torch.no_grad():
        with table(hand_offs.attention_case(64), training), launches() as counts:
            actual, steps = run(ours, **inputs), ff.explain(ours, **inputs)
        assert_within_tolerance(actual, run, {"module": stock} | inputs, tolerance.MODEL)
    assert counts["add_norm_forward"] and not counts["attention_forward"]
    assert [step.path for step in steps if step.op == "attention"] == ["reference"] * 2


def test_a_stack_that_trains_keeps_attention_that_inference_hands_off():
    layer = nn.TransformerEncoderLayer(64, 1, 32, 0.0, batch_first=True)
    stock = randomized(nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)).to(HALF)
    ours, inputs = ff.accelerate(copy.deepcopy(stock)), {"src": randn(2, 24, 64, dtype=HALF)}

    def results(module, **inputs):
        return differentiate(module, inputs, module.named_parameters())

    with table(hand_offs.attention_case(64), False), launches() as counts:
        actual = results(ours, **inputs)
    assert counts["attention_forward"]
    assert_within_tolerance(actual, results, {"module": stock} | inputs, tolerance.MODEL)
