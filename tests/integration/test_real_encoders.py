"""Published encoders give stock's outputs and gradients. They are downloaded, so this is optional.

REAL_CHECKPOINTS names a folder with wikitext-2/test.txt. On the simulator, a short input of each
goes forward through the kernels instead.
"""

import copy
import os

import pytest
import torch
import torch.nn.functional as F

import fastformer as ff
from fastformer.reference import tolerance
from tests.harness.compare import assert_within_tolerance, check_module, randn
from tests.harness.device import DEVICE
from tests.harness.kernels import fused

from .encoders import paths, transformers
from .test_real_seq2seq import read

pytestmark = pytest.mark.skipif("REAL_CHECKPOINTS" not in os.environ, reason="set REAL_CHECKPOINTS")
MODERNBERT, MPNET = "answerdotai/ModernBERT-base", "sentence-transformers/all-mpnet-base-v2"
VIT, DINOV2 = "google/vit-base-patch16-224", "facebook/dinov2-small"
ALBERT, REGISTERS = "albert/albert-base-v2", "facebook/dinov2-with-registers-small"


def load(name, kind, **options):
    stock = kind.from_pretrained(name).to(DEVICE)
    return ff.accelerate(copy.deepcopy(stock), skip_padding=True, **options), stock


def paragraphs():
    return [line for line in read("wikitext-2/test.txt").splitlines() if len(line) > 900][:2]


def image(size):
    """Smooth, as photographs are."""
    return F.interpolate(randn(1, 3, 9, 9).cpu(), size, mode="bicubic").to(DEVICE)


@pytest.mark.unsimulated
def test_modernbert_fills_masks_in_a_text_longer_than_its_window():
    ours, stock = load(MODERNBERT, transformers.AutoModelForMaskedLM, fused_loss=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODERNBERT)
    texts = [paragraphs()[0], "The capital of France is Paris."]
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
    ids, real = batch.input_ids, batch.attention_mask == 1
    assert ids.shape[1] > stock.config.local_attention + 1
    chosen = real & (torch.arange(ids.shape[1], device=DEVICE) % 7 == 6)
    inputs = {**batch, "input_ids": ids.masked_fill(chosen, tokenizer.mask_token_id)}

    def call(model, **inputs):
        with torch.no_grad():
            logits = model.eval()(**inputs).logits[chosen]
        loss = model.train()(**inputs, labels=ids.masked_fill(~chosen, -100)).loss
        return loss, logits + 0 * loss

    logits = check_module(ours, stock, inputs, call=call)["output 1"]
    assert tokenizer.decode(logits[-1].argmax()) == " Paris"
    assert paths(ours, "packing", **inputs) == {"packed"}


@pytest.mark.unsimulated
def test_albert_fills_a_mask():
    ours, stock = load(ALBERT, transformers.AutoModelForMaskedLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ALBERT)
    texts = [paragraphs()[0][:200], "The capital of France is [MASK]."]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE))
    chosen = batch["input_ids"] == tokenizer.mask_token_id

    logits = check_module(ours, stock, batch, call=lambda model, **x: model(**x).logits[chosen])
    assert logits["output 0"].argmax() == stock(**batch).logits[chosen].argmax()
    assert paths(ours, "packing", **batch) == {"packed"}


@pytest.mark.unsimulated
def test_mpnet_through_sentence_transformers():
    stock = pytest.importorskip("sentence_transformers").SentenceTransformer(MPNET).eval()
    ours, texts = ff.accelerate(copy.deepcopy(stock), skip_padding=True), [*paragraphs(), "A dog."]
    torch.testing.assert_close(*(m.encode(texts, convert_to_tensor=True) for m in (ours, stock)))
    inputs = dict(stock.tokenizer(texts[1:], padding=True, return_tensors="pt").to(DEVICE))
    check_module(ours, stock, inputs, call=lambda model, **x: model(x)["sentence_embedding"])
    assert ff.explain(ours, inputs)[0].path == "packed"


@pytest.mark.unsimulated
@pytest.mark.parametrize(
    "name, kind",
    [(VIT, "AutoModelForImageClassification"), (DINOV2, "AutoModel"), (REGISTERS, "AutoModel")],
)
def test_images(name, kind):
    ours, stock = load(name, getattr(transformers, kind))
    check_module(ours, stock, {"pixel_values": image(224)})
    assert paths(ours, "attention", pixel_values=image(224))


@pytest.mark.parametrize("name", [MODERNBERT, MPNET, VIT, DINOV2])
def test_a_short_input_goes_through_the_kernels(name):
    ours, stock = load(name, transformers.AutoModel)
    if name in (VIT, DINOV2):
        inputs = {"pixel_values": image(48), "interpolate_pos_encoding": name == VIT or None}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        text = paragraphs()[0][: 400 if name == MODERNBERT else 60]
        inputs = tokenizer(text, return_tensors="pt").to(DEVICE)

    @torch.no_grad()
    def results(model, **inputs):
        return {"output": model(**inputs).last_hidden_state}

    with fused("attention_forward", "add_norm_forward"):
        actual = results(ours, **inputs)
    assert_within_tolerance(actual, results, {"model": stock, **inputs}, tolerance.MODEL)
