# ruff: noqa: RUF001 (other scripts' punctuation is the point)
import unicodedata

import pytest
from common.documents import split_documents

pytestmark = pytest.mark.unsimulated
DOCUMENTS = [[f"Number {n}.", "It ends."] for n in range(100)]
LINES = [line for document in DOCUMENTS for line in (" ".join(document), "")]
RULES = ["=====", "= = = =", "-----", "* * *", "____", "~~~", "###", "-=-=-", "────", "＝＝＝"]


@pytest.mark.parametrize("at", [0, 100])
@pytest.mark.parametrize("stray", [*RULES, "= Title =", "== Notes ==", "\ufeff= Title ="])
def test_one_stray_line_changes_no_document(stray, at):
    assert split_documents([*LINES[:at], stray, *LINES[at:]]) == DOCUMENTS


@pytest.mark.parametrize("rule", RULES)
def test_rules_divide_documents(rule):
    assert split_documents([line or rule for line in LINES]) == DOCUMENTS


@pytest.mark.parametrize(
    "document_break, expected",
    [
        ("auto", ["abc", "d"]),
        ("heading", ["abc", "d"]),
        ("blank", ["a", "bcd"]),
        ("rule", ["ab", "cd"]),
    ],
)
def test_what_starts_a_document(document_break, expected):
    lines = ["", "= One =", "a", "", "b", "=====", "c", "= = Two = =", "d"]
    assert ["".join(document) for document in split_documents(lines, document_break)] == expected


@pytest.mark.parametrize(
    "line",
    [
        "It is 3.5 m long. |Is it? |Yes!",
        "他说：“狗很快。”|真的吗？！|是的。",
        "「走れ。」|犬が走る｡|値は３．５だ．|終わり",
        "개가 달린다. |사람이 걷는다.",
        "สุนัขวิ่ง |คนเดิน 5 กิโลเมตร",
        "कुत्ता दौड़ता है। |आदमी चलता है।",
        "هل يركض الكلب؟ |نعم",
        "ឆ្កែរត់។ |មនុស្សដើរ។",
    ],
)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_sentences_end_as_their_script_ends_them(line, form):
    written = unicodedata.normalize(form, line.replace("|", ""))
    assert split_documents([written]) == [[part.strip() for part in line.split("|")]]
