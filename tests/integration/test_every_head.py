"""Every head and option of transformers, beside stock: the loss, and the output's members."""

import copy
import inspect
import itertools
import sys

import pytest
import torch
from torch import nn

import fastformer as ff
from tests.harness.compare import check_call, randn, randomized
from tests.harness.device import DEVICE

from . import encoders, seq2seq
from .encoders import transformers

pytestmark = [pytest.mark.unsimulated, pytest.mark.filterwarnings("ignore")]
CONFIGS = encoders.CONFIGS | seq2seq.CONFIGS
CACHES = {"past_key_values", "cache"}  # the manual says when these are left out

# Full, padded on the right, and padded on the left. Each row ends in EOS, as classifiers demand.
IDS = torch.tensor([[5, 6, 7, 8, 9, 2], [11, 12, 2, 1, 1, 1], [1, 1, 13, 14, 15, 2]], device=DEVICE)
MASK = (IDS != 1).long()


def classes_of(family):
    home = sys.modules[getattr(transformers, f"{family}Model").__module__]
    names = [name for name in home.__all__ if name.startswith(family)]
    models = [one for one in names if issubclass(getattr(home, one), transformers.PreTrainedModel)]
    abstract = ("PreTrainedModel", "PretrainedModel", "Backbone")
    return [(family, name) for name in models if not name.endswith(abstract)]


CLASSES = [one for family in CONFIGS for one in classes_of(family)]


def build(family, name, **changes):
    config = getattr(transformers, f"{family}Config")(**CONFIGS[family] | changes)
    config.encoder_stride = 4  # for masked image modelling
    model = randomized(getattr(transformers, name)(config))
    for module in model.modules():  # some heads have a rate of their own
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def inputs_for(model, labelled_padding=False):
    name, takes = type(model).__name__, inspect.signature(model.forward).parameters
    if "pixel_values" in takes:
        inputs = {"pixel_values": randn(3, 3, 8, 8)}
    elif "input_features" in takes:
        inputs = {"input_features": randn(3, 4, 14)}
    else:
        inputs = {"input_ids": IDS, "attention_mask": MASK}
    if name.endswith("ForMultipleChoice"):
        return {key: x[None] for key, x in inputs.items()} | {"labels": encoders.CLASSES[1:2]}
    if name.endswith("ForQuestionAnswering"):
        return inputs | {"start_positions": IDS[:, 0] % 3, "end_positions": IDS[:, 2] % 3}
    if name.endswith(("SequenceClassification", "ImageClassification", "AudioClassification")):
        return inputs | {"labels": encoders.CLASSES}
    if "labels" not in takes:
        return inputs | ({"decoder_input_ids": IDS} if "decoder_input_ids" in takes else {})
    if name.endswith("NextSentencePrediction"):
        return inputs | {"labels": encoders.CLASSES}
    binary = name.endswith(("TokenClassification", "ElectraForPreTraining"))
    labels = IDS % 2 if binary else IDS
    if not labelled_padding and name != "ElectraForPreTraining":
        labels = labels.masked_fill(MASK == 0, -100)
    extra = {"next_sentence_label": encoders.CLASSES} if "next_sentence_label" in takes else {}
    return inputs | {"labels": labels} | extra


@pytest.mark.parametrize("family, name", CLASSES)
@pytest.mark.parametrize("labelled_padding", [False, True])
def test_skipping_padding_changes_no_loss(family, name, labelled_padding):
    stock = build(family, name)
    inputs = inputs_for(stock, labelled_padding)
    if stock(**inputs).get("loss") is None:
        pytest.skip("has no loss")
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    check_call(ours, stock, encoders.loss, **inputs)
    with torch.no_grad():
        check_call(ff.freeze(ours), stock.eval(), encoders.loss, **inputs)


@pytest.mark.parametrize(
    "family, name", [one for one in CLASSES if one[1].endswith(("ForCausalLM", "LMHeadModel"))]
)
def test_skipping_padding_changes_no_token_of_a_causal_head(family, name):
    stock = build(family, name).eval()
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    options = {"attention_mask": MASK, "max_new_tokens": 3, "use_cache": False, "pad_token_id": 1}
    assert torch.equal(*(model.generate(IDS, **options) for model in (ours, stock)))


def outline(result):
    """Its classes, members and shapes, but for any cache."""
    if torch.is_tensor(result):
        return result.shape
    if isinstance(result, dict):
        return type(result), [(key, outline(x)) for key, x in result.items() if key not in CACHES]
    if isinstance(result, tuple | list):
        return type(result), [outline(x) for x in result if not isinstance(x, transformers.Cache)]
    return result


@pytest.mark.parametrize("family, name", CLASSES)
@pytest.mark.parametrize("attention", ["eager", None])
@torch.no_grad()
def test_outputs_have_stocks_class_and_members(family, name, attention):
    stock = build(family, name, attn_implementation=attention).eval()
    ours, inputs = ff.accelerate(copy.deepcopy(stock), skip_padding=True), inputs_for(stock)
    if "use_cache" in inspect.signature(stock.forward).parameters:
        inputs["use_cache"] = False
    for flags in itertools.product([False, True], repeat=3):
        options = dict(zip(("output_hidden_states", "output_attentions", "return_dict"), flags))
        actual, expected = (model(**inputs, **options) for model in (ours, stock))
        if attention is None and options["output_attentions"]:
            # Stock's SDPA leaves the tuple of weights empty, and ours may fill it.
            assert (type(actual), len(actual)) == (type(expected), len(expected)), options
        else:
            assert outline(actual) == outline(expected), options


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("ignored", [{"labels": IDS}, {"idx": IDS[:, 0]}, {"task": "search"}])
@torch.no_grad()
def test_an_argument_that_stock_ignores_changes_nothing(family, ignored):
    model = ff.freeze(build(family, f"{family}Model"), None if DEVICE.type != "cpu" else torch.int8)
    inputs = inputs_for(model) | ({"use_cache": False} if family in seq2seq.CONFIGS else {})
    assert torch.equal(model(**inputs, **ignored)[0], model(**inputs)[0])
    assert not encoders.paths(model, "model", **inputs, **ignored)


@pytest.mark.parametrize("family", seq2seq.CONFIGS)
def test_labels_in_generate_change_nothing_and_explain_names_its_modules(family):
    model = ff.freeze(seq2seq.build(family), None if DEVICE.type != "cpu" else torch.int8)
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    options |= seq2seq.source(family)
    plain, labelled = model.generate(**options), model.generate(**options, labels=seq2seq.LABELS)
    assert torch.equal(torch.stack(plain.logits), torch.stack(labelled.logits))
    steps = ff.explain(model.generate, **options, labels=seq2seq.LABELS)
    assert not any(step.path == "transformers" for step in steps)
    names = {step.module for step in steps}
    assert names <= {name for name, _ in model.named_modules()}
    assert all(any(side in name for name in names) for side in ("encoder.", "decoder."))
