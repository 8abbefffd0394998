"""Pre-train a small BERT on plain text, with masked words and next-sentence prediction.

    python examples/pretrain_bert.py train.txt --held-out test.txt --out runs/bert

The text is UTF-8, a paragraph or a sentence per line. A heading such as "= Title =" starts a new
document, and in a file without headings an empty line does. The output folder loads in
transformers as well. `torchrun --nproc-per-node N` trains on N devices.
The script needs training.py beside it.
"""

import argparse
import json
import random
import re
import zlib
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tokenizers import BertWordPieceTokenizer, Tokenizer
from torch import Tensor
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
    write_whole,
)

from fastformer.models import BertConfig, BertForPreTraining

PAD, UNKNOWN, CLS, SEP, MASK = range(5)
IGNORE = -100
Document = list[list[int]]  # sentences


def read_documents(path: Path) -> list[list[str]]:
    lines = [line.replace("<unk>", "[UNK]") for line in read_lines(path)]  # as WikiText spells it
    headings = [bool(re.fullmatch(r"=.*=", line)) for line in lines]
    documents: list[list[str]] = [[]]
    for line, starts in zip(lines, headings if any(headings) else [not line for line in lines]):
        if starts:
            documents.append([])
        elif line:
            documents[-1] += re.split(r"(?<=[.!?]) |(?<=[\u3002\uff01\uff1f])(?=.)", line)
    return [document for document in documents if document]


def encode_documents(
    tokenizer: Tokenizer, documents: list[list[str]], path: Path
) -> list[Document]:
    encoded = [
        [e.ids for e in tokenizer.encode_batch(document, add_special_tokens=False) if e.ids]
        for document in documents
    ]
    if not any(len(document) > 1 for document in encoded):
        raise UsageError(f"{path} has no document of two sentences or more, so it gives no pair")
    return [document for document in encoded if document]


def draw_pair(
    documents: list[Document], places: list[tuple[int, int]], room: int, rng: random.Random
):
    """Two runs of sentences, and 0 if the second follows the first or 1 if it is from elsewhere."""
    index, cut = rng.choice(places)
    other, start, label = index, cut, rng.randrange(2)
    if label:
        for _ in range(10):  # another document, if the text has one
            other, start = rng.choice(places)
            if other != index:
                break
        label = int((other, start) != (index, cut))
    first = [token for s in documents[index][max(cut - rng.randint(1, 2), 0) : cut] for token in s]
    second = [token for s in documents[other][start : start + rng.randint(1, 2)] for token in s]
    # The outer ends give way, so that the two still meet.
    first = first[-max(room // 2, room - len(second)) :]
    return first, second[: room - len(first)], label


def mask_tokens(ids: Tensor, words: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Choose 15% of the ordinary tokens. Of those, 80% become [MASK], 10% random and 10% stay."""
    chance, fate = torch.rand(2, *ids.shape, generator=generator)
    chance = chance.masked_fill(ids <= MASK, 2.0)
    chosen = (chance < 0.15) | ((chance == chance.min()) & (ids > MASK))  # at least one
    random_words = torch.randint(MASK + 1, words, ids.shape, generator=generator)
    replaced = torch.where(fate < 0.8, MASK, torch.where(fate < 0.9, random_words, ids))
    return torch.where(chosen, replaced, ids), ids.masked_fill(~chosen, IGNORE)


class Batches:
    """A batch is a function of its number alone, so a resumed run sees the same data."""

    def __init__(self, documents: list[Document], words: int, args: argparse.Namespace) -> None:
        self.documents, self.words, self.args = documents, words, args
        self.places = [(i, cut) for i, d in enumerate(documents) for cut in range(1, len(d))]

    def __call__(self, number: int) -> dict[str, Tensor]:
        rng, room = random.Random(f"{self.args.seed} {number}"), self.args.max_length - 3
        pairs = [draw_pair(self.documents, self.places, room, rng) for _ in range(self.args.batch)]
        ids = padded([[CLS, *a, SEP, *b, SEP] for a, b, _ in pairs], PAD)
        masked, labels = mask_tokens(
            ids, self.words, torch.Generator().manual_seed(rng.getrandbits(63))
        )
        return {
            "input_ids": masked,
            "attention_mask": padded([[1] * (len(a) + len(b) + 3) for a, b, _ in pairs]),
            "token_type_ids": padded(
                [[0] * (len(a) + 2) + [1] * (len(b) + 1) for a, b, _ in pairs]
            ),
            "labels": labels,
            "next_sentence_label": torch.tensor([label for _, _, label in pairs]),
        }


def unigram_log_probabilities(documents: list[Document], words: int) -> Tensor:
    tokens = torch.tensor([t for d in documents for sentence in d for t in sentence if t > MASK])
    counts = tokens.bincount(minlength=words) + 1
    return (counts / counts.sum()).log()


@torch.no_grad()
def evaluate(model: BertForPreTraining, batches: list[dict], unigram: Tensor) -> dict[str, float]:
    model.eval()
    found: dict[str, list[Tensor]] = {}
    for batch in batches:
        out = model.bert(batch["input_ids"], batch["attention_mask"], batch["token_type_ids"])
        scored = batch["labels"] != IGNORE
        labels = batch["labels"][scored]
        log_probs = model.mlm_logits(out.last_hidden_state[scored]).float().log_softmax(-1).cpu()
        guesses = model.cls.seq_relationship(out.pooler_output).argmax(-1).cpu()
        for name, values in {
            "MLM loss": -log_probs.gather(1, labels[:, None])[:, 0],
            "unigram loss": -unigram[labels],
            "MLM accuracy": log_probs.argmax(-1) == labels,
            "NSP accuracy": guesses == batch["next_sentence_label"],
        }.items():
            found.setdefault(name, []).append(values.float())
    model.train()
    return {name: torch.cat(values).mean().item() for name, values in found.items()}


def plot(history: list[dict], path: Path) -> None:
    figure = Figure((6, 3.6), layout="constrained")
    axes, steps = figure.subplots(), [entry["step"] for entry in history]
    lines = {
        "training loss": "training",
        "MLM loss": "held out",
        "unigram loss": "unigram, held out",
    }
    for name, label in lines.items():
        axes.plot(
            steps,
            [entry[name] for entry in history],
            "--" if "unigram" in name else ".-",
            label=label,
        )
    axes.set(xlabel="step", ylabel="masked-word loss (nats)")
    axes.legend()
    figure.savefig(path)


def write_tokenizer(documents: list[list[str]], size: int, folder: Path) -> None:
    trained = BertWordPieceTokenizer(lowercase=True)
    trained.train_from_iterator((s for d in documents for s in d), size, show_progress=False)
    # Only a tokenizer that is built from a vocabulary adds [CLS] and [SEP] for later users.
    tokenizer = BertWordPieceTokenizer(trained.get_vocab(), lowercase=True)
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / "tokenizer.json", tokenizer.to_str().encode())
    write_whole(
        folder / "tokenizer_config.json", json.dumps({"tokenizer_class": "BertTokenizer"}).encode()
    )


def pretrain(args: argparse.Namespace) -> None:
    if args.max_length < 5:
        raise UsageError(f"--max-length must be at least 5, got {args.max_length}")
    place = Place()
    text, held_out_text = read_documents(args.text), read_documents(args.held_out)
    fixed = ("vocab", "layers", "width", "heads", "batch", "max_length", "seed")
    settings = {f"--{name.replace('_', '-')}": getattr(args, name) for name in fixed}
    run = Run(args.out, settings | {"data checksum": zlib.crc32(repr(text).encode())}, args.resume)
    place.wait()
    if place.leads and not run.resumed:
        write_tokenizer(text, args.vocab, args.out)
    place.wait()
    tokenizer = Tokenizer.from_file(str(args.out / "tokenizer.json"))
    words, documents = tokenizer.get_vocab_size(), encode_documents(tokenizer, text, args.text)
    batches, unigram = Batches(documents, words, args), unigram_log_probabilities(documents, words)
    held_out = [
        *map(
            Batches(encode_documents(tokenizer, held_out_text, args.held_out), words, args),
            range(args.held_out_batches),
        )
    ]

    torch.manual_seed(args.seed)
    config = BertConfig(
        words, args.width, args.layers, args.heads, 4 * args.width, "gelu",
        args.dropout, args.dropout, args.max_length,
        initializer_range=0.55 * args.width**-0.5,  # BERT's 0.02 at width 768
    )  # fmt: skip
    model = BertForPreTraining(config).to(place.device)
    model.cls.predictions.bias.data.copy_(unigram)  # training starts where the baseline stands
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    run.restore(model, optimizer)
    wrapped, losses, first = place.wrap(model), [], run.progress["step"]

    bar = tqdm(
        range(first, args.steps),
        initial=first,
        total=args.steps,
        unit="step",
        disable=not place.leads,
    )
    for step in bar:
        # A seed per step and rank: resuming repeats the same run, and ranks drop differently.
        torch.manual_seed(hash((args.seed, step, place.rank)))
        set_learning_rate(optimizer, args.learning_rate, step, args.warmup, args.steps)
        with place.autocast(args.precision):
            out = wrapped(**batches(step * place.ranks + place.rank))
        out.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(out.mlm_loss.detach())
        if step % 10 == 0:
            bar.set_postfix(mlm=f"{out.mlm_loss.item():.3f}", nsp=f"{out.nsp_loss.item():.3f}")
        if place.leads and ((step + 1) % args.save_every == 0 or step + 1 == args.steps):
            with place.autocast(args.precision):
                scores = evaluate(model, held_out, unigram)
            if not torch.tensor(scores["MLM loss"]).isfinite():
                raise UsageError(f"the loss is not finite at step {step}: lower --learning-rate")
            training_loss, losses = torch.stack(losses).nanmean().item(), []
            run.progress["step"] = step + 1
            run.progress["history"].append(
                {"step": step + 1, "training loss": training_loss, **scores}
            )
            model.save_pretrained(args.out)
            run.save(model, optimizer)
            plot(run.progress["history"], args.out / "loss.png")
            bar.write(
                f"step {step + 1}, held out: "
                + ", ".join(f"{k} {v:.3f}" for k, v in scores.items())
            )
    place.say(f"the model and loss.png are in {args.out}")


def parse() -> argparse.Namespace:
    class Help(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
        pass

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=Help)
    add = parser.add_argument
    add("text", type=Path, help="the text to train on")
    add("--held-out", type=Path, required=True, help="other text, to measure on")
    add(
        "--out", type=Path, required=True, help="folder for the model, the run's state and the plot"
    )
    add("--resume", action="store_true", help="continue the run in --out")
    add("--vocab", type=positive, default=4000, help="WordPiece tokens")
    add("--layers", type=positive, default=2, help="encoder layers")
    add("--width", type=positive, default=128, help="the hidden size")
    add("--heads", type=positive, default=4, help="attention heads")
    add("--max-length", type=positive, default=64, help="tokens per pair")
    add("--dropout", type=float, default=0.1, help="dropout rate")
    add("--batch", type=positive, default=32, help="pairs per step and rank")
    add("--steps", type=positive, default=1500, help="optimizer steps")
    add("--learning-rate", type=float, default=2e-3, help="at the end of the warm-up")
    add("--warmup", type=int, default=100, help="steps")
    add("--save-every", type=positive, default=150, help="steps between checkpoints")
    add("--held-out-batches", type=positive, default=30, help="batches per measurement")
    add("--precision", choices=("auto", "bf16", "fp32"), default="auto", help="bf16 where fast")
    add("--seed", type=int, default=0, help="for the weights, the pairs and dropout")
    return parser.parse_args()


if __name__ == "__main__":
    main(lambda: pretrain(parse()))
