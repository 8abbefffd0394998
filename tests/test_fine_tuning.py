"""A small BERT classifier of transformers trains under `Trainer` beside its accelerated copy.

SST2_DATA may name a folder with sst2/dev.tsv. Otherwise the sentences are generated.
"""

import copy
import os
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

import fastformer as ff
from benchmarks.lengths import read_sst2
from fastformer.reference import tolerance
from tests.harness.compare import EVERYTHING, assert_within_tolerance
from tests.harness.device import DEVICE
from tests.harness.kernels import fused
from tests.integration.test_huggingface import build

transformers = pytest.importorskip("transformers")

STEPS, BATCH, WORDS = 20, 4, 300


def labelled_sentences():
    if folder := os.environ.get("SST2_DATA"):
        return [(text.split(), label) for text, label in zip(*read_sst2(Path(folder)))]
    rng = random.Random(0)
    sentences = [rng.choices("abcdefghijkl", k=rng.randint(2, 20)) for _ in range(STEPS * BATCH)]
    return [(words, int("a" in words)) for words in sentences]


def tokenizer_for(sentences):
    common = Counter(word for words, _ in sentences for word in words).most_common(WORDS - 4)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(word for word, _ in common)]
    return transformers.BertTokenizer({word: i for i, word in enumerate(vocabulary)})


def train(model, folder):
    sentences = labelled_sentences()[: STEPS * BATCH]
    tokenizer = tokenizer_for(sentences)
    rows = [{**tokenizer(" ".join(words)), "labels": label} for words, label in sentences]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        optim="sgd",
        learning_rate=0.02,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    losses = []
    model.register_forward_hook(lambda module, args, out: losses.append(out.loss.detach().cpu()))
    arguments._n_gpu = 1  # DataParallel's threads would append in any order
    collate = transformers.DataCollatorWithPadding(tokenizer)
    transformers.Trainer(model, arguments, collate, rows).train()
    return {"losses": torch.stack(losses)}


def test_the_losses_agree_step_for_step(tmp_path):
    stock = build(vocab_size=WORDS, max_position_embeddings=128).to(DEVICE)
    ours = ff.accelerate(copy.deepcopy(stock))
    with fused(*EVERYTHING) as counts:
        actual = train(ours, tmp_path)
    assert counts["attention_backward_query"] == 2 * STEPS

    def explicit(model):
        return train(copy.deepcopy(model), tmp_path)

    assert_within_tolerance(actual, explicit, {"model": stock}, tolerance.MODEL)
    print(
        "losses",
        actual["losses"],
        "apart by",
        (actual["losses"] - explicit(stock)["losses"]).abs().max(),
    )
