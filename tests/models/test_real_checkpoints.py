"""Published checkpoints against transformers. They are downloaded, so this runs on request only."""

import copy
import os

import pytest
import torch

import fastformer as ff
from fastformer.reference import tolerance
from tests.harness.compare import EVERYTHING, LOSS, assert_within_tolerance, check_module
from tests.harness.device import DEVICE
from tests.harness.kernels import fused

pytestmark = pytest.mark.skipif(
    "REAL_CHECKPOINTS" not in os.environ, reason="set REAL_CHECKPOINTS=1"
)
transformers = pytest.importorskip("transformers")

TEXTS = {
    "google-bert/bert-base-uncased": [
        ("The capital of France is Paris.", "It lies on the Seine, in the north of the country."),
        ("He bought milk.", "Penguins cannot fly."),
    ],
    "google-bert/bert-base-chinese": [
        ("北京是中国的首都。", "它有很长的历史。"),
        ("我喝茶。", "下雨了。"),
    ],
}


def load(name, pairs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = dict(tokenizer(*map(list, zip(*pairs)), padding=True, return_tensors="pt").to(DEVICE))
    ids = inputs["input_ids"]
    chosen = (torch.arange(ids.shape[1], device=DEVICE) % 5 == 2) & (ids != 0)
    inputs["input_ids"] = ids.masked_fill(chosen, tokenizer.mask_token_id)
    targets = {
        "labels": ids.masked_fill(~chosen, -100),
        "next_sentence_label": torch.arange(len(ids), device=DEVICE),
    }
    models = (
        library.BertForPreTraining.from_pretrained(name).to(DEVICE)
        for library in (ff.models, transformers)
    )
    return *models, inputs, targets


def outputs(model, **inputs):
    real = inputs["attention_mask"] != 0
    out = model(**inputs, output_hidden_states=True)
    states = {f"hidden state {i}": state[real] for i, state in enumerate(out.hidden_states)}
    return states | {"MLM": out.prediction_logits[real], "NSP": out.seq_relationship_logits}


@pytest.mark.parametrize("name", TEXTS)
def test_states_logits_loss_and_gradients(name):
    ours, stock, inputs, targets = load(name, TEXTS[name])
    check_module(ours, stock, inputs | targets, call=lambda model, **x: model(**x).loss)
    check_module(ours, stock, inputs, call=outputs)


def test_a_short_batch_through_the_kernels():
    ours, stock, inputs, targets = load(next(iter(TEXTS)), [("Paris is big.", "It is old.")])

    @torch.no_grad()
    def results(model):
        out = model(**inputs, **targets, output_hidden_states=True)
        return {
            "loss": out.loss,
            "NSP": out.seq_relationship_logits,
            "hidden": out.hidden_states[-1],
        }

    with fused(*(name for name in EVERYTHING if name.endswith("forward")), *LOSS):
        actual = results(ours)
    assert_within_tolerance(actual, results, {"model": stock}, tolerance.MODEL)


def test_an_accelerated_classifier_gives_the_stock_logits_on_the_kernels():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["A charming film.", "It is slow, dull and far too long.", "Fine."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(name).to(DEVICE)

    @torch.no_grad()
    def results(model):
        return {"logits": model(**inputs).logits}

    with fused(*(name for name in EVERYTHING if name.endswith("forward"))):
        actual = results(ff.accelerate(copy.deepcopy(stock)))
    assert_within_tolerance(actual, results, {"model": stock}, tolerance.MODEL)
    assert actual["logits"].argmax(1).tolist() == [1, 0, 1]
