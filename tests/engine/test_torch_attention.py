"""The layers on a GPU that our kernels do not serve, for which `backend("reference")` stands."""

import copy

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer.engine.backends import torch_attention
from tests.harness.compare import check_module, padding_mask, randn, randomized
from tests.integration import seq2seq
from tests.integration.encoders import CLASSES, INPUTS, build, loss
from tests.integration.test_lora import states

pytestmark = pytest.mark.gpu


@pytest.fixture
def made(monkeypatch):
    """Each `TorchAttention` that has made a mask."""
    found, make = [], torch_attention.TorchAttention._masks

    def recording(attention, q, k):
        found.append(attention)
        return make(attention, q, k)

    monkeypatch.setattr(torch_attention.TorchAttention, "_masks", recording)
    return found


@pytest.mark.parametrize("skip_padding", [False, True])
def test_all_layers_share_one_mask(skip_padding, made):
    stock = build("Bert", num_hidden_layers=3)
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=skip_padding)
    check_module(ours, stock, INPUTS, None, states)
    assert [one.grids is not None for one in made] == [skip_padding]


@pytest.mark.parametrize("skip_padding", [False, True])
def test_an_encoder_decoder_has_a_mask_for_each_kind_of_attention(skip_padding, made):
    stock = seq2seq.build("Bart")
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=skip_padding)
    check_module(ours, stock, seq2seq.source("Bart") | {"labels": seq2seq.LABELS}, None, loss)
    assert len(made) == 3


@pytest.mark.parametrize("skip_padding", [False, True])
def test_a_source_of_padding_alone_with_the_batch_second(skip_padding, made):
    padding = padding_mask([5, 0, 2], 5)
    inputs = {"src": randn(5, 3, 16), "tgt": randn(4, 3, 16)}
    inputs |= {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    stock = randomized(nn.Transformer(16, 2, 1, 1, 32, 0.0))
    check_module(ff.accelerate(copy.deepcopy(stock), skip_padding=skip_padding), stock, inputs)
    assert made


def test_with_dropout_padding_is_skipped_only_on_request():
    model = ff.accelerate(build("Bert", "ForSequenceClassification", hidden_dropout_prob=0.1))

    def packing():
        with ff.backend("reference"), torch.enable_grad():
            steps = ff.explain(model, **INPUTS, labels=CLASSES)
        return {step.path for step in steps if step.op == "packing"}

    assert packing() == {"padded"}
    model.eval()
    assert packing() == {"packed"}
    ff.accelerate(model.train(), skip_padding=True)
    assert packing() == {"packed"}
