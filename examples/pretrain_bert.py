"""Pre-train a small BERT on plain text, with masked words and next-sentence prediction.

    python examples/pretrain_bert.py train.txt --held-out test.txt --out runs/bert

The text is UTF-8, a paragraph or a sentence per line. An empty line, a rule such as "-----" or a
heading such as "= Title =" starts a new document. In a text that opens with a heading and has
more, only headings do. The output folder loads in transformers as well.
`torchrun --nproc-per-node N` trains on N devices. The script needs the folder common/ beside it.
"""

import argparse
import io
import math
import random
from pathlib import Path

import torch
from common.command_line import UsageError, add_training_options, flags, main, positive, warn
from common.documents import BREAKS, split_documents, split_documents_of_version_1
from common.files import read_lines, write_whole
from common.place import Place
from common.run import Run, checksum
from common.training import Task, adjustable_settings, fit, padded
from common.vocabularies import load_tokenizer, warn_of_unknown, wordpiece_files
from matplotlib.figure import Figure
from tokenizers import Tokenizer
from torch import Tensor, nn
from tqdm import tqdm

from fastformer.models import BertConfig, BertForPreTraining

PAD, UNKNOWN, CLS, SEP, MASK = range(5)
IGNORE = -100
Document = list[list[int]]  # sentences


def read_documents(path: Path, document_break: str, run: Run) -> list[list[str]]:
    if run.record.version == 1:
        documents = split_documents_of_version_1(read_lines(path))
    else:
        documents = split_documents(read_lines(path), document_break)
    run.place.say(f"{path}: {len(documents)} documents, {sum(map(len, documents))} sentences")
    return documents


def encode_documents(
    tokenizer: Tokenizer, documents: list[list[str]], path: Path, place: Place
) -> list[Document]:
    encoded = [
        [e.ids for e in tokenizer.encode_batch(document, add_special_tokens=False) if e.ids]
        for document in documents
    ]
    if not any(len(document) > 1 for document in encoded):
        raise UsageError(
            f"{path} has no document of two sentences or more, so it gives no pair: "
            "see --document-break"
        )
    if not any(token > MASK for d in encoded for sentence in d for token in sentence):
        raise UsageError(f"{path} has no word that the vocabulary knows")
    if place.leads:
        spelled = sum(sentence.count("[UNK]") for d in documents for sentence in d)
        warn_of_unknown((sentence for d in encoded for sentence in d), UNKNOWN, path, spelled)
    return [document for document in encoded if document]


def draw_pair(
    documents: list[Document], places: list[tuple[int, int]], room: int, rng: random.Random
) -> tuple[list[int], list[int], int]:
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


def evaluate(model: BertForPreTraining, batches: list[dict], unigram: Tensor) -> dict[str, float]:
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
    image = io.BytesIO()
    figure.savefig(image, format="png")
    write_whole(path, image.getvalue())


class Pretraining(Task):
    def __init__(
        self,
        documents: list[Document],
        held_out: list[Document],
        words: int,
        args: argparse.Namespace,
        place: Place,
    ) -> None:
        self.place, self.steps, self.batches = place, args.steps, Batches(documents, words, args)
        self.held_out = [*map(Batches(held_out, words, args), range(args.held_out_batches))]
        self.unigram = unigram_log_probabilities(documents, words)
        torch.manual_seed(args.seed)
        config = BertConfig(
            words, args.width, args.layers, args.heads, 4 * args.width, "gelu",
            args.dropout, args.dropout, args.max_length,
            initializer_range=0.55 * args.width**-0.5,  # BERT's 0.02 at width 768
        )  # fmt: skip
        self.model = self.module = BertForPreTraining(config).to(place.device)
        # Training starts where the baseline stands.
        self.model.cls.predictions.bias.data.copy_(self.unigram)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.98), fused=True)

    def loss(self, module: nn.Module, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        out = module(**self.batches(step * self.place.ranks + self.place.rank))
        return out.loss, {"mlm": out.mlm_loss, "nsp": out.nsp_loss}

    def measure(self, step: int, means: dict[str, float]) -> dict[str, float]:
        scores = evaluate(self.model, self.held_out, self.unigram)
        if not math.isfinite(scores["MLM loss"]):
            raise UsageError(f"the loss is not finite at step {step}: lower --learning-rate")
        tqdm.write(
            f"step {step}, held out: " + ", ".join(f"{k} {v:.3f}" for k, v in scores.items())
        )
        return {"step": step, "training loss": means["mlm"], **scores}

    def report(self, history: list[dict], folder: Path) -> None:
        plot(history, folder / "loss.png")


def pretrain(args: argparse.Namespace) -> None:
    if args.max_length < 5:
        raise UsageError(f"--max-length must be at least 5, got {args.max_length}")
    place = Place()
    settings = flags(args, "vocab", "layers", "width", "heads", "batch", "max_length", "seed")
    with Run(place, args.out, settings, args.resume) as run:
        if run.record.version == 1 and args.document_break != "auto" and place.leads:
            warn("--document-break is passed over: this run keeps the documents that it began with")
        text = read_documents(args.text, args.document_break, run)
        held_out_text = read_documents(args.held_out, args.document_break, run)
        adjustable = adjustable_settings(args, place, "steps", "held_out_batches")
        adjustable["--held-out checksum"] = checksum(held_out_text)
        sentences = [sentence for document in text for sentence in document]
        run.begin(text, adjustable, lambda: wordpiece_files(sentences, args.vocab))
        tokenizer = load_tokenizer(args.out)
        documents = encode_documents(tokenizer, text, args.text, place)
        held_out = encode_documents(tokenizer, held_out_text, args.held_out, place)
        fit(Pretraining(documents, held_out, tokenizer.get_vocab_size(), args, place), run, args)


def parse() -> argparse.Namespace:
    class Help(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
        pass

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=Help)
    add = parser.add_argument
    add("text", type=Path, help="the text to train on")
    add("--held-out", type=Path, required=True, help="other text, to measure on")
    add_training_options(parser, warmup=100, save_every=150)
    add(
        "--document-break", choices=("auto", *BREAKS), default="auto", help="what starts a document"
    )
    add("--vocab", type=positive, default=4000, help="WordPiece tokens")
    add("--layers", type=positive, default=2, help="encoder layers")
    add("--width", type=positive, default=128, help="the hidden size")
    add("--heads", type=positive, default=4, help="attention heads")
    add("--max-length", type=positive, default=64, help="tokens per pair")
    add("--batch", type=positive, default=32, help="pairs per step and rank")
    add("--steps", type=positive, default=1500, help="optimizer steps")
    add("--held-out-batches", type=positive, default=30, help="batches per measurement")
    return parser.parse_args()


if __name__ == "__main__":
    main(lambda: pretrain(parse()))
