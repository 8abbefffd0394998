"""Training and loading the scripts' tokenizers."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

from tokenizers import (
    BertWordPieceTokenizer,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)

from .command_line import UsageError, warn
from .languages import HAN, UNSPACED, count_characters, needs_its_marks, script_share

# WordPiece gives up on a word of over 100 characters, and without spaces a clause is one word.
_UNSPACED_RUN = rf"(?:[{UNSPACED.replace(HAN, '')}\u30fc]\p{{M}}*){{1,24}}"


def _with_room(size: int, characters: int) -> int:
    """Every character gets a token. Thousands of them would leave none for longer pieces."""
    if characters <= max(size // 2, 1000):
        return size
    larger = characters + size // 2
    print(f"{characters} characters need tokens: --vocab grows to {larger}", file=sys.stderr)
    return larger


def wordpiece_files(sentences: list[str], size: int) -> dict[str, str]:
    """An uncased BERT tokenizer, as the files that transformers loads."""
    counts = count_characters(sentences)
    keep_marks, unspaced = needs_its_marks(counts), script_share(counts, UNSPACED) > 0.01

    def build(vocabulary: dict[str, int] | None = None) -> BertWordPieceTokenizer:
        tokenizer = BertWordPieceTokenizer(vocabulary, strip_accents=False if keep_marks else None)
        if unspaced:
            runs = pre_tokenizers.Split(Regex(_UNSPACED_RUN), "isolated")
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([tokenizer.pre_tokenizer, runs])
        return tokenizer

    trained = build()
    characters = len(set(trained.normalize("".join(counts))))
    trained.train_from_iterator(
        sentences, _with_room(size, characters), limit_alphabet=sys.maxunicode, show_progress=False
    )
    # Only a tokenizer that is built from a vocabulary adds [CLS] and [SEP] for later users.
    tokenizer = build(trained.get_vocab())
    config: dict[str, object] = {"tokenizer_class": "BertTokenizer"}
    if keep_marks or unspaced:
        # BertTokenizer would take only the vocabulary from tokenizer.json, and use its own rules.
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        } | {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)}


def bpe_files(pairs: list[tuple[str, str]], size: int) -> dict[str, str]:
    """One vocabulary for both languages, so that names and numbers can be copied."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    # Translations come out normalised, and NFKC misspells these scripts: it turns full-width
    # punctuation into ASCII, and takes a Thai vowel apart.
    unspaced = script_share(count_characters(target for _, target in pairs), UNSPACED) > 0.01
    tokenizer.normalizer = normalizers.NFC() if unspaced else normalizers.NFKC()
    pieces = [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(pieces)
    tokenizer.decoder = decoders.Metaspace()
    lines = [line for pair in pairs for line in pair]
    trainer = trainers.BpeTrainer(
        vocab_size=_with_room(size, len(count_characters(lines))),
        special_tokens=["<pad>", "<s>", "</s>", "<unk>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator(lines, trainer)
    return {"tokenizer.json": tokenizer.to_str()}


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    content = path.read_bytes()
    try:
        return Tokenizer.from_buffer(content)
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def warn_of_unknown(
    rows: Iterable[list[int]], unknown: int, name: object, spelled: int = 0
) -> None:
    """`spelled` of the unknown tokens stand in the text as such."""
    missed, total = -spelled, 0
    for row in rows:
        missed, total = missed + row.count(unknown), total + len(row)
    if missed > 0.01 * total:
        warn(f"{missed / total:.0%} of the tokens of {name} have characters that the run never saw")
