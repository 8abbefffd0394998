"""PEFT's plain LoRA as an op of the plan, against PEFT's own layers on the stock model."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastformer as ff
from fastformer.engine.backends.kernels.dropout import Mask
from fastformer.engine.plan import LowRank
from fastformer.engine.stack import stacks_of
from tests import simulator
from tests.graphs.counting import counted
from tests.harness.compare import EVERYTHING, check_module
from tests.harness.device import DEVICE, ON_GPU
from tests.serving import checks

from . import seq2seq
from .encoders import CLASSES, IDS, INPUTS, MASK, build, inputs, loss, paths

peft = pytest.importorskip("peft")
ONE_LAYER = {"num_hidden_layers": 1}
LORA_PATH = {"fused" if ON_GPU else "reference"}


def config(targets="all-linear", **options):
    options = {"r": 3, "lora_alpha": 2, "init_lora_weights": False} | options
    return peft.LoraConfig(target_modules=targets, **options)


def adapted(model, *args, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(*args, **options))


def pair(stock, **options):
    return ff.accelerate(copy.deepcopy(stock), skip_padding=True, **options), stock


def states(model, **given):
    last = model(**given).last_hidden_state
    return last * given["attention_mask"][..., None] if "attention_mask" in given else last


def check(ours, stock, given=INPUTS, call=states):
    """Results and all gradients, on torch's ops and on the kernels."""
    for kernels in (None, ("attention_forward", "add_norm_forward"))[: 1 + ON_GPU]:
        check_module(ours, stock, given, kernels, call)
    assert paths(ours, "lora", **given) == LORA_PATH and not paths(ours, "linear", **given)


def low_ranks(model):
    (stack,) = [prepare() for prepare in stacks_of(model).values()]
    return [op for op in stack.bind(stack.variant, None).plan.ops if isinstance(op, LowRank)]


@pytest.mark.parametrize(
    "family", ["Bert", "DistilBert", "MPNet", "ModernBert", "NomicBert", "Albert", "ViT", "Dinov2"]
)
def test_on_every_linear_of_an_encoder(family):
    check(*pair(adapted(build(family))), inputs(family))


@pytest.mark.parametrize("family", ["Bart", "MT5", "Whisper"])
def test_on_every_linear_of_an_encoder_decoder(family):
    given = seq2seq.source(family) | {"labels": seq2seq.LABELS}
    check(*pair(adapted(seq2seq.build(family))), given, loss)


@pytest.mark.parametrize("targets", [["k_proj"], ["fc2"], ["out_proj"]])
def test_an_adapter_behind_frozen_layers_alone(targets):
    stock = adapted(seq2seq.build("Bart", encoder_layers=1, decoder_layers=1), targets)
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and "decoder" in name)
    check(*pair(stock), seq2seq.source("Bart") | {"labels": seq2seq.LABELS}, loss)


def test_ranks_and_scales_that_differ_and_a_base_that_trains_too():
    patterns = {"rank_pattern": {"value": 5, "1.output.dense": 1}, "alpha_pattern": {"key": 7}}
    stock = adapted(build("Bert"), use_rslora=True, **patterns)
    check(*pair(stock))
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_("lora_A" not in name)
    check(*pair(stock))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_half_weights(dtype, autocast):
    ours, stock = pair(adapted(build("Bert", **ONE_LAYER).to(dtype)))
    assert {p.dtype for p in ours.parameters() if p.requires_grad} == {torch.float32}

    def call(model, **given):
        with torch.autocast("cuda", dtype, autocast and next(model.parameters()).itemsize == 2):
            return states(model, **given)

    check_module(ours, stock, INPUTS, EVERYTHING, call)
    assert paths(ours, "lora", **INPUTS) == {"fused"}


@pytest.mark.parametrize("accelerate_first", [False, True])
def test_modules_to_save_keep_the_fast_route(accelerate_first):
    base = build("Roberta", "ForSequenceClassification")
    options = {"task_type": "SEQ_CLS", "modules_to_save": ["LayerNorm", "intermediate.dense"]}
    stock = adapted(copy.deepcopy(base), ["query", "value"], **options)
    ours = adapted(ff.accelerate(base) if accelerate_first else base, ["query", "value"], **options)
    ours = ours if accelerate_first else ff.accelerate(ours)
    for model in (ours, stock):
        for name, parameter in model.named_parameters():
            parameter.data += 0.1 * ("modules_to_save" in name)
    check(ours, stock, INPUTS | {"labels": CLASSES}, loss)
    assert paths(ours, "packing", **INPUTS) == {"packed"}
    with ours.disable_adapter(), stock.disable_adapter():
        checks.check(ours, stock, lambda model: model(**INPUTS).logits, wholly=False)


def with_two_adapters():
    stock = adapted(build("Bert", **ONE_LAYER), ["query", "dense"])
    stock.add_adapter("other", config(["query", "value"], r=2))
    return stock.eval()


def with_graphs(model):
    return ff.accelerate(model, skip_padding=True, graphs=True)


CHANGES = [
    lambda model: None,
    lambda model: model.set_adapter("other"),
    lambda model: model.base_model.set_adapter(["default", "other"]),
    lambda model: model.base_model.disable_adapter_layers(),
    lambda model: model.base_model.enable_adapter_layers(),
    lambda model: model.encoder.layer[0].attention.self.query.set_scale("other", 3),
    lambda model: [p.data.mul_(2) for name, p in model.named_parameters() if "lora_B" in name],
    lambda model: [p.data.neg_() for name, p in model.named_parameters() if "base_layer" in name],
    lambda model: model.merge_adapter(),
    lambda model: model.base_model.disable_adapter_layers(),  # the next call unmerges
    lambda model: None,
]


@pytest.mark.parametrize(
    "prepare",
    [ff.accelerate, ff.freeze, pytest.param(with_graphs, marks=pytest.mark.gpu)],
)
def test_switching_disabling_and_merging_between_calls(prepare):
    stock = with_two_adapters()
    ours = prepare(copy.deepcopy(stock))
    for change in CHANGES:
        change(ours), change(stock)
        with torch.no_grad():
            assert_close(*[checks.real_states(model, **INPUTS) for model in (ours, stock)])


def test_adapters_share_a_matmul_unless_they_drop():
    ours = ff.accelerate(adapted(build("Bert", **ONE_LAYER), ["query", "value"], lora_dropout=0.1))
    assert [len(op.adapters) for op in low_ranks(ours.train())] == [1, 1]
    assert [len(op.adapters) for op in low_ranks(ours.eval())] == [2]


class GivenMask(nn.Module):
    def __init__(self, factors):
        super().__init__()
        self.register_buffer("factors", factors)

    def forward(self, x):
        return x * self.factors


@pytest.mark.gpu
def test_with_dropout_the_gradients_are_pefts_under_the_same_masks(monkeypatch):
    ours, stock = pair(
        adapted(build("Bert", **ONE_LAYER), ["query", "value", "dense"], lora_dropout=0.4)
    )
    given, masks, apply = {"input_ids": IDS}, [], Mask.apply

    def recording(mask, run, x, *args):
        masks.append(apply(mask, run, torch.ones_like(x), x.dtype).view(*IDS.shape, -1))
        return apply(mask, run, x, *args)

    def seeded(model, **given):
        torch.manual_seed(0)
        return states(model, **given)

    with monkeypatch.context() as patch:
        patch.setattr(Mask, "apply", recording)
        seeded(ours.train(), **given)
    assert len(masks) == 5 and not torch.equal(masks[0], masks[1])
    assert 0.35 < torch.cat([mask.flatten() == 0 for mask in masks]).float().mean() < 0.45
    layers = [one for one in stock.encoder.modules() if hasattr(one, "lora_dropout")]
    for layer, mask in zip(layers, masks, strict=True):
        layer.lora_dropout["default"] = GivenMask(mask)
    check_module(ours, stock, given, EVERYTHING, seeded)


@pytest.mark.parametrize("family", ["Bert", "Bart"])
def test_one_seed_gives_one_mask_on_every_route(family):
    if family == "Bert":
        model, given = build("Bert", "ForSequenceClassification"), INPUTS | {"labels": CLASSES}
    else:
        model = seq2seq.build("Bart", encoder_layers=1, decoder_layers=1)
        given = seq2seq.source("Bart") | {"labels": seq2seq.LABELS}
    model = ff.accelerate(adapted(model, lora_dropout=0.3).train(), fused_loss=family == "Bart")

    def run(model, **options):
        torch.manual_seed(0)
        value = loss(model, **given, **options)
        trained = [p for p in model.parameters() if p.requires_grad]
        return value, torch.autograd.grad(value, trained) if value.requires_grad else None

    expected = run(model)
    assert_close(run(model, output_hidden_states=True), expected)
    assert_close(torch.no_grad()(run)(model)[0], expected[0])
    if ON_GPU:
        with counted() as counts:
            assert_close(run(ff.graphed(model)), expected)
        assert counts["replays"]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(run(model), expected)
    if ON_GPU:
        with counted() as counts:
            assert_close(run(ff.graphed(model)), expected)
        assert counts["replays"]


@pytest.mark.gpu
def test_no_mask_is_saved_and_no_input_for_a_frozen_weight():
    def saved(targets):
        model = ff.accelerate(
            adapted(build("Bert", **ONE_LAYER), targets, lora_dropout=0.1).train()
        )
        found = {}

        def keep(x):
            if x.dim() == 2 and len(x) == IDS.numel():
                found[x.data_ptr()] = x
            return x

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            model(IDS)
        assert all(x.is_floating_point() for x in found.values())
        return sorted(x.shape[1] for x in found.values())

    # The last norm's sum and statistics, and 3 columns for each adapter. Those of the last Linear
    # need its input, which without an Activate in the backward pass has to be saved.
    assert saved(r".*\d\.output\.dense") == [2, 3, 16, 32]
    assert saved(r".*(intermediate|\d\.output)\.dense") == [2, 3, 3, 16, 16, 32]


@pytest.mark.simulator
def test_autocast_casts_no_more_bytes_than_under_stock():
    def cast_bytes(model):
        with simulator.tracing() as events:
            with torch.autocast("cuda", torch.bfloat16):
                value = states(model, **INPUTS).sum()
            value.backward()
        return sum(one.bytes for one in events if one.kind == "op" and "copy" in one.name)

    ours, stock = pair(adapted(build("Bert"), ["query", "value"]))
    assert 0 < cast_bytes(ours) <= cast_bytes(stock)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, *[torch.int8] * (not ON_GPU)])
def test_freeze_merges_the_adapters_and_leaves_the_originals(dtype):
    stock = adapted(build("Bert")).eval()
    ours, merged = checks.frozen(stock, dtype), copy.deepcopy(stock).merge_and_unload()
    with torch.no_grad():
        expected = checks.real_states(ff.freeze(merged, dtype), **INPUTS)
        actual = checks.real_states(ours, **INPUTS)
    if dtype is None:
        checks.check(ours, stock, checks.real_states, **INPUTS)
    else:  # adding the update after the rounding would be off by far more
        assert_close(actual, expected)
    checks.assert_frozen(ours, **INPUTS)
    assert not paths(ours, "lora", **INPUTS)
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


@checks.on_the_cpu
def test_freeing_the_originals_frees_the_adapters_too():
    stock = adapted(build("Bert"), ["query", "value"]).eval()
    checks.check(checks.frozen(stock, keep_weights=False), stock, checks.real_states, **INPUTS)


@pytest.mark.parametrize("prepare", [ff.accelerate, ff.freeze])
def test_generate_runs_the_adapters_in_our_step(prepare):
    stock = adapted(seq2seq.build("MT5"), task_type="SEQ_2_SEQ_LM").eval()
    ours = prepare(copy.deepcopy(stock))
    options = seq2seq.source("MT5") | {"num_beams": 2, "min_new_tokens": 5, "max_new_tokens": 6}
    assert torch.equal(ours.generate(**options), stock.generate(**options))
    assert "fused" in paths(ours.generate, "search", **options)
    assert not paths(ours.generate, "linear", **options)
    first = stock.generate(**options)
    for model in (ours, stock):
        torch.manual_seed(2)
        model.add_adapter("other", config(task_type="SEQ_2_SEQ_LM"))
        model.eval().set_adapter("other")
    assert torch.equal(ours.generate(**options), second := stock.generate(**options))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("options", "given", "reason"),
    [
        ({"use_dora": True}, {}, "DoraLinearVariant"),
        ({"lora_bias": True}, {}, "has a bias"),
        ({}, {"adapter_names": ["default", "__base__", "default"]}, "each row chooses"),
    ],
    ids=["DoRA", "a bias", "by row"],
)
def test_other_adapters_stay_right_on_the_slower_route(options, given, reason):
    ours, stock = pair(adapted(build("Bert", **ONE_LAYER), ["query"], **options).eval())
    checks.check(ours, stock, checks.real_states, wholly=False, **INPUTS, **given)
    (step,) = [one for one in ff.explain(ours, **INPUTS, **given) if one.op == "linear"]
    assert step.path == "module" and reason in step.reason


def test_a_quantised_base_is_called():
    class Rounded(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, (self.weight * 4).round() / 4, self.bias)

    stock = adapted(build("Bert", **ONE_LAYER), ["query"]).eval()
    stock.encoder.layer[0].attention.self.query.base_layer.__class__ = Rounded
    ours = ff.accelerate(copy.deepcopy(stock))
    checks.check(ours, stock, checks.real_states, wholly=False, **INPUTS)
    assert any("quantised" in step.reason for step in ff.explain(ours, IDS, MASK))


def test_on_torchs_transformer_and_our_classic_attention():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    stock = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).to(DEVICE)
    peft.inject_adapter_in_model(config(["linear1", "linear2"]), stock)
    x = torch.randn(2, 3, 16, device=DEVICE)
    check(*pair(stock), {"src": x}, None)
    lone = ff.models.MultiHeadedAttention(2, 16, 0.0).to(DEVICE)
    peft.inject_adapter_in_model(config(r"linears\.\d"), lone)
    before = lone(x, x, x, None)
    for linear in lone.linears:
        linear.merge()
    assert_close(lone(x, x, x, None), before)
