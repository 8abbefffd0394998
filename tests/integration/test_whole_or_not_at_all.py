"""`accelerate` and `freeze` convert a model wholly, or leave it as it was."""

import pickle
from functools import partial

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer import api, integrations
from tests.integration import encoders, seq2seq

CALLS = {
    "accelerate": partial(ff.accelerate, skip_padding="always", graphs=True, fused_loss=True),
    "freeze": partial(ff.freeze, dtype=torch.bfloat16),
}
STARTS = {
    "stock": lambda model: model,
    "accelerated": ff.accelerate,
    "frozen": ff.freeze,
    "unpickled": lambda model: pickle.loads(pickle.dumps(ff.accelerate(model))),
}


def three_models():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    parts = encoders.build("Bert", "ForMaskedLM"), seq2seq.build("T5")
    return nn.ModuleList([*parts, nn.TransformerEncoder(layer, 1)])


def snapshot(model):
    """Each module's class and attributes, with the contents of its tables and of our states."""

    def contents(name, value):
        inside = getattr(value, "__dict__", None) if name.startswith("_fastformer") else value
        return id(value), {k: id(v) for k, v in inside.items()} if isinstance(
            inside, dict
        ) else None

    return [
        (type(module), {name: contents(name, value) for name, value in vars(module).items()})
        for module in model.modules()
    ]


def fail_at_the_third_call(monkeypatch, owner, name):
    original, calls = getattr(owner, name), []

    def failing(*args):
        calls.append(result := original(*args))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("owner", "name"), [(integrations.huggingface, "convert_base"), (api, "give_graphs")]
)
def test_a_failure_halfway_leaves_the_model_as_it_was(start, call, owner, name, monkeypatch):
    model = STARTS[start](three_models())
    before = snapshot(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at_the_third_call(patch, owner, name)
        CALLS[call](model)
    assert snapshot(model) == before
    assert snapshot(CALLS[call](model)) != before


def test_the_model_behind_a_graphed_child_is_put_back_too(monkeypatch):
    inner = three_models()
    classes = [*map(type, inner.modules())]
    with pytest.warns(UserWarning, match="no stack to graph"):
        outer = nn.ModuleList([ff.graphed(inner[0]), inner[1]])
    fail_at_the_third_call(monkeypatch, api, "give_graphs")
    with pytest.raises(KeyboardInterrupt):
        ff.freeze(outer)
    assert [*map(type, inner.modules())] == classes
