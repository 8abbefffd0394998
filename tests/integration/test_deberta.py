"""What DeBERTa has that the other encoders lack. `test_encoder_families.py` has the rest."""

import copy

import pytest
import torch

import fastformer as ff
from tests.harness.compare import ACTIVATION, NORM, check_call, check_module
from tests.harness.device import DEVICE
from tests.harness.kernels import fused
from tests.ops.test_disentangled import KERNELS

from .encoders import ANSWERS, CLASSES, IDS, INPUTS, LABELS, build, check, loss, pair, paths

EVERYTHING = (*KERNELS, *NORM, *ACTIVATION)
SETTINGS = {
    "v3": {},
    "projections of its own": {"share_att_key": False, "norm_rel_ebd": "none"},
    "no buckets": {"position_buckets": -1, "max_relative_positions": 5},
    "content to position": {"pos_att_type": ["c2p"], "share_att_key": False},
    "position to content": {"pos_att_type": ["p2c"]},
    "no terms": {"pos_att_type": None},
    "absolute positions": {"relative_attention": False, "position_biased_input": True},
    "a convolution": {"conv_kernel_size": 3, "conv_act": "gelu"},
    "a convolution in the last layer": {"conv_kernel_size": 3, "num_hidden_layers": 1},
    "narrow embeddings": {"embedding_size": 8, "type_vocab_size": 2},
}


@pytest.mark.unsimulated
@pytest.mark.parametrize("changes", SETTINGS.values(), ids=SETTINGS)
def test_every_setting_with_and_without_its_padding(changes):
    ours, stock = pair("DebertaV2", options={}, **changes)
    check(ours, stock, INPUTS)
    check_call(ours, stock, **INPUTS, output_hidden_states=True, output_attentions=True)
    ours, stock = pair("DebertaV2", "ForSequenceClassification", **changes)
    check(ours, stock, INPUTS | {"labels": CLASSES}, call=loss)
    assert paths(ours, "packing", **INPUTS) == {"packed"}
    with torch.no_grad():
        for length in (12, 2, 1):  # a short batch needs few of the positions
            given = {name: x[:, :length] for name, x in INPUTS.items()}
            check_call(ff.freeze(ours), stock.eval(), **given)
        assert paths(ours, "attention", **INPUTS) <= {"frozen", "triton"}


@pytest.mark.parametrize("name", ["v3", "projections of its own", "a convolution"])
def test_the_answers_softmax_gets_stocks_padding_on_the_kernels(name):
    ours, stock = pair("DebertaV2", "ForQuestionAnswering", {}, **SETTINGS[name])
    check(ours, stock, INPUTS | ANSWERS, EVERYTHING, loss)
    assert not paths(ours, "layer", **INPUTS)


@pytest.mark.parametrize("frozen", [False, True])
def test_padding_that_has_a_label_needs_its_whole_row(frozen):
    ours, stock = pair("DebertaV2", "ForMaskedLM")
    given = INPUTS | {"labels": LABELS.clone()}
    given["labels"][2, 10] = 3
    with torch.set_grad_enabled(not frozen):
        check_call(ff.freeze(ours) if frozen else ours, stock, loss, **given)
        assert paths(ours, "packing", **given) == {"packed"}


@pytest.mark.parametrize("hooked", [False, True])
def test_each_layer_drops_the_positions_anew_and_backward_draws_the_same(hooked):
    ours = ff.accelerate(build("DebertaV2"))
    for layer in ours.encoder.layer:
        layer.attention.self.pos_dropout.p = 0.5
        if hooked:  # so that the layer runs op by op
            layer.output.dense.register_forward_hook(lambda *_: None)
    ours.encoder.norm_rel_ebd = []
    with fused(*KERNELS):
        ours(IDS)[0].square().mul(IDS[..., None]).sum().backward()
    unused = (ours.encoder.rel_embeddings.weight.grad == 0).float().mean()
    assert 0.1 < unused < 0.4  # an element has no gradient if both layers have dropped it


def test_the_kernels_drop_as_the_ops_do_one_by_one():
    rates = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}
    model, results = ff.accelerate(build("DebertaV2", "ForTokenClassification", **rates)), []
    for _ in range(2):
        torch.manual_seed(0)
        with fused(*KERNELS):
            value = loss(model, **INPUTS, labels=IDS % 2)
            results.append([value, *torch.autograd.grad(value, [*model.parameters()])])
        for layer in model.deberta.encoder.layer:
            layer.output.dense.register_forward_hook(lambda *_: None)
    assert paths(model, "layer", **INPUTS) == {"unfused"}
    torch.testing.assert_close(*results)


def test_lora_adapts_the_positions_projections_too():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["query_proj", "value_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(build("DebertaV2", "ForSequenceClassification"), config)
    ours = ff.accelerate(copy.deepcopy(stock))
    with torch.no_grad():
        check_call(ff.freeze(copy.deepcopy(stock)), stock.eval(), **INPUTS)
    check(ours, stock, INPUTS | {"labels": CLASSES}, EVERYTHING, loss)


def test_under_autocast():
    ours, stock = pair("DebertaV2", "ForSequenceClassification")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        check_module(ours, stock, INPUTS | {"labels": CLASSES}, EVERYTHING, loss)


@pytest.mark.parametrize(
    "change", ["its own positions", "odd buckets", "a layer's buckets", "a method"]
)
def test_what_it_does_in_another_way_goes_to_transformers(change):
    ours, stock = pair("DebertaV2", options={})
    for model in (ours, stock):
        own = model.encoder.layer[1].attention.self
        if change == "its own positions":
            model.encoder.get_rel_pos = lambda *_: None
        elif change == "odd buckets":
            for part in model.modules():
                if hasattr(part, "position_buckets"):
                    part.position_buckets = 5
        elif change == "a method":
            own.disentangled_attention_bias = lambda *_: None
        else:
            own.position_buckets = 2
    assert paths(ours, "model", **INPUTS) == {"transformers"}
    torch.testing.assert_close(ours(**INPUTS), stock(**INPUTS))


def test_the_newer_language_head_keeps_its_logits():
    ours, stock = pair(
        "DebertaV2", "ForMaskedLM", {"fused_loss": True, "skip_padding": True}, legacy=False
    )
    with pytest.warns(UserWarning, match="output layer is not the usual one"):
        check_call(ours, stock, loss, **INPUTS, labels=LABELS)
