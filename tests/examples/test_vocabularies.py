# ruff: noqa: RUF001 (other scripts' punctuation is the point)
import json
import unicodedata

import pytest
from common.vocabularies import bpe_files, wordpiece_files
from tokenizers import Tokenizer

pytestmark = pytest.mark.unsimulated
HANZI = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))
TEXTS = {
    "Chinese": HANZI + "，好！",
    "Japanese": "がっこうでパンをたべながら" * 10,
    "Korean": "".join(map(chr, range(0xAC00, 0xAC00 + 3000))).replace("", " ").strip(),
    "Thai": "น้ำที่ดื่มได้อยู่ที่นี่" * 10,
    "Hindi": "कुत्ता दौड़ता है",
    "Vietnamese": "con chó chạy rất nhanh",
}


@pytest.mark.parametrize("language", TEXTS)
def test_wordpiece_loses_no_letter_and_transformers_agrees(language, tmp_path):
    import transformers

    text = TEXTS[language]
    files = wordpiece_files([text], 4000)
    encoding = Tokenizer.from_str(files["tokenizer.json"]).encode(text)
    spelled = "".join(token.removeprefix("##") for token in encoding.tokens[1:-1])
    assert unicodedata.normalize("NFC", spelled) == text.replace(" ", "")
    for name, content in files.items():
        (tmp_path / name).write_text(content, "utf-8")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(text).input_ids == encoding.ids and theirs.mask_token_id == 4
    assert theirs(text, text).token_type_ids[-1] == 1


@pytest.mark.parametrize("language", TEXTS)
def test_bpe_gives_a_translation_back_as_it_is_spelled(language):
    text = TEXTS[language]
    tokenizer = Tokenizer.from_str(bpe_files([("a dog", text)], 100)["tokenizer.json"])
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


def test_thousands_of_characters_leave_room_for_words():
    pairs = [(HANZI, "dog")] + [("狗", "dog")] * 9
    tokenizer = Tokenizer.from_str(bpe_files(pairs, 100)["tokenizer.json"])
    assert tokenizer.encode("dog").tokens == ["▁dog"]


def test_english_keeps_the_usual_tokenizers():
    lines = ["The dog runs to the man."] * 50 + ["Café 北京"]
    files = wordpiece_files(lines, 100)
    assert json.loads(files["tokenizer_config.json"]) == {"tokenizer_class": "BertTokenizer"}
    assert Tokenizer.from_str(files["tokenizer.json"]).normalizer.normalize_str("Café") == "cafe"
    bpe = Tokenizer.from_str(bpe_files([*zip(lines, lines)], 100)["tokenizer.json"])
    assert bpe.normalizer.normalize_str("ﬁ") == "fi"
