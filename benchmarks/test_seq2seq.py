"""Encoder-decoders of transformers: BART-base on a GPU, and the real t5-small on the CPU.

Targets on an H100: beam 4 at 4 times transformers and ahead of its compiled static cache, and
fine-tuning at 2.5 times. On the CPU, 1.5 times for both.
"""

import os
import zlib
from functools import partial
from pathlib import Path

import pytest
import torch

import fastformer as ff

from . import compiled, lengths, steps
from .measuring import DEVICE, REAL_GPU
from .test_bert import BATCHES, WHOLE_STEP, training_step, wrapped
from .workers import in_batches

transformers = pytest.importorskip("transformers")

T5 = "google-t5/t5-small"
needs_multi30k = pytest.mark.skipif(
    "MULTI30K_DATA" not in os.environ, reason="MULTI30K_DATA names the folder that holds train.en"
)


def prepared(name, model):
    return ff.accelerate(model, skip_padding=True) if name.startswith("fastformer") else model


def checked(name, search):
    """A fallback must not be recorded under our name."""
    if name == "fastformer":
        assert ("search", "fused") in [(step.op, step.path) for step in ff.explain(search)]
    return search


def bart(bench, name):
    with DEVICE:
        return prepared(name, steps.bart_base(*bench.size((), (1, 50, 16))))


@pytest.mark.parametrize("name", ["fastformer", "transformers", "torch.compile, static cache"])
def test_bart_beam_search(bench, name):
    batch, tokens = bench.size((16, 32), (2, 3))
    src = lengths.translation_batches(batch, 1, 50)[0][0].to(DEVICE)
    options = {"num_beams": 4, "min_new_tokens": tokens, "max_new_tokens": tokens}
    if "static" in name:  # with this cache, `generate` compiles the step with CUDA graphs
        options |= {"cache_implementation": "static", "disable_compile": not REAL_GPU}

    def build():
        model = bart(bench, name).bfloat16().eval()
        return checked(name, partial(model.generate, src, attention_mask=src != 0, **options))

    case = "BART-base, beam 4, 32 new tokens, batch 16"
    bench("generate of transformers", case, name, build, rounds=5, memory=False)


@pytest.mark.parametrize("name", [*WHOLE_STEP, "transformers, sorted"])
def test_bart_fine_tuning(bench, name):
    order = "sorted" if "sorted" in name else "shuffled"
    pairs = lengths.translation_batches(*bench.size((32, BATCHES), (2, 1)), 50, order)
    if name in compiled.BUCKETED:
        pairs = [[compiled.pad_to_bucket(x, 8) for x in pair] for pair in pairs]

    def build():
        model = bart(bench, name)
        run = wrapped(bench, name, model)

        def loss(batch):
            return run(**{key: x.to(DEVICE, non_blocking=True) for key, x in batch.items()}).loss

        return training_step(model, loss, [steps.labelled(*pair) for pair in pairs])

    case = "BART-base, Multi30k lengths, batch 32"
    bench("encoder-decoder fine-tuning", case, name, build, rounds=5, per=BATCHES)


def multi30k(tokenizer, part, count):
    """The first pairs as T5's ids, English to German."""
    english, german = (
        Path(os.environ["MULTI30K_DATA"], f"{part}.{side}").read_text("utf-8").splitlines()[:count]
        for side in ("en", "de")
    )
    sources = tokenizer([f"translate English to German: {line}" for line in english]).input_ids
    return [*zip(sources, tokenizer(german).input_ids)]


def batches_of(pairs, size, name):
    pairs = sorted(pairs, key=lambda pair: sum(map(len, pair))) if "sorted" in name else pairs
    return in_batches(pairs, size)


def padded(rows, value=0):
    return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, value)


def search_of_transformers(name):
    model = prepared(name, transformers.AutoModelForSeq2SeqLM.from_pretrained(T5))

    def search(sources):
        ids = padded(sources)
        options = {"num_beams": 4, "early_stopping": True, "max_new_tokens": 64}
        return model.generate(ids, attention_mask=ids != 0, **options).tolist()

    return search


def search_of_ctranslate2(tokenizer, folder):
    import ctranslate2

    path = ctranslate2.converters.TransformersConverter(T5).convert(str(folder), force=True)
    threads = torch.get_num_threads()
    translator = ctranslate2.Translator(path, compute_type="float32", intra_threads=threads)

    def search(sources):
        pieces = [*map(tokenizer.convert_ids_to_tokens, sources)]
        found = translator.translate_batch(pieces, beam_size=4, max_decoding_length=64)
        return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in found]

    return search


@pytest.mark.cpu_only
@needs_multi30k
@pytest.mark.parametrize("name", ["fastformer", "transformers", "CTranslate2, float32"])
def test_t5_beam_search(bench, name, tmp_path):
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(T5), {}
    batches = batches_of(multi30k(tokenizer, "test_2016_flickr", 16 * BATCHES), 16, name)

    def build():
        theirs = name.startswith("CTranslate2")
        search = (
            search_of_ctranslate2(tokenizer, tmp_path) if theirs else search_of_transformers(name)
        )

        def step():
            rows = [row for batch in batches for row in search([source for source, _ in batch])]
            text = "\n".join(tokenizer.batch_decode(rows, skip_special_tokens=True))
            found["translations_crc"] = f"{zlib.crc32(text.encode()):08x}"

        return checked(name, step)

    case = "t5-small, Multi30k, beam 4, batch 16"
    repeats = {"rounds": 3, "warmup": 1, "per": BATCHES, "memory": False}
    bench("generate of transformers", case, name, build, **repeats, found=found)


@pytest.mark.cpu_only
@needs_multi30k
@pytest.mark.parametrize("name", ["fastformer", "transformers", "transformers, sorted"])
def test_t5_fine_tuning(bench, name):
    pairs = multi30k(transformers.AutoTokenizer.from_pretrained(T5), "train", 32 * BATCHES)
    batches = [[*zip(*batch)] for batch in batches_of(pairs, 32, name)]

    def build():
        model = prepared(name, transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def step():
            for sources, targets in batches:
                ids, labels = padded(sources), padded(targets, -100)
                model(ids, attention_mask=ids != 0, labels=labels).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        return step

    case = "t5-small, Multi30k, batch 32"
    repeats = {"rounds": 2, "warmup": 1, "per": BATCHES, "memory": False}
    bench("encoder-decoder fine-tuning", case, name, build, **repeats)
