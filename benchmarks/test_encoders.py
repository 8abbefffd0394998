"""The encoders beside BERT, at their base sizes and with random weights.

Targets on the CPU: MPNet and ModernBERT at 1.6 times stock on shuffled SST-2 batches, and no family
slower on full ones. Frozen, 1.8 times stock on shuffled batches, and never slower at batch 1 or on
images. On the simulator: half of stock's activation memory, and 0.3 for DeBERTa. On an H100:
ModernBERT ahead of its flash attention and of SDPA, and a DeBERTa step 3 times as fast.
"""

import copy
import statistics

import pytest
import torch

import fastformer as ff
from fastformer.integrations.huggingface.families import relative_positions
from tests import simulator

from . import compiled, lengths, steps
from .measuring import DEVICE, in_turns
from .test_bert import BATCHES, training_step, wrapped
from .test_recipes import activation_mib

pytest.importorskip("transformers")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "family, order",
    [
        ("MPNet", "shuffled"),
        ("ModernBert", "shuffled"),
        *[
            (name, "full")
            for name in (
                "ModernBert",
                "MPNet",
                "Electra",
                "Camembert",
                "ViT",
                "Dinov2",
                "DebertaV2",
                "Qwen3",
            )
        ],
    ],
)
def test_inference_on_the_cpu(bench, family, order):
    """Of the base model, which returns every position."""
    stock = steps.encoder(family, "Model", **bench.size({}, {"num_hidden_layers": 1})).eval()
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    batch = bench.size(4 if family in steps.ON_IMAGES else 32, 1)
    count, rounds = bench.size((4, 5) if order == "shuffled" else (1, 7), (1, 1))

    def work(model, order):
        batches = steps.encoder_batches(family, batch, count, order)
        model(**batches[0])
        return lambda: [model(**inputs) for inputs in batches]

    with torch.inference_mode():
        works = {"fastformer": work(ours, order), "transformers": work(stock, order)}
        if order == "shuffled":
            works["transformers, sorted"] = work(stock, "sorted")
        times = in_turns(works, rounds)
    inputs = "4 images" if family in steps.ON_IMAGES else f"batch 32, SST-2 lengths, {order}"
    for name, seconds in times.items():
        wall_ms = 1000 * statistics.median(seconds) / count
        bench.record("encoder inference", f"{family}, base size, {inputs}", name, wall_ms=wall_ms)


@pytest.mark.cpu_only
@pytest.mark.parametrize("family", steps.ENCODERS)
@pytest.mark.parametrize("lone", [False, True])
@torch.inference_mode()
def test_frozen_on_the_cpu(bench, family, lone):
    """Of the base model, with 6 layers. More would favour us, since the ends are stock's."""
    stock = steps.encoder(family, "Model", num_hidden_layers=bench.size(6, 1)).eval()
    models = {
        "fastformer": ff.freeze(copy.deepcopy(stock)),
        "fastformer, int8": ff.freeze(copy.deepcopy(stock), torch.int8),
        "transformers": stock,
    }
    on_images = family in steps.ON_IMAGES
    size = 1 if lone else 4 if on_images else 32
    count, rounds = bench.size((1 if on_images else 8 if lone else 2, 5 if lone else 3), (1, 1))
    batches = steps.encoder_batches(family, size, count)
    works = {
        name: lambda m=model: [m(**inputs) for inputs in batches] for name, model in models.items()
    }
    for model in models.values():
        model(**batches[0])
    inputs = f"batch {size}, " + ("images" if on_images else "SST-2 lengths")
    for name, seconds in in_turns(works, rounds).items():
        wall_ms = 1000 * statistics.median(seconds) / count
        bench.record("frozen families", f"{family}, 6 layers, {inputs}", name, wall_ms=wall_ms)


@pytest.mark.simulator
@pytest.mark.parametrize("family", [one for one in steps.ENCODERS if one not in steps.ON_IMAGES])
def test_activation_memory_on_the_simulator(bench, family, monkeypatch):
    monkeypatch.setattr(relative_positions, "_buckets", {})  # what is made here holds no values
    count, layers = 1, bench.size(None, 1)
    with simulator.without_values():
        mib = {
            name: activation_mib(
                steps.encoder_training(family, name, count, layers, lengths.LOG_NORMAL), count
            )
            for name in ("fastformer, skip_padding", "stock")
        }
    for name, own in mib.items():
        row = {"activation_mib": own, "share_of_stock": own / mib["stock"]}
        bench.record(
            "activation memory", f"{family}, base size, batch 32, mean length 140", name, **row
        )


@pytest.mark.parametrize("name", ["fastformer", "transformers", compiled.DYNAMIC])
@pytest.mark.parametrize("corpus", ["sst2", lengths.LOG_NORMAL])
@pytest.mark.parametrize("family", ["DebertaV2", "Qwen3"])
def test_fine_tuning(bench, family, corpus, name):
    sizes = bench.size((32, BATCHES), (2, 1))
    batches = lengths.bert_batches(bench.size(corpus, "sst2"), *sizes, words=50)
    tiny = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
    }
    tiny |= {"pooler_hidden_size": 16, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 50}

    def build():
        with DEVICE:
            model = steps.encoder(family, **bench.size({}, tiny))
        if name == "fastformer":
            ff.accelerate(model, skip_padding=True)
        return classifier_step(wrapped(bench, name, model), model, batches)

    bench(
        f"{family} fine-tuning",
        f"{corpus} lengths, batch 32",
        name,
        build,
        rounds=3,
        warmup=1,
        per=BATCHES,
    )


def classifier_step(run, model, batches):
    def loss(batch):
        keys = ("input_ids", "attention_mask")  # a head may pool with the mask, on the device
        inputs = {key: batch[key].to(DEVICE, non_blocking=True) for key in keys}
        return run(**inputs, labels=inputs["input_ids"][:, 0] % 2).loss

    return training_step(model, loss, batches)


ATTENTIONS = {
    "fastformer": "sdpa",
    "transformers, SDPA": "sdpa",
    "transformers, flash attention": "flash_attention_2",
    compiled.DYNAMIC: "sdpa",
    compiled.STATIC: "sdpa",
}


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("long", [False, True])
def test_modernbert_fine_tuning(bench, name, long):
    batches = lengths.bert_batches("wikitext", *bench.size((64, BATCHES), (2, 1)), words=50)
    if long:
        ids = torch.randint(3, 50, bench.size((4, 4096), (2, 8)))
        batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)}] * len(batches)
    if name in compiled.BUCKETED:
        batches = [compiled.bucketed(batch) for batch in batches]
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 2}

    def build():
        if "flash" in name:
            import flash_attn  # noqa: F401  (or transformers would try to download a kernel)
        with DEVICE:
            options = bench.size({}, sizes) | {"attn_implementation": ATTENTIONS[name]}
            model = steps.encoder("ModernBert", classifier_pooling="mean", **options)
        if name == "fastformer":
            ff.accelerate(model, skip_padding=True)
        return classifier_step(wrapped(bench, name, model), model, batches)

    case = "batch 4, length 4,096" if long else "WikiText lengths, batch 64"
    bench("ModernBERT fine-tuning", case, name, build, rounds=3, warmup=1, per=BATCHES)
