"""Whatever is done to a frozen model either works, or raises and names `restore`."""

import copy
import gc
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.optim import swa_utils

import fastformer as ff
from fastformer.engine import copies
from fastformer.engine.state import state_of
from fastformer.reference import tolerance
from tests import simulator
from tests.harness.compare import assert_within_tolerance
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.kernels import fused
from tests.integration import encoders, seq2seq

from .checks import assert_frozen, check, frozen, on_the_cpu, real_states


def states(model):
    return real_states(model, **encoders.INPUTS)


def used(stock, dtype=None):
    model = frozen(stock, dtype)
    states(model)
    return model


def assert_is_stocks(actual, stock):
    def explicit(model):
        return {"states": states(model)}

    assert_within_tolerance({"states": actual}, explicit, {"model": stock.eval()}, tolerance.MODEL)


def test_weights_are_laid_out_once_and_threads_share_them(monkeypatch):
    made, join = [], copies.join
    monkeypatch.setattr(copies, "join", lambda some, dtype: made.extend(some) or join(some, dtype))
    model = frozen(encoders.build("Bert"), torch.bfloat16)
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(torch.no_grad()(lambda _: states(model)), range(12))]
    assert len(made) == 2 * 4 and all(torch.equal(x, results[0]) for x in results)


CHANGES = {
    "load": lambda model, other: model.load_state_dict(other.state_dict()),
    "assign": lambda m, other: m.load_state_dict(copy.deepcopy(other.state_dict()), assign=True),
    "round trip": lambda model, _: model.bfloat16().float(),
    "one bias": lambda model, _: model.encoder.layer[1].attention.self.value.bias.detach().add_(1),
    "one Linear": lambda model, other: setattr(
        model.encoder.layer[0].output, "dense", other.encoder.layer[0].output.dense
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_seen(change):
    stock, other = encoders.build("Bert"), encoders.build("Bert").eval()
    ours = used(stock)
    for model in (ours, stock):
        CHANGES[change](model, other)
    check(ours, stock, real_states, **encoders.INPUTS)


def average(model, other):
    swa_utils.get_ema_multi_avg_fn(0.5)([*model.parameters()], [*other.parameters()], 1)


def step_a_fused_optimizer(model, other):
    for weight, gradient in zip(model.parameters(), other.parameters()):
        weight.grad = gradient.detach().clone()
    torch.optim.AdamW(model.parameters(), 0.05, fused=True).step()


def write_through_data(model, other):
    for weight, new in zip(model.parameters(), other.parameters()):
        weight.data.copy_(new)


def write_half_of_one_weight(model, _):
    """Its first and its last values stay as they are."""
    weight = next(
        x
        for name, x in model.named_parameters()
        if name.endswith(("value.weight", "v_proj.weight"))
    )
    weight.data[4:12] += 1


UNCOUNTED = [average, step_a_fused_optimizer, write_through_data, write_half_of_one_weight]


@pytest.mark.parametrize("update", UNCOUNTED)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16] + [torch.int8] * (not ON_GPU))
@torch.no_grad()
def test_updates_that_torch_does_not_count_are_seen(update, dtype):
    ours, other = used(encoders.build("Bert"), dtype), encoders.build("Bert")
    before = states(ours)
    update(ours, other)
    with fused("find_changed_weights", "copy_changed_weights") if ON_GPU else nullcontext():
        after = states(ours)
    assert torch.equal(after, states(copy.deepcopy(ours))) and not torch.equal(after, before)


@pytest.mark.parametrize("update", UNCOUNTED)
@torch.no_grad()
def test_a_search_that_was_kept_sees_them_too(update):
    ours, other = frozen(seq2seq.build("Bart"), torch.bfloat16), seq2seq.build("Bart")
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}

    def logits(model):
        return torch.stack(model.generate(**seq2seq.source("Bart"), **options).logits)

    before = logits(ours)
    update(ours, other)
    after = logits(ours)
    assert torch.equal(after, logits(copy.deepcopy(ours))) and not torch.equal(after, before)


@pytest.mark.simulator
@torch.no_grad()
def test_looking_for_updates_takes_two_launches_and_no_wait():
    model = used(encoders.build("Bert"), torch.bfloat16)
    model(encoders.IDS)
    average(model, encoders.build("Bert"))
    events = simulator.trace(lambda: model(encoders.IDS))
    launched = events.names("launch")
    assert launched["find_changed_weights"] == launched["copy_changed_weights"] == 1
    assert events.count_of("replay") == 1 and not events.count_of("wait")


def test_an_adapter_that_is_merged_later_is_seen():
    peft, ours = pytest.importorskip("peft"), used(encoders.build("Bert"))
    before, config = (
        states(ours),
        peft.LoraConfig(target_modules=["value"], init_lora_weights=False),
    )
    merged = peft.get_peft_model(ours, config).merge_and_unload().eval()
    assert not torch.equal(states(merged), before)
    assert_is_stocks(states(merged), ff.restore(copy.deepcopy(merged)))


def test_loading_into_weights_that_were_made_in_inference_mode():
    other = encoders.build("Bert").eval()
    with torch.inference_mode():
        ours = copy.deepcopy(frozen(encoders.build("Bert")))
        states(ours)
        ours.load_state_dict(other.state_dict())
        assert torch.equal(states(ours), states(frozen(other)))
        assert not any(m._load_state_dict_post_hooks for m in ff.restore(ours).modules())


def test_a_search_that_was_kept_sees_loaded_weights():
    ours, other = frozen(seq2seq.build("Bart")), seq2seq.build("Bart").eval()
    options = seq2seq.source("Bart") | {"max_new_tokens": 8, "min_new_tokens": 8}
    before = ours.generate(**options)
    ours.load_state_dict(other.state_dict())
    assert torch.equal(ours.generate(**options), other.generate(**options))
    assert not torch.equal(before, other.generate(**options))


def test_the_copies_go_with_their_originals():
    model = used(encoders.build("Bert"))
    weights = state_of(model).frozen
    assert weights.copies
    model.double()
    gc.collect()
    assert not weights.copies
    assert states(model).dtype == torch.float64


@pytest.mark.gpu
def test_moving_between_devices():
    stock = encoders.build("Bert")
    ours, on_cpu = used(stock).cpu(), {name: x.cpu() for name, x in encoders.INPUTS.items()}
    assert_frozen(ours, **on_cpu)
    check(ours.to(DEVICE), stock, real_states, **encoders.INPUTS)
    with pytest.raises(ValueError, match="int8 is not for cuda"):
        ff.freeze(ours, torch.int8)
    with pytest.raises(RuntimeError, match=r"int8, which is for the CPU.*restore"):
        states(ff.freeze(ours.cpu(), torch.int8).to(DEVICE))


def test_training_raises_and_a_head_can_still_learn_on_top():
    model = frozen(encoders.build("Bert", "ForSequenceClassification"))
    inputs = encoders.INPUTS | {"labels": encoders.CLASSES}
    output = model(**inputs, output_hidden_states=True)
    for result in (output.loss, output.hidden_states[1].sum()):
        with pytest.raises(RuntimeError, match=r"frozen.*restore"):
            result.backward()
    with pytest.raises(RuntimeError, match=r"frozen.*restore"):
        model.train()(**inputs)
    model.bert.eval().requires_grad_(False)
    model(**inputs).loss.backward()
    assert model.classifier.weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16] + [torch.int8] * (not ON_GPU))
def test_saving_and_restoring_are_exact(dtype, tmp_path):
    stock = encoders.build("Bert")
    ours = used(stock, dtype)
    ours.save_pretrained(tmp_path)
    for model in (ours, type(stock).from_pretrained(tmp_path).to(DEVICE)):
        torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    torch.save(ours, file := io.BytesIO())
    for twin in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(states(twin), states(ours))
    assert type(ff.restore(ours)) is type(stock) and torch.equal(states(ours), states(stock))
    states(ours.train()).sum().backward()


def test_a_hook_that_comes_later_is_called():
    stock = encoders.build("Bert")
    ours = used(stock)
    for model in (ours, stock):
        model.encoder.layer[0].output.dense.register_forward_hook(lambda _, x, y: 2 * y)
    assert_is_stocks(states(ours), stock)
    assert "custom or has hooks" in str(ff.explain(ours, **encoders.INPUTS))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_each_further_hook_leaves_the_other_layers_on_their_own_weights(dtype):
    stock = encoders.build("Bert")
    ours = used(stock, dtype)
    for name in ("output.dense", "intermediate.dense", "attention.output.dense"):
        for model in (ours, stock):
            model.encoder.layer[0].get_submodule(name).register_forward_hook(lambda *_: None)
        assert torch.equal(states(ours), states(used(stock, dtype)))


@on_the_cpu
def test_another_default_device_changes_nothing():
    ours, ids = used(encoders.build("Bert")), encoders.IDS[:1]
    expected = ours(ids)[0]
    with torch.device("meta"):
        assert torch.equal(ours(ids)[0], expected)


@on_the_cpu
def test_a_sequence_first_batch_without_padding_runs_in_one_native_call():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32)
    stock, x = (
        torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
        torch.randn(5, 3, 16),
    )
    ours = ff.freeze(copy.deepcopy(stock))
    torch.testing.assert_close(ours(x), stock.eval()(x))
    assert {step.path for step in ff.explain(ours, x)} == {"packed", "frozen"}


@on_the_cpu
def test_a_compiler_gets_the_original_weights():
    stock = encoders.build("Bert")
    program = torch.export.export(
        used(stock, torch.int8), (), encoders.INPUTS | {"return_dict": False}
    )
    out = program.module()(**encoders.INPUTS, return_dict=False)[0][encoders.MASK == 1]
    assert_is_stocks(out, stock)


def test_bad_arguments_change_nothing():
    model = encoders.build("Bert")
    with pytest.raises(ValueError, match=r"dtype must be None.* got 'int8'"):
        ff.freeze(model, "int8")
    assert model.training and not state_of(model).options.skip_padding
    with pytest.warns(UserWarning, match="no stack of layers to freeze in Linear"):
        ff.freeze(torch.nn.Linear(2, 2))
