"""Splitting plain text into documents, and those into sentences.

Saved runs hold a checksum of the result, so any change here needs a new state version.
"""

import re

import regex

from .languages import THAI_AND_LAO, composed

BREAKS = ("heading", "rule", "blank")
_HEADING = regex.compile(r"=[= ]*+[^= ].*=")
# Punctuation or symbols alone: ===== and ----- as well as * * *, -=-=- and box drawing.
_RULE = regex.compile(r"(?:[\p{P}\p{S}\u30fc] ?){3,}")
_CLOSERS = r"\p{Pe}\u201d\u2019"
_SENTENCE_END = regex.compile(
    r"(?<=[.!?]) "
    # Other scripts' full stops need no space after them, and keep their closing quotes.
    rf"|(?<=[^\P{{Sentence_Terminal}}.!?\uff0e][{_CLOSERS}]*|[\u0f0d\uff0e](?!\d))"
    rf"(?![\p{{Sentence_Terminal}}{_CLOSERS}]) ?"
    # These have no full stop. They put spaces between sentences, and none between words.
    rf"|(?<=[{THAI_AND_LAO}]) (?=[{THAI_AND_LAO}])"
)


def _kind(line: str) -> str:
    if not line:
        return "blank"
    if _RULE.fullmatch(line):
        return "rule"
    return "heading" if _HEADING.fullmatch(line) else "text"


def _usual_breaks(kinds: list[str]) -> tuple[str, ...]:
    """Headings alone divide a text that is laid out by them, but not one that merely has one."""
    content = [kind for kind in kinds if kind in ("heading", "text")]
    return ("heading",) if content[:1] == ["heading"] and content.count("heading") > 1 else BREAKS


def split_documents(lines: list[str], document_break: str = "auto") -> list[list[str]]:
    # Files that were joined keep their byte-order marks, and WikiText spells [UNK] its own way.
    lines = [composed(line).lstrip("\ufeff ").replace("<unk>", "[UNK]") for line in lines]
    kinds = [_kind(line) for line in lines]
    breaks = _usual_breaks(kinds) if document_break == "auto" else (document_break,)
    documents: list[list[str]] = [[]]
    for line, kind in zip(lines, kinds):
        if kind in breaks:
            documents.append([])
        elif kind == "text":
            documents[-1] += filter(None, _SENTENCE_END.split(line))
    return [document for document in documents if document]


def split_documents_of_version_1(lines: list[str]) -> list[list[str]]:
    """For runs whose state has that version. They must go on with the data that they began with."""
    lines = [line.replace("<unk>", "[UNK]") for line in lines]
    headings = [bool(re.fullmatch(r"=.*=", line)) for line in lines]
    documents: list[list[str]] = [[]]
    for line, starts in zip(lines, headings if any(headings) else [not line for line in lines]):
        if starts:
            documents.append([])
        elif line:
            documents[-1] += re.split(r"(?<=[.!?]) |(?<=[\u3002\uff01\uff1f])(?=.)", line)
    return [document for document in documents if document]
