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
from tests.harness.compare import assert_within_tolerance, check_call, check_module, randn
from tests.harness.device import DEVICE
from tests.harness.kernels import fused

from .encoders import paths, transformers
from .test_real_seq2seq import read

pytestmark = pytest.mark.skipif("REAL_CHECKPOINTS" not in os.environ, reason="set REAL_CHECKPOINTS")
MODERNBERT, MPNET = "answerdotai/ModernBERT-base", "sentence-transformers/all-mpnet-base-v2"
VIT, DINOV2 = "google/vit-base-patch16-224", "facebook/dinov2-small"
ALBERT, REGISTERS = "albert/albert-base-v2", "facebook/dinov2-with-registers-small"
DEBERTA, SIGLIP = "cross-encoder/nli-deberta-v3-xsmall", "google/siglip-base-patch16-224"
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name, kind, **options):
    stock = kind.from_pretrained(name, dtype=torch.float32).to(DEVICE)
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
def test_deberta_finds_a_contradiction_and_reads_beyond_its_exact_distances():
    ours, stock = load(DEBERTA, transformers.AutoModelForSequenceClassification)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEBERTA)
    pairs = (["A man is eating.", paragraphs()[0]], ["Nobody is eating.", "It is a text."])
    batch = dict(tokenizer(*pairs, padding=True, return_tensors="pt").to(DEVICE))
    assert batch["input_ids"].shape[1] > stock.config.position_buckets // 2 + 10

    logits = check_module(ours, stock, batch)["logits"]
    assert stock.config.id2label[int(logits[0].argmax())] == "contradiction"
    assert paths(ours, "packing", **batch) == {"packed"}
    with torch.no_grad():
        check_call(ff.freeze(ours), stock, **batch)


@pytest.mark.unsimulated
def test_llama_scores_the_next_token_of_left_padded_prompts():
    ours, stock = load(SMOL_LM, transformers.AutoModelForCausalLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL_LM, padding_side="left")
    texts = [paragraphs()[0][:200], "The capital of France is"]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE))
    expected = stock.generate(**batch, max_new_tokens=3, do_sample=False)
    assert torch.equal(ours.generate(**batch, max_new_tokens=3, do_sample=False), expected)

    batch |= {"use_cache": False, "logits_to_keep": 1}
    assert tokenizer.decode(check_module(ours, stock, batch)["logits"][1].argmax()) == " Paris"
    assert paths(ours, "packing", **batch) == {"packed"}
    with torch.no_grad():
        check_call(ff.freeze(ours), stock, **batch)


@pytest.mark.unsimulated
@pytest.mark.parametrize("masked", [False, True])
def test_siglip_tells_red_from_green(masked):
    ours, stock = load(SIGLIP, transformers.AutoModel)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SIGLIP)
    ids = tokenizer(
        ["plain green", "plain red"], padding="max_length", return_tensors="pt"
    ).input_ids
    red = torch.tensor([1.0, -1, -1]).view(1, 3, 1, 1).repeat(1, 1, 224, 224)
    batch = {"input_ids": ids.to(DEVICE), "pixel_values": red.to(DEVICE) + 0.1 * image(224)}
    batch["attention_mask"] = (batch["input_ids"] != tokenizer.pad_token_id) if masked else None

    def logits(model, **given):
        return model(**given).logits_per_image

    assert check_module(ours, stock, batch, call=logits)["output 0"].argmax() == 1 or masked
    with torch.no_grad():
        check_call(ff.freeze(ours), stock, logits, **batch)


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


@pytest.mark.parametrize("name", [MODERNBERT, MPNET, VIT, DINOV2, DEBERTA, SMOL_LM])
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
        options = {"use_cache": False} if name == SMOL_LM else {}
        return {"output": model(**inputs, **options).last_hidden_state}

    with fused(
        "disentangled_forward" if name == DEBERTA else "attention_forward", "add_norm_forward"
    ):
        actual = results(ours, **inputs)
    assert_within_tolerance(actual, results, {"model": stock, **inputs}, tolerance.MODEL)
