"""What int8 costs in accuracy, and what `keep_weights=False` saves, on published models.

Targets: every encoder keeps a pooled cosine of 0.995 to float32, t5-small loses at most 0.2 BLEU,
and flan-t5-small keeps 98% of its next tokens. int8 BERT-base without its weights holds at most
half the memory of the float32 model.
"""

import copy
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import fastformer as ff
from tests.harness.processes import python

from . import lengths
from .test_bert import needs_sst2
from .test_seq2seq import T5, multi30k, needs_multi30k, padded
from .workers import group_name, in_batches

pytestmark = pytest.mark.cpu_only
needs_downloads = pytest.mark.skipif(
    "REAL_CHECKPOINTS" not in os.environ, reason="set REAL_CHECKPOINTS"
)
TEXT_ENCODERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
    "albert/albert-base-v2",
    "cross-encoder/nli-deberta-v3-xsmall",
)
IMAGE_ENCODERS = (
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "facebook/dinov2-with-registers-small",
)
SMOL_LM, SIGLIP = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/siglip-base-patch16-224"
ODD_TEXTS = ["a", "?", "0 1 2 3 4 5 6 7 8 9", "the " * 40, "def f(x): return x ** 2", "你好，世界"]  # noqa: RUF001


def both(kind, repository):
    stock = kind.from_pretrained(repository, dtype=torch.float32).eval()
    return ff.freeze(copy.deepcopy(stock), torch.int8), stock


def record_cosines(bench, repository, pooled, case=None):
    """`pooled(model)` gives the mean of each input's states, and the one that a head reads."""
    ours, stock = map(pooled, both(transformers.AutoModel, repository))
    least = [f"{F.cosine_similarity(*pair).min():.4f}" for pair in zip(ours, stock)]
    row = dict(zip(("least_cosine_of_the_mean", "least_cosine_of_the_pooled"), least))
    bench.record(group_name("int8 beside float32"), case or repository, "fastformer", **row)


def text_batches():
    sentences = lengths.read_sst2(Path(os.environ["SST2_DATA"]))[0]
    batches = [*in_batches(sorted(sentences[:128], key=len), 32), ODD_TEXTS]
    return [*batches, [" ".join(some) for some in in_batches(sentences[128:160], 16)]]


def random_images():
    """From a flat colour through smooth ones to pure noise."""
    coarse = [torch.randn(2, 3, size, size) for size in (1, 3, 9, 28, 75, 224)]
    return torch.cat([F.interpolate(x, 224, mode="bicubic") for x in coarse])


@needs_sst2
@pytest.mark.parametrize("repository", [*TEXT_ENCODERS, SMOL_LM])
@torch.inference_mode()
def test_text_encoders(bench, repository):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)

    def pooled(model):
        means, read = [], []
        for texts in text_batches():
            inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            states, mask = model(**inputs)[0], inputs.attention_mask[..., None]
            means.append((states * mask).sum(1) / mask.sum(1))
            lasts = inputs.attention_mask.cumsum(1).argmax(1)
            read.append(states[range(len(texts)), lasts] if repository == SMOL_LM else states[:, 0])
        return torch.cat(means), torch.cat(read)

    record_cosines(bench, repository, pooled)


@needs_downloads
@pytest.mark.parametrize("repository", IMAGE_ENCODERS)
@torch.inference_mode()
def test_image_encoders(bench, repository):
    images = random_images()

    def pooled(model):
        states = model(images)[0]
        return states.mean(1), states[:, 0]

    record_cosines(bench, repository, pooled)


@needs_sst2
@pytest.mark.parametrize("tower", ["text", "vision"])
@torch.inference_mode()
def test_siglip(bench, tower):
    """Its texts are padded to 64 tokens and have no mask, as it was trained."""
    tokenizer, texts = (
        transformers.PreTrainedTokenizerFast.from_pretrained(SIGLIP),
        [text for batch in text_batches()[3:] for text in batch],
    )
    ids = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt").input_ids
    given = ids if tower == "text" else random_images()

    def pooled(model):
        output = getattr(model, f"{tower}_model")(given)
        return output.last_hidden_state.mean(1), output.pooler_output

    record_cosines(bench, SIGLIP, pooled, f"{SIGLIP}, {tower}")


def translate(model, sources):
    ids = padded(sources)
    return model.generate(ids, attention_mask=ids != 0, max_new_tokens=64)


@needs_multi30k
@torch.inference_mode()
def test_bleu_of_t5(bench):
    sacrebleu = pytest.importorskip("sacrebleu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    sources = [source for source, _ in multi30k(tokenizer, "test_2016_flickr", 1000)]
    german = Path(os.environ["MULTI30K_DATA"], "test_2016_flickr.de").read_text("utf-8")
    ours, stock = both(transformers.AutoModelForSeq2SeqLM, T5)
    for name, model in (("fastformer, int8", ours), ("fastformer, float32", ff.freeze(stock))):
        rows = [row for batch in in_batches(sources, 50) for row in translate(model, batch)]
        texts = tokenizer.batch_decode(rows, skip_special_tokens=True)
        bleu = sacrebleu.corpus_bleu(texts, [german.splitlines()]).score
        case = "t5-small, greedy, Multi30k's 1,000 test sentences"
        bench.record(group_name("searches in int8"), case, name, bleu=f"{bleu:.2f}")


@needs_multi30k
@torch.inference_mode()
def test_next_tokens_of_flan_t5(bench):
    """The int8 search is made to follow float32's tokens, and its own choices are counted."""
    repository, same = "google/flan-t5-small", []
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    ours, stock = both(transformers.AutoModelForSeq2SeqLM, repository)
    sources = [source for source, _ in multi30k(tokenizer, "test_2016_flickr", 200)]
    for batch in in_batches(sources, 50):
        ids, tokens = padded(batch), translate(stock, batch)
        led = ours.generate(
            ids,
            attention_mask=ids != 0,
            max_new_tokens=tokens.shape[1] - 1,
            prefix_allowed_tokens_fn=lambda row, so_far, t=tokens: [int(t[row, len(so_far)])],
            output_logits=True,
            return_dict_in_generate=True,
        )
        chosen = torch.stack(led.logits, 1).argmax(-1)
        same.append((chosen == tokens[:, 1:])[tokens[:, 1:] != 0])
    case, share = "flan-t5-small, 200 sentences of Multi30k", torch.cat(same).float().mean().item()
    bench.record(
        group_name("searches in int8"), case, "fastformer, int8", share_of_next_tokens=share
    )


RESIDENT = """
import gc, sys, torch, transformers
import fastformer as ff
from tests.harness.processes import resident_mib

def serve(model):
    with torch.inference_mode():
        for length in (8, 128):
            model(torch.full((1, length), 5))

def prepare(model):
    return eval(sys.argv[1])

tiny = transformers.BertConfig(vocab_size=9, hidden_size=24, num_hidden_layers=1)
serve(prepare(transformers.BertModel(tiny).eval()))
before = resident_mib()
model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
for weight in model.parameters():
    weight.detach().sum()  # a mapped file takes no memory until it is read
serve(prepare(model))
gc.collect()
print(resident_mib() - before)
"""
PREPARATIONS = {
    "fastformer, int8, keep_weights=False": "ff.freeze(model, torch.int8, keep_weights=False)",
    "fastformer, int8": "ff.freeze(model, torch.int8)",
    "fastformer, float32, keep_weights=False": "ff.freeze(model, keep_weights=False)",
    "fastformer, float32": "ff.freeze(model)",
    "transformers": "model",
}


@needs_downloads
@pytest.mark.parametrize("name", PREPARATIONS)
def test_resident_memory(bench, name):
    mib = float(python("-c", RESIDENT, PREPARATIONS[name]).stdout)
    bench.record("memory of a served model", "BERT-base", name, resident_mib=mib)
