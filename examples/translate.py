"""Train a Transformer on parallel text, translate with it, and score the result.

    python examples/translate.py train train.de train.en --valid val.de val.en --out runs/de-en
    python examples/translate.py translate runs/de-en test.de > test.out
    python examples/translate.py score test.out test.en

Files are UTF-8, one sentence per line. `torchrun --nproc-per-node N` trains on N devices.
The script needs training.py beside it.
"""

import argparse
import random
import sys
import zlib
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor, nn
from tqdm import tqdm
from training import (
    Place,
    Run,
    UsageError,
    main,
    padded,
    positive,
    read_lines,
    set_learning_rate,
    split_lines,
    write_whole,
)

from fastformer.models import EncoderDecoder, make_model

PAD, BOS, EOS, UNKNOWN = range(4)
Pair = tuple[list[int], list[int]]


def read_parallel(first: Path, second: Path) -> list[tuple[str, str]]:
    left, right = read_lines(first), read_lines(second)
    if len(left) != len(right):
        raise UsageError(f"{first} has {len(left)} lines and {second} has {len(right)}")
    return list(zip(left, right))


def train_tokenizer(pairs: list[tuple[str, str]], size: int) -> Tokenizer:
    """One vocabulary for both languages, so that names and numbers can be copied."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.NFKC()
    pieces = [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence(pieces),
        decoders.Metaspace(),
    )
    specials = ["<pad>", "<s>", "</s>", "<unk>"]
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator((line for pair in pairs for line in pair), trainer)
    return tokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokenizer.encode_special_tokens = True  # "<pad>" in the text is text
    return tokenizer


def encode_pairs(
    tokenizer: Tokenizer, pairs: list, limit: int, name: str, place: Place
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


@torch.no_grad()
def validation_loss(model: EncoderDecoder, pairs: list[Pair], tokens: int) -> float:
    loss = Loss(model, 0.0).eval()
    total = sum(loss(batch) for batch in batches_by_tokens(pairs, tokens, 0))
    model.train()
    return float(total) / scored_tokens(pairs)


def train(args: argparse.Namespace) -> None:
    place = Place()
    text = read_parallel(args.source, args.target)
    held_out = read_parallel(*args.valid) if args.valid else None
    fixed = (
        "vocab",
        "layers",
        "width",
        "feed_forward",
        "heads",
        "batch_tokens",
        "max_length",
        "seed",
    )
    settings = {f"--{name.replace('_', '-')}": getattr(args, name) for name in fixed}
    settings["data checksum"] = zlib.crc32(repr(text).encode())
    run = Run(args.out, settings, args.resume)
    place.wait()
    if place.leads and not run.resumed:
        args.out.mkdir(parents=True, exist_ok=True)
        write_whole(
            args.out / "tokenizer.json", train_tokenizer(text, args.vocab).to_str().encode()
        )
    place.wait()
    tokenizer = load_tokenizer(args.out)
    pairs = encode_pairs(tokenizer, text, args.max_length, "training", place)
    valid = held_out and encode_pairs(tokenizer, held_out, args.max_length, "validation", place)

    torch.manual_seed(args.seed)
    words = tokenizer.get_vocab_size()
    model = make_model(
        words, words, layers=args.layers, d_model=args.width, d_ff=args.feed_forward,
        heads=args.heads, dropout=args.dropout, tie_weights=True, share_embeddings=True,
    ).to(place.device)  # fmt: skip
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.98), weight_decay=0.1, fused=True
    )
    run.restore(model, optimizer)
    loss_of = place.wrap(Loss(model, args.label_smoothing))
    epochs = [
        batches_by_tokens(pairs, args.batch_tokens, args.seed + e) for e in range(args.epochs)
    ]
    batches = [batch for epoch in epochs for batch in epoch]

    first = run.progress["step"]
    bar = tqdm(
        batches[first:], initial=first, total=len(batches), unit="step", disable=not place.leads
    )
    for step, batch in enumerate(bar, first):
        # A seed per step and rank: resuming repeats the same run, and ranks drop differently.
        torch.manual_seed(hash((args.seed, step, place.rank)))
        set_learning_rate(optimizer, args.learning_rate, step, args.warmup, len(batches))
        share = batch[place.rank :: place.ranks]
        with place.autocast(args.precision):
            # Ranks hold different numbers of tokens, and their gradients are averaged.
            loss = loss_of(share or batch[:1]) * (bool(share) * place.ranks / scored_tokens(batch))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            bar.set_postfix(loss=f"{loss.item():.3f}")
        if place.leads and ((step + 1) % args.save_every == 0 or step + 1 == len(batches)):
            if not loss.isfinite():
                raise UsageError(f"the loss is {loss.item()} at step {step}: lower --learning-rate")
            run.progress["step"] = step + 1
            if valid:
                with place.autocast(args.precision):
                    score = validation_loss(model, valid, args.batch_tokens)
                run.progress["history"].append([step + 1, score])
                bar.write(f"step {step + 1}: validation loss {score:.3f}", file=sys.stderr)
            model.save_pretrained(args.out)
            run.save(model, optimizer)
    place.say(f"the model is in {args.out}")


def translate(args: argparse.Namespace) -> None:
    place = Place()
    model = EncoderDecoder.from_pretrained(args.model).to(place.device)
    tokenizer = load_tokenizer(args.model)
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
    pieces.sort(key=lambda piece: len(piece[2]))
    results = []
    for first in tqdm(range(0, len(pieces), args.batch), unit="batch", disable=None):
        batch = pieces[first : first + args.batch]
        src = padded([[*ids, EOS] for _, _, ids in batch], PAD)
        with place.autocast(args.precision):
            out = model.generate(
                src, bos_id=BOS, eos_id=EOS, max_new_tokens=src.shape[1] * 3 // 2 + 10,
                beams=args.beams, length_penalty=args.length_penalty,
            )  # fmt: skip
        results += zip(batch, tokenizer.decode_batch(out.tolist()))
    translations: list[list[str]] = [[] for _ in lines]
    for (number, _, _), text in sorted(results):
        translations[number] += text.split()
    sys.stdout.buffer.write("".join(" ".join(words) + "\n" for words in translations).encode())


def score(args: argparse.Namespace) -> None:
    from sacrebleu.metrics import BLEU

    pairs = read_parallel(args.translations, args.references)
    if not pairs:
        raise UsageError(f"{args.translations} is empty")
    bleu = BLEU()
    print(bleu.corpus_score([ours for ours, _ in pairs], [[theirs for _, theirs in pairs]]))
    print(bleu.get_signature())


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def command(function, summary):
        sub = commands.add_parser(
            function.__name__, help=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        sub.set_defaults(run=function)
        if function is not score:
            choices = ("auto", "bf16", "fp32")
            sub.add_argument("--precision", choices=choices, default="auto", help="bf16 where fast")
            sub.add_argument("--max-length", type=positive, default=128, help="tokens per sentence")
        return sub.add_argument

    add = command(train, "train a model on two parallel files")
    add("source", type=Path, help="sentences to translate from, one per line")
    add("target", type=Path, help="their translations, line for line")
    add("--out", type=Path, required=True, help="folder for the model and the run's state")
    add("--valid", type=Path, nargs=2, metavar=("SOURCE", "TARGET"), help="held-out pairs")
    add("--resume", action="store_true", help="continue the run in --out")
    add("--vocab", type=positive, default=5000, help="BPE pieces, for both languages")
    add("--layers", type=positive, default=3, help="of the encoder, and of the decoder")
    add("--width", type=positive, default=256, help="the model dimension")
    add("--feed-forward", type=positive, default=512, help="the feed-forward dimension")
    add("--heads", type=positive, default=4, help="attention heads")
    add("--dropout", type=float, default=0.1, help="dropout rate")
    add("--label-smoothing", type=float, default=0.1, help="share of each label spread evenly")
    add("--epochs", type=positive, default=8, help="passes over the data")
    add("--batch-tokens", type=positive, default=1200, help="target tokens per step, all ranks")
    add("--learning-rate", type=float, default=2e-3, help="at the end of the warm-up")
    add("--warmup", type=int, default=500, help="steps")
    add("--save-every", type=positive, default=400, help="steps between checkpoints")
    add("--seed", type=int, default=0, help="for the weights, the batches and dropout")

    add = command(translate, "translate a file, one output line per input line")
    add("model", type=Path, help="the --out folder of a run")
    add("file", type=Path, nargs="?", help="standard input if left out")
    add("--beams", type=positive, default=4, help="1 is greedy search")
    add("--length-penalty", type=float, default=1.0, help="larger favours longer output")
    add("--batch", type=positive, default=32, help="sentences at a time")

    add = command(score, "print sacreBLEU and its signature")
    add("translations", type=Path, help="what `translate` wrote")
    add("references", type=Path, help="the right translations, line for line")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse()
    main(lambda: arguments.run(arguments))
