"""Train a Transformer on parallel text, translate with it, and score the result.

    python examples/translate.py train train.de train.en --valid val.de val.en --out runs/de-en
    python examples/translate.py translate runs/de-en test.de > test.out
    python examples/translate.py score test.out test.en

Files are UTF-8, one sentence per line. `torchrun --nproc-per-node N` trains on N devices.
The script needs the folder common/ beside it.
"""

import argparse
import random
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from common.command_line import (
    UsageError,
    add_precision,
    add_training_options,
    flags,
    main,
    positive,
    rate,
    share,
    warn,
)
from common.files import read_lines, split_lines, write_output
from common.languages import join_pieces
from common.place import Place
from common.run import Run, checksum
from common.scoring import TOKENIZERS, bleu_report
from common.training import Task, adjustable_settings, fit, padded
from common.vocabularies import bpe_files, load_tokenizer, warn_of_unknown
from tokenizers import Tokenizer
from torch import Tensor, nn
from tqdm import tqdm

from fastformer.models import EncoderDecoder, make_model

PAD, BOS, EOS, UNKNOWN = range(4)
Pair = tuple[list[int], list[int]]


def read_parallel(first: Path, second: Path) -> list[tuple[str, str]]:
    left, right = read_lines(first), read_lines(second)
    # Editors leave empty lines at the end, which do no harm if both texts end on the same line.
    ends = [max((n for n, line in enumerate(side, 1) if line), default=0) for side in (left, right)]
    if len(left) != len(right) and ends[0] != ends[1]:
        raise UsageError(f"{first} has {len(left)} lines and {second} has {len(right)}")
    return list(zip(left, right))


def load_bpe(folder: Path) -> Tokenizer:
    tokenizer = load_tokenizer(folder)
    tokenizer.encode_special_tokens = True  # "<pad>" in the text is text
    return tokenizer


def encode_pairs(
    tokenizer: Tokenizer, pairs: list[tuple[str, str]], limit: int, name: str, place: Place
) -> list[Pair]:
    sides = [[e.ids for e in tokenizer.encode_batch([pair[i] for pair in pairs])] for i in (0, 1)]
    filled = [(src, tgt) for src, tgt in zip(*sides) if src and tgt]
    kept = [([*s, EOS], [BOS, *t, EOS]) for s, t in filled if max(len(s), len(t)) <= limit]
    place.say(
        f"{name}: {len(kept)} pairs, after leaving out {len(pairs) - len(filled)} with an empty "
        f"line and {len(filled) - len(kept)} longer than --max-length {limit}"
    )
    if not kept:
        raise UsageError(f"no {name} pair is left")
    if place.leads:
        warn_of_unknown((side for pair in kept for side in pair), UNKNOWN, f"the {name} pairs")
    return kept


def batches_by_tokens(pairs: list[Pair], tokens: int, seed: int) -> list[list[Pair]]:
    """Padding costs nothing, so batches are drawn at random instead of sorted by length."""
    batches: list[list[Pair]] = []
    size = tokens
    for pair in random.Random(seed).sample(pairs, len(pairs)):
        size += len(pair[1]) - 1
        if size > tokens:
            batches.append([])
            size = len(pair[1]) - 1
        batches[-1].append(pair)
    return batches


def scored_tokens(batch: list[Pair]) -> int:
    return sum(len(tgt) - 1 for _, tgt in batch)


class Loss(nn.Module):
    """DistributedDataParallel and `graphed` act on `forward`, so the loss has to be one."""

    def __init__(self, model: EncoderDecoder, smoothing: float) -> None:
        super().__init__()
        self.model, self.smoothing = model, smoothing

    def forward(self, batch: list[Pair]) -> Tensor:
        src, tgt = (padded(list(side), PAD) for side in zip(*batch))
        return self.model.loss(src, tgt, label_smoothing=self.smoothing, reduction="sum")


class Translation(Task):
    def __init__(
        self,
        pairs: list[Pair],
        valid: list[Pair],
        words: int,
        args: argparse.Namespace,
        place: Place,
    ) -> None:
        self.place, self.valid = place, batches_by_tokens(valid, args.batch_tokens, 0)
        self.batches = [
            batch
            for epoch in range(args.epochs)
            for batch in batches_by_tokens(pairs, args.batch_tokens, args.seed + epoch)
        ]
        self.steps = len(self.batches)
        torch.manual_seed(args.seed)
        self.model = make_model(
            words, words, layers=args.layers, d_model=args.width, d_ff=args.feed_forward,
            heads=args.heads, dropout=args.dropout, tie_weights=True, share_embeddings=True,
        ).to(place.device)  # fmt: skip
        self.module = Loss(self.model, args.label_smoothing)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), betas=(0.9, 0.98), weight_decay=0.1, fused=True
        )

    def loss(self, module: nn.Module, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        batch, ranks = self.batches[step], self.place.ranks
        own = batch[self.place.rank :: ranks]
        # Ranks hold different numbers of tokens, and their gradients are averaged.
        loss = module(own or batch[:1]) * (bool(own) * ranks / scored_tokens(batch))
        return loss, {"loss": loss}

    def measure(self, step: int, means: dict[str, float]) -> tuple[int, float] | None:
        if not self.valid:
            return None
        total = sum(map(Loss(self.model, 0.0), self.valid))
        loss = float(total) / sum(map(scored_tokens, self.valid))
        tqdm.write(f"step {step}: validation loss {loss:.3f}", file=sys.stderr)
        return step, loss


def train(args: argparse.Namespace) -> None:
    place = Place()
    text = read_parallel(args.source, args.target)
    held_out = read_parallel(*args.valid) if args.valid else None
    sizes = ("vocab", "layers", "width", "feed_forward", "heads", "batch_tokens", "max_length")
    adjustable = adjustable_settings(args, place, "epochs", "label_smoothing")
    adjustable["--valid checksum"] = held_out and checksum(held_out)
    with Run(place, args.out, flags(args, *sizes, "seed"), args.resume) as run:
        run.begin(text, adjustable, lambda: bpe_files(text, args.vocab))
        tokenizer, valid = load_bpe(args.out), []
        pairs = encode_pairs(tokenizer, text, args.max_length, "training", place)
        if held_out is not None:
            valid = encode_pairs(tokenizer, held_out, args.max_length, "validation", place)
        fit(Translation(pairs, valid, tokenizer.get_vocab_size(), args, place), run, args)


def translate(args: argparse.Namespace) -> None:
    place = Place()
    model = EncoderDecoder.from_pretrained(args.model).to(place.device)
    tokenizer = load_bpe(args.model)
    if tokenizer.get_vocab_size() != len(next(model.src_embed.parameters())):
        raise UsageError(f"tokenizer.json in {args.model} belongs to another model")
    lines = (
        read_lines(args.file) if args.file else split_lines(sys.stdin.buffer.read(), "the input")
    )
    # An over-long line is translated in pieces, so that none of it is lost.
    pieces = []
    for number, encoding in enumerate(tokenizer.encode_batch(lines)):
        ids, size = encoding.ids, args.max_length
        if len(ids) > size:
            place.say(f"line {number + 1} has {len(ids)} tokens, and is cut into pieces of {size}")
        pieces += [(number, start, ids[start : start + size]) for start in range(0, len(ids), size)]
    warn_of_unknown((ids for _, _, ids in pieces), UNKNOWN, args.file or "the input")
    pieces.sort(key=lambda piece: len(piece[2]))
    results, unfinished = [], set()
    for first in tqdm(range(0, len(pieces), args.batch), unit="batch", disable=None):
        batch = pieces[first : first + args.batch]
        src = padded([[*ids, EOS] for _, _, ids in batch], PAD)
        limit = int(src.shape[1] * args.length_ratio) + 10
        with place.autocast(args.precision):
            out = model.generate(
                src, bos_id=BOS, eos_id=EOS, max_new_tokens=limit,
                beams=args.beams, length_penalty=args.length_penalty,
            )  # fmt: skip
        rows = out.tolist()
        results += zip(batch, tokenizer.decode_batch(rows))
        unfinished |= {number + 1 for (number, _, _), row in zip(batch, rows) if EOS not in row}
    if unfinished:
        warn(
            f"{len(unfinished)} translations, first that of line {min(unfinished)}, were cut off "
            "at their length limit: see --length-ratio"
        )
    translations: list[list[str]] = [[] for _ in lines]
    for (number, _, _), text in sorted(results):
        translations[number].append(text)
    write_output("".join(join_pieces(texts) + "\n" for texts in translations))


def score(args: argparse.Namespace) -> None:
    pairs = read_parallel(args.translations, args.references)
    if not pairs:
        raise UsageError(f"{args.translations} is empty")
    translations, references = map(list, zip(*pairs))
    write_output(bleu_report(translations, references, args.tokenize) + "\n")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def command(function: Callable[..., None], summary: str) -> Callable[..., object]:
        sub = commands.add_parser(
            function.__name__, help=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        sub.set_defaults(run=function)
        if function is train:
            add_training_options(sub, warmup=500, save_every=400)
        if function is translate:
            add_precision(sub)
        if function is not score:
            sub.add_argument("--max-length", type=positive, default=128, help="tokens per sentence")
        return sub.add_argument

    add = command(train, "train a model on two parallel files")
    add("source", type=Path, help="sentences to translate from, one per line")
    add("target", type=Path, help="their translations, line for line")
    add("--valid", type=Path, nargs=2, metavar=("SOURCE", "TARGET"), help="held-out pairs")
    add("--vocab", type=positive, default=5000, help="BPE pieces, for both languages")
    add("--layers", type=positive, default=3, help="of the encoder, and of the decoder")
    add("--width", type=positive, default=256, help="the model dimension")
    add("--feed-forward", type=positive, default=512, help="the feed-forward dimension")
    add("--heads", type=positive, default=4, help="attention heads")
    add("--label-smoothing", type=share, default=0.1, help="share of each label spread evenly")
    add("--epochs", type=positive, default=8, help="passes over the data")
    add("--batch-tokens", type=positive, default=1200, help="target tokens per step, all ranks")

    add = command(translate, "translate a file, one output line per input line")
    add("model", type=Path, help="the --out folder of a run")
    add("file", type=Path, nargs="?", help="standard input if left out")
    add("--beams", type=positive, default=4, help="1 is greedy search")
    add("--length-penalty", type=float, default=1.0, help="larger favours longer output")
    add("--length-ratio", type=rate, default=1.5, help="most output tokens per input token")
    add("--batch", type=positive, default=32, help="sentences at a time")

    add = command(score, "print sacreBLEU and its signature")
    add("translations", type=Path, help="what `translate` wrote")
    add("references", type=Path, help="the right translations, line for line")
    add("--tokenize", choices=("auto", *TOKENIZERS), default="auto", help="what counts as a word")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse()
    main(lambda: arguments.run(arguments))
