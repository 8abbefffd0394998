"""Published encoder-decoders give stock's tokens. They are downloaded, so this runs on request.

REAL_CHECKPOINTS names a folder with multi30k/test_2016_flickr.en and wikitext-2/test.txt. The
speech comes from espeak-ng.
"""

import copy
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fastformer as ff
from fastformer.reference import tolerance
from tests.harness.compare import assert_within_tolerance
from tests.harness.device import DEVICE
from tests.harness.explained import steps
from tests.harness.kernels import fused

from .seq2seq import transformers

pytestmark = pytest.mark.skipif("REAL_CHECKPOINTS" not in os.environ, reason="set REAL_CHECKPOINTS")
both_searches = pytest.mark.parametrize("beams", [1, 4])
SPOKEN = ["The quick brown fox jumps over the lazy dog.", "Good morning. How are you today?"]


def read(name):
    path = Path(os.environ["REAL_CHECKPOINTS"], name)
    return path.read_text("utf-8") if path.exists() else pytest.skip(f"needs {path}")


def load(name, kind=transformers.AutoModelForSeq2SeqLM):
    stock = kind.from_pretrained(name).to(DEVICE)
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    return ours, stock, transformers.AutoProcessor.from_pretrained(name)


def same_tokens(ours, stock, route, *args, **options):
    results = []
    found = steps(lambda: results.append(ours.generate(*args, **options)), "search")
    assert {step.path for step in found} - {"graph"} == {route}, found
    assert results[0].tolist() == stock.generate(*args, **options).tolist()
    return results[0]


@pytest.mark.unsimulated
@both_searches
def test_t5_translates_multi30k(beams):
    lines = read("multi30k/test_2016_flickr.en").splitlines()
    ours, stock, tokenizer = load("google-t5/t5-small")
    for first in range(0, len(lines), 50):
        texts = [f"translate English to German: {line}" for line in lines[first : first + 50]]
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        tokens = same_tokens(ours, stock, "fused", **inputs, num_beams=beams, max_new_tokens=64)
    assert " und " in " ".join(tokenizer.batch_decode(tokens))


@pytest.mark.unsimulated
@both_searches
def test_bart_summarises_wikitext(beams):
    articles = re.split(r"\n = [^=]+ = \n", read("wikitext-2/test.txt"))[1:4]
    ours, stock, tokenizer = load("facebook/bart-large-cnn")
    texts = [article[:size] for article, size in zip(articles, (2400, 1200, 1800))]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
    assert same_tokens(ours, stock, "fused", **inputs, num_beams=beams).shape[1] > 56


def speak(text):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    wave = subprocess.check_output(["espeak-ng", "--stdout", "-s", "140", text])
    samples = torch.frombuffer(bytearray(wave[44:]), dtype=torch.int16) / 2**15
    return F.interpolate(samples[None, None], scale_factor=16 / 22.05, mode="linear")[0, 0].numpy()


@pytest.mark.unsimulated
@both_searches
def test_whisper_transcribes_with_a_prompt_and_with_timestamps(beams):
    ours, stock, processor = load("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq)
    audio = [speak(text) for text in SPOKEN]
    inputs = processor(audio, sampling_rate=16000, return_tensors="pt").to(DEVICE)
    options = {**inputs, "num_beams": beams, "max_new_tokens": 40}
    tokens = same_tokens(ours, stock, "fused", **options)
    assert "good morning" in processor.decode(tokens[1]).lower()
    prompt = processor.get_prompt_ids("A fox, a dog and a greeting.", "pt").to(DEVICE)
    same_tokens(ours, stock, "fused", **options, language="en", prompt_ids=prompt)
    same_tokens(ours, stock, "fused", **options, language="en", return_timestamps=True)
    long = speak(" ".join(SPOKEN * 6))
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    inputs = processor(long, sampling_rate=16000, return_tensors="pt", **whole).to(DEVICE)
    assert inputs.input_features.shape[2] > 3000
    same_tokens(ours, stock, "fused", **inputs, num_beams=beams, return_timestamps=True)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_short_batch_goes_through_the_kernels(name):
    ours, stock, tokenizer = load(name)
    texts = [
        f"translate English to German: {text}" for text in ("A dog runs on the grass.", "Hello.")
    ]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
    with fused("attention_forward", "add_norm_forward", "cached_attention", "search_advance"):
        tokens = same_tokens(ours, stock, "fused", **inputs, num_beams=2, max_new_tokens=8)

    def results(model):
        loss = model(**inputs, labels=tokens[:, 1:].contiguous()).loss
        tables = [p for name, p in model.named_parameters() if "relative_attention" in name]
        return dict(
            zip(("loss", "encoder", "decoder"), (loss.detach(), *torch.autograd.grad(loss, tables)))
        )

    with fused("attention_backward_query", "add_norm_backward"):
        actual = results(ours)
    assert_within_tolerance(actual, results, {"model": stock}, tolerance.MODEL)
