"""At a rate of 1 dropout is deterministic, so each site of each model can be held against stock."""

import copy

import pytest
import torch
from torch import nn

import fastformer as ff
from tests.harness.compare import check_module, padding_mask, randn, randomized
from tests.harness.device import DEVICE, ON_GPU
from tests.integration.test_huggingface import INPUTS, pair
from tests.models.test_bert import KEPT, SIZES
from tests.models.test_encoder_decoder import (
    SRC,
    TGT,
    classic,
    plain_classic,
    small,
    stock_stacks,
    with_stock_classes,
)

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


def sites(model):
    kinds = {nn.Dropout: "p", nn.MultiheadAttention: "dropout"}
    return {
        name: attribute
        for name, module in model.named_modules()
        for kind, attribute in kinds.items()
        if isinstance(module, kind)
    }


def check_each_site(ours, stock, inputs, count, call=None, call_stock=None):
    assert len(sites(stock)) == count and sites(ours) == sites(stock)
    kernels = ("attention_forward", "add_norm_backward") if ON_GPU else None
    usual = check_module(ours, stock, inputs, kernels, call, call_stock)["output 0"]
    for name, attribute in sites(stock).items():
        changed = copy.deepcopy((ours, stock))
        for model in changed:
            setattr(model.get_submodule(name), attribute, 1.0)
        dropped = check_module(*changed, inputs, kernels, call, call_stock)["output 0"]
        assert not torch.equal(dropped, usual), name
        with torch.no_grad():
            resting = (call or nn.Module.__call__)(changed[0].eval(), **inputs)
        torch.testing.assert_close(resting, usual, msg=f"{name} drops in eval mode")


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_transformer(norm_first):
    stock = randomized(nn.Transformer(16, 1, 1, 1, 32, 0.0, "gelu", norm_first=norm_first))
    padding = padding_mask([5, 2], 5)
    inputs = {"src": randn(5, 2, 16), "tgt": randn(3, 2, 16)}
    inputs |= {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    check_each_site(ff.accelerate(copy.deepcopy(stock)), stock, inputs, 10)


def test_a_lone_attention():
    stock = randomized(nn.MultiheadAttention(16, 1, 1.0))
    for need_weights in (False, True):

        def call(module, x, need_weights=need_weights):
            return module(x, x, x, need_weights=need_weights)

        kernels = () if ON_GPU else None
        check_module(
            ff.accelerate(copy.deepcopy(stock)), stock, {"x": randn(5, 2, 16)}, kernels, call
        )


@pytest.mark.parametrize(
    "family, count", [("Bert", 5), ("Roberta", 5), ("XLMRoberta", 5), ("DistilBert", 4)]
)
def test_transformers(family, count):
    depth = {"n_layers" if family == "DistilBert" else "num_hidden_layers": 1}
    check_each_site(*pair(family, **depth), INPUTS, count, lambda m, **x: m(**x).logits)


def test_our_bert():
    sizes = SIZES | {"num_hidden_layers": 1}
    stock = randomized(transformers.BertModel(transformers.BertConfig(**sizes)))
    ours = ff.models.BertModel(sizes).to(DEVICE)
    ours.load_state_dict(stock.state_dict())
    check_each_site(ours, stock, INPUTS, 4, lambda m, **x: m(**x).last_hidden_state * KEPT)


def test_make_model():
    ours = small(layers=1, heads=1)
    inputs = {"src": SRC, "tgt": TGT}
    check_each_site(ours, with_stock_classes(ours), inputs, 12, None, stock_stacks)


def test_the_classic_blocks():
    ours = classic()
    del ours.encoder.layers[1], ours.decoder.layers[1]
    check_each_site(ours, ours, {"src": SRC, "tgt": TGT}, 12, None, plain_classic)
