"""What tools that were made for English get wrong about other writing systems."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

import regex

# Contents of character classes, which both `regex` and `tokenizers` read.
HAN, KANA, HANGUL = r"\p{Han}", r"\p{Hiragana}\p{Katakana}", r"\p{Hangul}"
THAI_AND_LAO = r"\p{Thai}\p{Lao}"
UNSPACED = rf"{HAN}{KANA}{THAI_AND_LAO}\p{{Khmer}}\p{{Myanmar}}\p{{Tibetan}}"


def composed(text: str) -> str:
    """One spelling for an accented letter or a Korean syllable, whichever system saved it."""
    return unicodedata.normalize("NFC", text)


def count_characters(lines: Iterable[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(line)
    return counts


def _share(counts: Counter[str], chosen: Iterable[str]) -> float:
    letters = sum(n for c, n in counts.items() if unicodedata.category(c)[0] in "LM")
    return sum(counts[c] for c in chosen) / max(letters, 1)


def script_share(counts: Counter[str], scripts: str) -> float:
    """The share of a text's letters that belong to these scripts."""
    return _share(counts, regex.findall(f"[{scripts}]", "".join(counts)))


def needs_its_marks(counts: Counter[str]) -> bool:
    """Whether "accents" spell the text's words, as Thai's vowels and Japanese voicing marks do.

    English has them on about one letter in 10,000, and Russian or German on one in 100.
    """
    marked = (c for c in counts if regex.search(r"\p{Mn}", unicodedata.normalize("NFD", c)))
    return _share(counts, marked) > 0.005


def join_pieces(pieces: list[str]) -> str:
    """With spaces, except between characters of a script that has none."""
    seam = rf"(?<=[{UNSPACED}\u3000-\u303f\uff00-\uffef])\n(?=[{UNSPACED}])"
    text = "\n".join(" ".join(piece.split()) for piece in pieces if piece.strip())
    return regex.sub(seam, "", text).replace("\n", " ")
