"""A stock `nn.Transformer` and its accelerated copy train side by side, on all three kernels.

MULTI30K_DATA may name a folder with train.de and train.en. Otherwise the text is generated.
"""

import copy
import os
import random
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import fastformer as ff
from fastformer.reference import tolerance
from tests.harness.compare import EVERYTHING, assert_within_tolerance
from tests.harness.device import DEVICE
from tests.harness.kernels import fused

STEPS, BATCH, WORDS = 30, 2, 200


def sentence_pairs():
    if folder := os.environ.get("MULTI30K_DATA"):
        sides = [
            Path(folder, f"train.{side}").read_text("utf-8").split("\n") for side in ("de", "en")
        ]
        return [(de.split(), en.split()) for de, en in zip(*sides)][: STEPS * BATCH]
    rng, frequencies = random.Random(0), [rank**-1.5 for rank in range(1, 41)]
    sources = [
        rng.choices(range(40), frequencies, k=rng.randint(3, 14)) for _ in range(STEPS * BATCH)
    ]
    return [(words, [-word for word in reversed(words[1:])]) for words in sources]


def batches():
    pairs = sentence_pairs()
    common = Counter(word for pair in pairs for side in pair for word in side).most_common(
        WORDS - 3
    )
    ids = {word: index for index, (word, _) in enumerate(common, 3)}
    for first in range(0, len(pairs), BATCH):
        yield [
            pad_sequence([torch.tensor([1, *(ids.get(w, 2) for w in s)]) for s in side]).to(DEVICE)
            for side in zip(*pairs[first : first + BATCH])
        ]


class Translator(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        self.transformer = nn.Transformer(16, 1, 1, 1, 32, dropout, "gelu")

    def forward(self, src, tgt):
        future = torch.ones(len(tgt) - 1, len(tgt) - 1, dtype=torch.bool, device=DEVICE).triu(1)
        padding = {"src": src.T == 0, "memory": src.T == 0, "tgt": tgt[:-1].T == 0}
        masks = {f"{name}_key_padding_mask": mask for name, mask in padding.items()}
        hidden = self.transformer(self.embed(src), self.embed(tgt[:-1]), tgt_mask=future, **masks)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), tgt[1:].flatten(), ignore_index=0)


def train(model):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.3), []
    for batch in batches():
        losses.append(model(*batch))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def side_by_side(dropout):
    stock = Translator(dropout).to(DEVICE)
    with fused(*EVERYTHING):
        return stock, train(ff.accelerate(copy.deepcopy(stock)))


def test_without_dropout_the_losses_agree_step_for_step():
    stock, ours = side_by_side(0.0)
    assert_within_tolerance(
        {"losses": ours},
        lambda model: {"losses": train(copy.deepcopy(model))},
        {"model": stock},
        tolerance.MODEL,
    )


def test_with_dropout_the_loss_falls_alike():
    """Alike means as near to stock runs as those are to each other, under other seeds."""
    stock, ours = side_by_side(0.1)
    finals = torch.stack([train(copy.deepcopy(stock))[-10:].mean() for _ in range(8)])
    print(f"from {ours[0]:.3f} to {ours[-10:].mean():.3f}, stock {finals.mean():.3f}")
    assert ours[-10:].mean() < 0.85 * ours[0]
    assert (ours[-10:].mean() - finals.mean()).abs() < 4 * finals.std()
