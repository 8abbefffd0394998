"""The base Transformer on Multi30k lengths: beam search, and a training step.

Targets on an H100: beam 4 at 10 times an uncached loop and 4 times BART's `generate`. Training at
batch 256 at 2 times eager, and with graphs 4 times, and 1.5 times compiled. On the CPU: beam 4 at 4
times an uncached loop, and level with BART.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastformer as ff

from . import compiled, lengths
from .measuring import DEVICE, ON_GPU
from .test_bert import BATCHES, training_step, wrapped

BOS, EOS, BEAMS = 1, 2, 4


def sizes(bench):
    """(words, layers, width, heads)"""
    return bench.size((8000, 6, 512, 8), (50, 1, 16, 1))


def ours(bench):
    words, layers, width, heads = sizes(bench)
    return ff.models.make_model(
        words, words, layers=layers, d_model=width, d_ff=4 * width, heads=heads
    )


class Stock(nn.Module):
    """What a user of `nn.Transformer` writes."""

    def __init__(self, words, layers, width, heads):
        super().__init__()
        self.transformer = nn.Transformer(
            width, heads, layers, layers, 4 * width, batch_first=True, norm_first=True
        )
        parts = ff.models.Embeddings, ff.models.PositionalEncoding  # both are plain PyTorch
        self.source, self.target = (
            nn.Sequential(parts[0](width, words), parts[1](width)) for _ in "st"
        )
        self.head = nn.Linear(width, words)

    def decode(self, tgt, memory, padding):
        future = torch.ones(tgt.shape[1], tgt.shape[1], dtype=torch.bool, device=tgt.device).triu(1)
        # Padding on the right needs no mask of its own under causality.
        return self.transformer.decoder(
            self.target(tgt), memory, future, memory_key_padding_mask=padding, tgt_is_causal=True
        )

    def forward(self, src, tgt):
        memory = self.transformer.encoder(self.source(src), src_key_padding_mask=src == 0)
        logits = self.head(self.decode(tgt[:, :-1], memory, src == 0))
        return F.cross_entropy(
            logits.flatten(0, 1), tgt[:, 1:].flatten(), ignore_index=0, label_smoothing=0.1
        )

    def beam_search(self, src, steps):
        """Without any bookkeeping for finished sentences, which only favours it."""
        memory = self.transformer.encoder(self.source(src), src_key_padding_mask=src == 0)
        memory, padding = memory.repeat_interleave(BEAMS, 0), (src == 0).repeat_interleave(BEAMS, 0)
        tokens = src.new_full((len(memory), 1), BOS)
        scores = F.pad(torch.zeros(len(src), 1, device=DEVICE), (0, BEAMS - 1), value=-torch.inf)
        first = torch.arange(len(src), device=DEVICE)[:, None] * BEAMS
        for _ in range(steps):
            log_probs = (
                self.head(self.decode(tokens, memory, padding)[:, -1]).float().log_softmax(-1)
            )
            scores, best = (scores.view(-1, 1) + log_probs).view(len(src), -1).topk(BEAMS)
            parents, words = (
                (first + best // log_probs.shape[1]).flatten(),
                best % log_probs.shape[1],
            )
            tokens = torch.cat([tokens[parents], words.view(-1, 1)], 1)
        return tokens


def bart(words, layers, width, heads):
    import transformers

    shape = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    both = {
        f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in shape.items()
    }
    ids = {
        "pad_token_id": 0,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "decoder_start_token_id": BOS,
    }
    config = transformers.BartConfig(
        vocab_size=words, d_model=width, activation_function="relu", **both, **ids
    )
    return transformers.BartForConditionalGeneration(config)


@pytest.mark.any_device
@pytest.mark.parametrize("name", ["fastformer", "uncached loop", "transformers BART"])
def test_beam_search(bench, name):
    batch, steps = bench.size((32 if ON_GPU else 8, 32), (2, 3))
    ((src, _),) = lengths.translation_batches(batch, 1, sizes(bench)[0])
    src, dtype = src.to(DEVICE), torch.bfloat16 if ON_GPU else torch.float32

    def build():
        model = (
            ours(bench)
            if name == "fastformer"
            else (Stock if "loop" in name else bart)(*sizes(bench))
        )
        model = model.to(DEVICE, dtype).eval()
        if name == "fastformer":
            model.generator.proj.bias.data[EOS] = -1e4  # so that all three take every step
            options = {"bos_id": BOS, "eos_id": EOS, "beams": BEAMS, "max_new_tokens": steps}
            return lambda: model.generate(src, **options)
        if name == "uncached loop":
            return torch.no_grad()(lambda: model.beam_search(src, steps))
        options = {"num_beams": BEAMS, "min_new_tokens": steps, "max_new_tokens": steps}
        return lambda: model.generate(
            src, attention_mask=src != 0, forced_eos_token_id=None, **options
        )

    repeats = {"rounds": 5, "warmup": 2} if ON_GPU else {"rounds": 1, "warmup": 0, "memory": False}
    bench("beam search", f"base size, beam 4, 32 new tokens, batch {batch}", name, build, **repeats)


NAMES = ["fastformer", "fastformer, graphed", "eager", "eager, sorted", *compiled.OPTIONS]


@pytest.mark.parametrize("name", NAMES)
def test_training(bench, name):
    order = "sorted" if "sorted" in name else "shuffled"
    batches = lengths.translation_batches(
        *bench.size((256, BATCHES), (2, 1)), sizes(bench)[0], order
    )
    if name in compiled.BUCKETED:
        batches = [[compiled.pad_to_bucket(x, 8) for x in batch] for batch in batches]

    def build():
        model = (ours(bench) if name.startswith("fastformer") else Stock(*sizes(bench))).to(DEVICE)
        run = wrapped(bench, name, model)
        if name.startswith("fastformer"):
            return training_step(model, lambda batch: run.loss(*batch), batches)
        return training_step(model, lambda batch: run(*(x.to(DEVICE) for x in batch)), batches)

    bench(
        "Transformer training",
        "base size, Multi30k lengths, batch 256",
        name,
        build,
        rounds=5,
        per=BATCHES,
    )
