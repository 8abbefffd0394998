"""Batches of random ids with the lengths of real text, from the histograms in lengths.json.

    python -m benchmarks.lengths DATA TOKENIZER

rebuilds that file. DATA holds sst2/, wikitext-2/ and multi30k/, and TOKENIZER is the
tokenizer.json of a Multi30k run of examples/translate.py.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import torch

PATH = Path(__file__).with_name("lengths.json")
LOG_NORMAL = "log-normal"  # in place of a corpus: with a mean of 140 and a sigma of 0.45


def draw(data: str, count: int) -> torch.Tensor:
    """(count, 1) lengths, or (count, 2) for sentence pairs. Special tokens are included."""
    if data == LOG_NORMAL:  # even quantiles, since one outlier would set a padded batch's cost
        spread = 0.45 * torch.special.ndtri((torch.arange(count)[:, None] % 32 + 0.5) / 32)
        return (140 * (spread - 0.45**2 / 2).exp()).round().long()
    histogram = json.loads(PATH.read_text())[data]
    values = torch.tensor([[*map(int, key.split())] for key in histogram])
    weights, generator = (
        torch.tensor([*histogram.values()]).double(),
        torch.Generator().manual_seed(0),
    )
    return values[weights.multinomial(count, replacement=True, generator=generator)]


def _batches(data: str, batch: int, count: int, order: str) -> torch.Tensor:
    """`order` is "shuffled", "sorted" by length, or "full" for no padding at the mean length."""
    drawn = draw(data, batch * count)
    if order == "sorted":
        drawn = drawn[drawn.sum(1).argsort()]
    elif order == "full":
        drawn = drawn.double().mean(0).round().long().expand_as(drawn)
    return drawn.view(count, batch, -1)


def _ids(lengths: torch.Tensor, words: int) -> torch.Tensor:
    real = torch.arange(int(lengths.max())) < lengths[:, None]
    return torch.randint(3, words, real.shape) * real


def bert_batches(
    data: str, batch: int, count: int, order: str = "shuffled", words: int = 30522
) -> list[dict]:
    batches = []
    for lengths in _batches(data, batch, count, order):
        ids = _ids(lengths[:, 0], words)
        masked = (torch.rand(ids.shape) < 0.15) & (ids != 0)
        labels = {"labels": ids.masked_fill(~masked, -100), "next_sentence_label": ids[:, 0] % 2}
        batches.append({"input_ids": ids, "attention_mask": (ids != 0).long(), **labels})
    return batches


def translation_batches(batch: int, count: int, words: int, order: str = "shuffled") -> list[tuple]:
    return [
        (_ids(lengths[:, 0], words), _ids(lengths[:, 1] + 1, words))  # the target gains its BOS
        for lengths in _batches("multi30k", batch, count, order)
    ]


def read_sst2(folder: Path) -> tuple[list[str], list[int]]:
    rows = [
        line.split("\t") for line in (folder / "sst2/dev.tsv").read_text("utf-8").splitlines()[1:]
    ]
    return [text for text, _ in rows], [int(label) for _, label in rows]


def main(folder: Path, translation_tokenizer: str) -> None:
    from tokenizers import Tokenizer

    def lines(name: str) -> list[str]:
        return (folder / name).read_text("utf-8").removesuffix("\n").split("\n")

    def count(tokenizer: Tokenizer, texts: list[str], extra: int = 0) -> list[int]:
        return [min(len(encoding) + extra, 512) for encoding in tokenizer.encode_batch(texts)]

    bert, bpe = (
        Tokenizer.from_pretrained("google-bert/bert-base-uncased"),
        Tokenizer.from_file(translation_tokenizer),
    )
    articles = lines("wikitext-2/valid.txt") + lines("wikitext-2/test.txt")
    paragraphs = [line for line in articles if line.strip() and not line.strip().startswith("=")]
    data = {
        "sst2": zip(count(bert, read_sst2(folder)[0])),
        "wikitext": zip(count(bert, paragraphs)),
        "multi30k": zip(*(count(bpe, lines(f"multi30k/train.{side}"), 1) for side in ("de", "en"))),
    }
    histograms = {
        name: {" ".join(map(str, key)): n for key, n in sorted(Counter(values).items())}
        for name, values in data.items()
    }
    PATH.write_text(json.dumps(histograms, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
