"""BERT-base on real lengths. Each step starts from a batch on the CPU, as from a data loader.

Targets on an H100: pre-training at 3 times transformers and 1.5 times compiled, in 40% of the
activation memory. Inference on those batches at 2.5 times. With graphs, fine-tuning at 4 times
transformers and 1.5 times compiled, and batch 1 at 5 times and ahead of compiled. On the CPU:
DistilBERT on SST-2 at 1.7 times transformers.
"""

import os
import zlib
from pathlib import Path

import pytest
import torch

import fastformer as ff
from fastformer.diagnostics.memory import saved_bytes

from . import compiled, lengths
from .measuring import DEVICE

transformers = pytest.importorskip("transformers")

TINY = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "intermediate_size": 16,
}
BATCHES = 8
needs_sst2 = pytest.mark.skipif(
    "SST2_DATA" not in os.environ, reason="SST2_DATA names the folder that holds sst2/dev.tsv"
)


def build_model(bench, name, head, native=False):
    config = transformers.BertConfig(**bench.size({}, TINY), attn_implementation="sdpa")
    with DEVICE:
        model = getattr(ff.models if native else transformers, head)(config)
    if name.startswith("fastformer") and not native:
        ff.accelerate(model, skip_padding=True)
    return model


def wrapped(bench, name, model):
    if name in compiled.OPTIONS:
        return bench.compile(model, **compiled.OPTIONS[name])
    return ff.graphed(model) if "graphed" in name else model


def feed(name, batch, keys):
    """Ours reads the mask on the host. A peer that compiles each shape gets few of them."""
    batch = {key: batch[key] for key in keys}
    if name in compiled.BUCKETED:
        batch = compiled.bucketed(batch)
    on_host = ("attention_mask",) * name.startswith("fastformer")
    return {
        key: x if key in on_host else x.to(DEVICE, non_blocking=True) for key, x in batch.items()
    }


def training_step(model, call, batches):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        for batch in batches:
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = call(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def batches_for(bench, name, data, batch, order):
    order = "sorted" if "sorted" in name else order
    return lengths.bert_batches(
        data, *bench.size((batch, BATCHES), (2, 1)), order, bench.size(30522, 50)
    )


PEERS = ["transformers", "transformers, sorted", compiled.DYNAMIC, compiled.STATIC]
ORDERS = [("shuffled", name) for name in ["fastformer", *PEERS]]
ORDERS += [("full", name) for name in ["fastformer", *PEERS] if "sorted" not in name]


@pytest.mark.parametrize("order, name", ORDERS)
def test_pretraining(bench, name, order):
    native, batches = name == "fastformer", batches_for(bench, name, "wikitext", 64, order)
    model, found = build_model(bench, name, "BertForPreTraining", native), {}

    def build():
        run = wrapped(bench, name, model)

        def call(batch):
            return run(**batch if native else feed(name, batch, batch)).loss

        with torch.autocast(DEVICE.type, torch.bfloat16):
            found["saved_mib"] = (
                saved_bytes(model, lambda: call(batches[len(batches) // 2])) / 2**20
            )
        return training_step(model, call, batches)

    case = f"WikiText lengths, batch 64, {order}"
    bench("BERT pre-training", case, name, build, rounds=3, warmup=1, per=BATCHES, found=found)


@pytest.mark.parametrize("order, name", ORDERS)
def test_inference(bench, name, order):
    batches = batches_for(bench, name, "wikitext", 64, order)

    def build():
        model = wrapped(bench, name, build_model(bench, name, "BertModel").bfloat16().eval())
        keys = ("input_ids", "attention_mask")
        return torch.inference_mode()(
            lambda: [model(**feed(name, batch, keys)) for batch in batches]
        )

    bench(
        "BERT inference",
        f"WikiText lengths, batch 64, {order}",
        name,
        build,
        rounds=5,
        warmup=1,
        per=BATCHES,
    )


UNCOMPILED = ["fastformer", "fastformer, graphed", "transformers"]
WHOLE_STEP = [*UNCOMPILED, *compiled.OPTIONS]


@pytest.mark.headline
@pytest.mark.parametrize("name", [*UNCOMPILED, "transformers, sorted", *compiled.OPTIONS])
def test_fine_tuning(bench, name):
    batches = [
        b | {"labels": b["next_sentence_label"]}
        for b in batches_for(bench, name, "sst2", 32, "shuffled")
    ]

    def build():
        model = build_model(bench, name, "BertForSequenceClassification")
        run, keys = wrapped(bench, name, model), ("input_ids", "attention_mask", "labels")
        return training_step(model, lambda batch: run(**feed(name, batch, keys)).loss, batches)

    bench("BERT fine-tuning", "SST-2 lengths, batch 32", name, build, rounds=5, per=BATCHES)


@pytest.mark.parametrize("name", WHOLE_STEP)
def test_one_sentence(bench, name):
    def build():
        model = wrapped(bench, name, build_model(bench, name, "BertModel").bfloat16().eval())
        ids = torch.randint(50, (1, 128), device=DEVICE)
        return torch.inference_mode()(lambda: model(ids))

    bench("BERT inference", "batch 1, length 128", name, build, rounds=50)


@pytest.mark.cpu_only
@needs_sst2
@pytest.mark.parametrize("name", ["fastformer", "transformers", "transformers, sorted"])
def test_sst2(bench, name):
    """The real checkpoint on the real sentences. It downloads the checkpoint."""
    checkpoint = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint)
    if name == "fastformer":
        ff.accelerate(model, skip_padding=True)
    texts, labels = lengths.read_sst2(Path(os.environ["SST2_DATA"]))
    order = sorted(
        range(len(texts)), key=lambda i: len(tokenizer.encode(texts[i])) * ("sorted" in name)
    )
    groups, found = torch.tensor(order).split(32), {}
    batches = [
        tokenizer([texts[i] for i in group], padding=True, return_tensors="pt") for group in groups
    ]

    @torch.inference_mode()
    def step():
        guesses = torch.cat([model(**batch).logits.argmax(-1) for batch in batches])[
            torch.tensor(order).argsort()
        ]
        found["correct"] = int((guesses == torch.tensor(labels)).sum())
        found["predictions_crc"] = f"{zlib.crc32(bytes(guesses.tolist())):08x}"

    model(**batches[0])
    bench(
        "SST-2",
        "DistilBERT, 872 sentences, batch 32",
        name,
        lambda: step,
        rounds=1,
        warmup=0,
        memory=False,
        found=found,
    )
