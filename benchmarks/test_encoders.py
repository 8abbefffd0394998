"""The encoders beside BERT, at their base sizes and with random weights.

Targets on the CPU: MPNet and ModernBERT at 1.6 times stock on shuffled SST-2 batches, and no family
slower on full ones. On an H100: ModernBERT ahead of its flash attention, and of SDPA.
"""

import copy
import statistics

import pytest
import torch

import fastformer as ff

from . import compiled, lengths, steps
from .measuring import DEVICE, in_turns
from .test_bert import BATCHES, training_step, wrapped

pytest.importorskip("transformers")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "family, order",
    [
        ("MPNet", "shuffled"),
        ("ModernBert", "shuffled"),
        *[(name, "full") for name in steps.ENCODERS],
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
        run = wrapped(bench, name, model)

        def loss(batch):
            keys = ("input_ids", "attention_mask")  # the head pools with the mask, on the device
            inputs = {key: batch[key].to(DEVICE, non_blocking=True) for key in keys}
            return run(**inputs, labels=inputs["input_ids"][:, 0] % 2).loss

        return training_step(model, loss, batches)

    case = "batch 4, length 4,096" if long else "WikiText lengths, batch 64"
    bench("ModernBERT fine-tuning", case, name, build, rounds=3, warmup=1, per=BATCHES)
