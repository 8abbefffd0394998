"""The trainer of sentence-transformers fine-tunes LoRA adapters, with and without fastformer.

It learns to match the two halves of a sentence. SST2_DATA may name a folder with sst2/dev.tsv.
Otherwise the sentences are generated, and the test that downloads MiniLM skips.
"""

import copy
import os

import pytest
import torch
from torch.testing import assert_close

import fastformer as ff
from fastformer.reference import tolerance
from tests.graphs.counting import counted
from tests.harness.compare import assert_within_tolerance
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.kernels import launches
from tests.integration.encoders import build
from tests.integration.test_lora import LORA_PATH, config

from .test_fine_tuning import WORDS, labelled_sentences, tokenizer_for

library = pytest.importorskip("sentence_transformers")
losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")
datasets = pytest.importorskip("datasets")


def halves(sentences):
    return {
        "anchor": [" ".join(words[: len(words) // 2]) for words, _ in sentences],
        "positive": [" ".join(words[len(words) // 2 :]) for words, _ in sentences],
    }


def embedder(source):
    # On a GPU, transformers would otherwise download kernels from the hub.
    return library.SentenceTransformer(str(source), model_kwargs={"use_kernels": False})


def with_adapters(model, **options):
    torch.manual_seed(1)
    model.add_adapter(config(["query", "value", "dense"], **options))
    return model


def train(model, pairs, folder, **options):
    """One epoch. Returns the loss of each step."""
    arguments = library.SentenceTransformerTrainingArguments(
        folder, num_train_epochs=1, save_strategy="no", report_to=[], disable_tqdm=True, **options
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # DataParallel's threads would append in any order
    loss, seen = losses.MultipleNegativesRankingLoss(model), []
    loss.register_forward_hook(lambda module, args, out: seen.append(out.detach().cpu()))
    dataset = datasets.Dataset.from_dict(pairs)
    library.SentenceTransformerTrainer(model, arguments, dataset, loss=loss).train()
    return torch.stack(seen)


def lora_paths(model, texts):
    features = library.util.batch_to_device(model.preprocess(texts), DEVICE)
    return {step.path for step in ff.explain(model, features) if step.op == "lora"}


@pytest.mark.parametrize("graphs", [False, True][: 1 + ON_GPU])
def test_the_losses_and_the_adapters_agree_step_for_step(graphs, tmp_path):
    sentences = labelled_sentences()[:20]
    tokenizer_for(sentences).save_pretrained(tmp_path)
    build("Bert", vocab_size=WORDS, max_position_embeddings=128).save_pretrained(tmp_path)
    stock, pairs = with_adapters(embedder(tmp_path)), halves(sentences)
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    assert lora_paths(ours, pairs["anchor"][:4]) == LORA_PATH

    def results(model):
        options = {"per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.01}
        seen = train(model, pairs, tmp_path / "run", **options)
        trained = [one.detach().flatten() for one in model.parameters() if one.requires_grad]
        return {"losses": seen, "adapters": torch.cat(trained)}

    with counted() as counts, launches() as kernels:
        actual = results(ff.accelerate(ours, graphs=graphs))
    assert bool(kernels["add_norm_backward"]) == ON_GPU and bool(counts["replays"]) == graphs
    assert_within_tolerance(
        actual, lambda model: results(copy.deepcopy(model)), {"model": stock}, tolerance.MODEL
    )


@pytest.mark.unsimulated
@pytest.mark.offline
@pytest.mark.skipif("SST2_DATA" not in os.environ, reason="SST2_DATA is not set")
def test_minilm_learns_as_stock_does_and_its_adapters_serve_in_either(tmp_path):
    sentences = labelled_sentences()
    pairs, held_out = halves(sentences[:672]), halves(sentences[672:])
    options = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.1, "init_lora_weights": True}
    stock = with_adapters(embedder("sentence-transformers/all-MiniLM-L6-v2"), **options)
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)

    def vectors(model):
        return [model.encode(texts, convert_to_tensor=True) for texts in held_out.values()]

    def held_out_loss(model):
        scores = 20 * library.util.cos_sim(*vectors(model))
        return -scores.log_softmax(1).diagonal().mean().item()

    before = held_out_loss(stock)
    for model in (ours, stock):
        train(model, pairs, tmp_path / "run", per_device_train_batch_size=16, learning_rate=1e-3)
    our_gain, their_gain = (before - held_out_loss(model) for model in (ours, stock))
    print(f"The held-out loss of {before:.3f} falls by {our_gain:.3f}, stock's {their_gain:.3f}")
    assert their_gain > 0.1 and our_gain == pytest.approx(their_gain, rel=0.1)

    ours.save_pretrained(str(tmp_path / "saved"))
    expected = vectors(embedder(tmp_path / "saved"))
    assert_close(vectors(ours), expected)
    assert_close(vectors(ff.freeze(ours)), expected)
