"""A plan is kept between calls, and any change to the model is still seen by the next one."""

import copy
import gc
import weakref
from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize, prune

import fastformer as ff
from fastformer.engine import stack
from fastformer.engine.state import state_of
from fastformer.native.extension import values_are_identical
from tests.harness.compare import check_call, randn, reseed
from tests.harness.device import DEVICE
from tests.integration import encoders, seq2seq
from tests.nn.test_accelerate import encoder as torch_encoder
from tests.serving.checks import without_the_native_engine

# Each gives a model and its inputs.
MODELS = {
    "torch.nn": lambda: (torch_encoder(activation="gelu"), {"src": randn(2, 5, 16)}),
    "BERT": lambda: (encoders.build("Bert"), {"input_ids": encoders.IDS}),
    "ModernBERT": lambda: (encoders.build("ModernBert"), {"input_ids": encoders.IDS}),
    "T5": lambda: (seq2seq.build("T5", "EncoderModel"), {"input_ids": seq2seq.SOURCE}),
}


class Halved(nn.Module):
    def forward(self, x):
        return x / 2


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 0.5


def pick(model, kind, index):
    """The name of a plain module of that kind inside the layers."""
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, kind)
        and any(part in name for part in ("layer.", "layers."))
        and not name.endswith("out_proj")  # torch's attention never calls it
        and isinstance(getattr(module, "weight", 0), nn.Parameter | int)
    ]
    return names[index % len(names)] if names else None


def replace_a_linear(model, name):
    old = model.get_submodule(name)
    new = nn.Linear(old.in_features, old.out_features, bias=old.bias is None, device=DEVICE)
    model.set_submodule(name, new)


def replace_a_weight(model, name):
    linear = model.get_submodule(name)
    linear.weight = nn.Parameter(linear.weight.flip(0))


def transpose_the_memory(model, name):
    weight = model.get_submodule(name).weight
    weight.data = (-weight.data).T.contiguous().T


def change_eps(model, name):
    model.get_submodule(name).eps = 0.5


def drop_everything(model, name):
    model.get_submodule(name).p = 1.0


def on_a_linear(change):
    return nn.Linear, lambda model, name: change(model.get_submodule(name))


# The kind of module that each applies to, and the change.
CHANGES = {
    "hook": on_a_linear(lambda m: m.register_forward_hook(lambda _, x, y: 2 * y)),
    "hook before": on_a_linear(lambda m: m.register_forward_pre_hook(lambda _, x: (-x[0],))),
    "no hooks": on_a_linear(lambda m: (m._forward_hooks.clear(), m._forward_pre_hooks.clear())),
    "class": on_a_linear(lambda m: setattr(m, "__class__", Shifted)),
    "in place": on_a_linear(lambda m: m.weight.detach().mul_(0.5)),
    "through data": on_a_linear(lambda m: m.weight.data.add_(0.1)),
    "no bias": on_a_linear(lambda m: setattr(m, "bias", None)),
    "parametrised": on_a_linear(
        lambda m: parametrize.register_parametrization(m, "weight", Halved())
    ),
    "child": (nn.Linear, replace_a_linear),
    "parameter": (nn.Linear, replace_a_weight),
    "strides": (nn.Linear, transpose_the_memory),
    "eps": (nn.LayerNorm, change_eps),
    "rate": (nn.Dropout, drop_everything),
    "train": (nn.Dropout, lambda model, name: model.get_submodule(name).train()),
    "eval": (nn.Module, lambda model, name: model.eval()),
}


def doubling_linears(module, args, output):
    return 2 * output if type(module) is nn.Linear else output


def shifted_forward(self, x):
    return nn.functional.linear(x, self.weight, self.bias) + 0.25


# These reach every model at once, and last for one call.
SURROUNDINGS = {
    "nothing": ExitStack,
    "global hook": lambda: nn.modules.module.register_module_forward_hook(doubling_linears),
    "patched class": lambda: mock.patch.object(nn.Linear, "forward", shifted_forward),
}


def output(model, **inputs):
    result = model(**inputs)
    return result if torch.is_tensor(result) else result[0]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("prepare", [ff.accelerate, ff.freeze])
@pytest.mark.filterwarnings("ignore:fastformer")
@given(
    steps=st.lists(
        st.tuples(
            st.sampled_from([*CHANGES]), st.integers(0, 99), st.sampled_from([*SURROUNDINGS])
        ),
        min_size=2,
        max_size=5,
    )
)
@torch.no_grad()
def test_random_changes_between_calls_are_seen(name, prepare, steps):
    reseed()
    stock, inputs = MODELS[name]()
    ours = prepare(copy.deepcopy(stock.train(prepare is ff.accelerate)))
    ours(**inputs)
    for change, index, surroundings in steps:
        kind, apply = CHANGES[change]
        if (target := pick(stock, kind, index)) is not None:
            for model in (ours, stock):
                reseed(index)
                apply(model, target)
        with SURROUNDINGS[surroundings]():
            check_call(ours, stock, output, **inputs)
    check_call(ours, stock, output, **inputs)


@pytest.mark.parametrize("engine", [nullcontext, without_the_native_engine])
def test_values_are_compared_by_identity_with_the_native_engine_and_without(engine):
    first, second = [1], [2]
    dicts = [{"a": first}, {}, {"b": second}]
    with engine():
        assert values_are_identical(dicts, [first, second])
        for others in ([first, [2]], [second, first], [first], [first, second, second]):
            assert not values_are_identical(dicts, others)


@pytest.mark.parametrize("name", MODELS)
def test_an_unchanged_model_is_described_and_lowered_once(name):
    model, inputs = MODELS[name]()
    ff.accelerate(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with mock.patch.object(stack, "lower", wraps=stack.lower) as lower:
        for _ in range(3):
            output(model, **inputs).square().mean().backward()
            optimizer.step()
        assert lower.call_count == 1
        output(model.eval(), **inputs)
        assert lower.call_count == 2


@pytest.mark.parametrize("name", MODELS)
def test_functional_call_uses_its_own_weights_and_leaves_none_behind(name):
    stock, inputs = MODELS[name]()
    ours = ff.accelerate(copy.deepcopy(stock))

    def call(model, **inputs):
        others = {name: weight.flip(0) for name, weight in model.named_parameters()}
        before, result = (
            output(model, **inputs),
            torch.func.functional_call(model, others, (), inputs),
        )
        return before, result if torch.is_tensor(result) else result[0], output(model, **inputs)

    before, other, after = check_call(ours, stock, call, **inputs)
    assert torch.equal(before, after) and not torch.allclose(before, other)


def test_a_setting_of_the_config_and_a_pruned_weight_are_seen():
    ours, stock = encoders.pair("Bert", options={})
    ours(encoders.IDS)
    for model in (ours, stock):
        model.config.output_hidden_states = True
        prune.l1_unstructured(model.encoder.layer[1].output.dense, "weight", 0.5)
    torch.testing.assert_close(ours(encoders.IDS), stock(encoders.IDS))
    ours.config.is_decoder = True
    assert encoders.paths(ours, "model", input_ids=encoders.IDS) == {"transformers"}


def test_a_replica_runs_on_its_own_weights_and_leaves_the_models_plan_alone():
    ours, stock = encoders.pair("Bert", options={})
    ours(encoders.IDS)
    kept = state_of(ours).description

    def replicate(module):
        """As DataParallel does, with other values in the copies of the weights."""
        replica = module._replicate_for_data_parallel()
        for name, child in module.named_children():
            setattr(replica, name, replicate(child))
        for name, weight in module._parameters.items():
            setattr(replica, name, None if weight is None else weight.flip(0))
        return replica

    check_call(ours, stock, lambda model: replicate(model)(encoders.IDS))
    check_call(ours, stock, input_ids=encoders.IDS)
    assert state_of(ours).description is kept


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("prepare", [ff.accelerate, ff.freeze])
def test_what_is_kept_holds_neither_a_replaced_weight_nor_the_model(name, prepare):
    model, inputs = MODELS[name]()
    with torch.no_grad():
        prepare(model)(**inputs)
    gc.collect()
    gc.disable()
    try:
        linear = model.get_submodule(pick(model, nn.Linear, 0))
        weight = weakref.ref(linear.weight)
        linear.weight = nn.Parameter(linear.weight.clone())
        assert weight() is None
        whole, weight = weakref.ref(model), weakref.ref(linear.weight)
        del model, linear
        assert whole() is None and weight() is None
    finally:
        gc.enable()
