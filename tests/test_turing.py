"""The T4's architecture, sm_75. On any other simulated GPU, one test runs this file again on it."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastformer as ff
from fastformer import kernels
from fastformer.ops import hand_offs, turing
from tests.graphs.counting import counted
from tests.harness.compare import check_module, forward, padding_mask, randn, randomized
from tests.harness.device import ON_GPU
from tests.harness.kernels import launches
from tests.harness.processes import python
from tests.integration import seq2seq
from tests.integration.encoders import CLASSES, INPUTS, build, loss
from tests.integration.test_lora import adapted, states

ON_TURING = ON_GPU and torch.cuda.get_device_capability() == (7, 5)
on_turing = pytest.mark.skipif(not ON_TURING, reason="needs sm_75")
ONE_LAYER = {"num_hidden_layers": 1}
DROPOUT = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.3}


@pytest.fixture(autouse=True)
def _checked_already():
    """So the check's own launches are not counted."""
    assert not (ON_TURING and any(turing.obstacle(0, group) for group in turing.GROUPS))


@pytest.mark.simulator
@pytest.mark.skipif(ON_TURING, reason="is what started this run")
def test_on_a_simulated_t4():
    command = ["-m", "tests.simulator", "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    summary = python(*command, SIMULATED_GPUS="75").stdout.splitlines()[-1]
    assert "passed, 1 skipped" in summary


@pytest.mark.parametrize(
    ("itemsize", "width", "longest"),
    [(2, 768, 16), (2, 1024, 16), (2, 384, 8), (4, 768, 64), (4, 128, 8), (2, 128, 2)],
)
def test_our_attention_is_kept_while_it_takes_under_a_tenth_of_the_matmuls(
    itemsize, width, longest
):
    assert hand_offs._turing_rule(itemsize, width).least == longest + 1


def check_on_auto(ours, stock, inputs, call=None):
    """By the tolerance rule, which `check_module` would apply with the kernels forced."""
    call = call or forward
    with launches() as counts:
        check_module(ours, stock, inputs, None, ff.backend("auto")(call), call)
    return counts


def pair(stock, **options):
    return ff.accelerate(copy.deepcopy(stock), **{"skip_padding": True} | options), stock


@on_turing
@pytest.mark.parametrize("family", ["Bert", "MPNet", "ModernBert"])
@pytest.mark.parametrize("graphs", [False, True])
def test_torch_attends_and_all_else_stays_packed_on_our_kernels(family, graphs):
    ours, stock = pair(build(family), graphs=graphs)
    counts = check_on_auto(ours, stock, INPUTS, states)
    assert counts["pad_tokens"] and counts["pack_heads"] and counts["add_norm_backward"]
    steps = ff.explain(pair(stock)[0], **INPUTS)
    assert {step.path for step in steps if step.op == "attention"} == {"reference"}
    assert not counts["attention_forward"] and "unfused" not in {step.path for step in steps}


@on_turing
def test_an_encoder_decoder_a_classifier_and_lora():
    given = seq2seq.source("T5") | {"labels": seq2seq.LABELS}
    assert check_on_auto(*pair(seq2seq.build("T5")), given, loss)["pack_heads"]
    stock = adapted(build("Bert", "ForSequenceClassification"))
    assert check_on_auto(*pair(stock), INPUTS | {"labels": CLASSES}, loss)["pack_heads"]


@on_turing
@pytest.mark.parametrize("skip_padding", [False, True])
def test_torchs_transformer_with_the_batch_second(skip_padding):
    padding = padding_mask([5, 2], 5)
    inputs = {"src": randn(5, 2, 16), "tgt": randn(3, 2, 16), "src_key_padding_mask": padding}
    inputs |= {"memory_key_padding_mask": padding, "tgt_is_causal": True}
    inputs["tgt_mask"] = padding.new_ones(3, 3).triu(1)
    stock = randomized(nn.Transformer(16, 2, 1, 1, 32, 0.0, norm_first=skip_padding))
    assert check_on_auto(*pair(stock, skip_padding=skip_padding), inputs)["add_norm_forward"]


@on_turing
def test_short_sequences_and_deterministic_runs_keep_our_attention():
    ours, stock = pair(build("Bert", hidden_size=128, **ONE_LAYER, initializer_range=0.05))
    # At this width the rule keeps 8 tokens in float32, and 2 in float16. INPUTS has 12.
    short = {name: x[:, :8] for name, x in INPUTS.items()}
    assert check_on_auto(ours, stock, short, states)["attention_forward"]
    assert not check_on_auto(ours, stock, INPUTS, states)["attention_forward"]
    assert not check_on_auto(ours.half(), stock.half(), short, states)["attention_forward"]
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert check_on_auto(ours, stock, INPUTS, states)["attention_forward"]
    finally:
        torch.use_deterministic_algorithms(False)


@on_turing
@pytest.mark.parametrize("with_lora", [False, True])
def test_float16_under_a_gradient_scaler_follows_stock(with_lora):
    def trained(model):
        scaler, optimizer = (
            torch.amp.GradScaler(init_scale=256),
            torch.optim.SGD(model.parameters(), 0.02),
        )
        for _ in range(3):
            with torch.autocast("cuda", torch.float16):
                value = loss(model, **INPUTS, labels=CLASSES)
            scaler.scale(value).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert scaler.get_scale() == 256
        return torch.cat([one.detach().flatten() for one in model.parameters()])

    stock = build("Bert", "ForSequenceClassification")
    ours, stock = pair(adapted(stock) if with_lora else stock, graphs=True)
    start = torch.cat([one.detach().flatten() for one in stock.parameters()])
    with counted() as counts:
        moves = [trained(model) - start for model in (ours, stock)]
    assert torch.cosine_similarity(*moves, 0) > 0.999 and counts["replays"] == 6


@on_turing
def test_one_seed_gives_one_mask():
    model = ff.accelerate(build("Bert", "ForSequenceClassification", **DROPOUT))

    def run(**options):
        torch.manual_seed(0)
        value = loss(model, **INPUTS, labels=CLASSES, **options)
        return value, value.requires_grad and torch.autograd.grad(value, [*model.parameters()])

    expected = run()
    assert_close(run(output_hidden_states=True), expected)
    assert_close(torch.no_grad()(run)()[0], expected[0])
    model.gradient_checkpointing_enable()
    assert_close(run(), expected)


@on_turing
def test_a_frozen_search_gives_stocks_tokens():
    stock, options = seq2seq.build("Bart").eval(), {"num_beams": 2, "max_new_tokens": 6}
    models = ff.freeze(copy.deepcopy(stock)), stock
    assert torch.equal(*[one.generate(**seq2seq.source("Bart"), **options) for one in models])


@on_turing
def test_the_check_of_searches_covers_whispers_timestamps(monkeypatch):
    assert turing.group_of("rule_timestamps") == "search"
    monkeypatch.setattr(turing, "_passed", {(0, "layers")})
    monkeypatch.setattr(turing, "_failures", {})
    monkeypatch.setattr(kernels.search, "rule_timestamps", lambda *_: None)
    with pytest.warns(UserWarning, match="search disagrees"):
        assert turing.obstacle(0, "search")


@on_turing
def test_bfloat16_goes_to_torch():
    steps = ff.explain(ff.accelerate(build("Bert", **ONE_LAYER).bfloat16()), **INPUTS)
    assert {step.reason for step in steps if step.op == "add_norm"} == {"sm_75 has no bfloat16"}


@on_turing
@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_kernel_that_fails_its_check_makes_all_step_aside_with_one_warning(fault, monkeypatch):
    monkeypatch.setattr(turing, "_passed", set())
    monkeypatch.setattr(turing, "_failures", {})
    launch = kernels.layer_norm.forward_launch

    def planted(matrix, x, residual, rate, eps, *others):
        if fault == "raises":
            raise RuntimeError("no such instruction")
        return launch(matrix, x, residual, rate, eps + 0.01, *others)

    monkeypatch.setattr(kernels.layer_norm, "forward_launch", planted)
    ours, stock = pair(build("Bert", **ONE_LAYER))
    state = torch.cuda.get_rng_state(), torch.get_rng_state()
    found = "Norm in torch.float.. disagrees" if fault == "wrong" else "no such instruction"
    with pytest.warns(UserWarning, match=f"does not promise sm_75.*{found}") as caught:
        ours(**INPUTS), ours(**INPUTS)
    assert len(caught) == 1
    assert_close((torch.cuda.get_rng_state(), torch.get_rng_state()), state)
    assert not check_on_auto(ours, stock, INPUTS, states)
