import shutil
import sys
import unicodedata
from pathlib import Path
from unittest import mock

import pytest
import translate
from common.languages import join_pieces

from .scripts import command, run

pytestmark = pytest.mark.unsimulated


@pytest.fixture(scope="module")
def model(text):
    arguments = [
        "--epochs",
        "40",
        "--warmup",
        "20",
        "--learning-rate",
        "0.01",
        "--save-every",
        "999",
    ]
    run(
        translate,
        *command(translate, text, text / "model"),
        *arguments,
        "--dropout",
        "0",
        "--valid",
        text / "de",
        text / "en",
    )
    return text / "model"


def test_translations_stay_aligned_with_their_lines(model, capsys):
    lines = "\ufeffHund läuft\r\n\r\nein Mann\u2028rot Hund läuft\r\n \nschnell".encode()
    run(translate, "translate", model, "--max-length", "3", stdin=lines)
    out, err = capsys.readouterr()
    assert out == "dog runs\n\na man red dog runs\n\nfast\n" and "line 3 has 5 tokens" in err


def test_score_prints_its_signature(tmp_path, capsys):
    (tmp_path / "text").write_text("a dog runs very fast\n")
    run(translate, "score", tmp_path / "text", tmp_path / "text")
    out = capsys.readouterr().out
    assert "BLEU = 100.00" in out and "tok:13a" in out


@pytest.mark.parametrize(
    "content, message",
    [
        (b"one line\n", "has 1 lines and .* has 121"),
        ("x\nläuft".encode("latin-1"), "line 2: not UTF-8"),
        ("ein".encode("utf-16-le"), "as UTF-16 does"),
        (b"\n" * 121, "no training pair is left"),
    ],
)
def test_bad_files_are_named(text, tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(translate, "train", tmp_path / "bad", text / "en", "--out", tmp_path / "out")


@pytest.mark.parametrize(
    "line, tokenizer",
    [
        ("一只狗在草地上跑得很快。", "zh"),
        ("犬が芝生の上を走っている。", "char"),
        ("개가 잔디밭을 달린다.", "char"),
        ("สุนัขวิ่งบนสนามหญ้า", "char"),
        ("ឆ្កែរត់លឿន", "char"),
        ("Собака очень быстро бежит", "13a"),
        ("A dog runs through the streets of Beijing (北京)", "13a"),
    ],
)
def test_a_file_scores_100_against_itself(line, tokenizer, tmp_path, capsys):
    (tmp_path / "ours").write_text(line, "utf-8")
    (tmp_path / "theirs").write_text(unicodedata.normalize("NFD", line), "utf-8")
    run(translate, "score", tmp_path / "ours", tmp_path / "theirs")
    out = capsys.readouterr().out
    assert "BLEU = 100.00" in out and f"tok:{tokenizer}|" in out


def test_a_score_that_must_be_zero_is_explained(tmp_path, capsys):
    (tmp_path / "text").write_text("一只狗在跑", "utf-8")
    run(translate, "score", tmp_path / "text", tmp_path / "text", "--tokenize", "13a")
    out, err = capsys.readouterr()
    assert "BLEU = 0.00" in out and "no translation has four words" in err


def test_empty_lines_at_the_end_are_passed_over_unless_they_hide_a_missing_line(tmp_path):
    for name, content in {"clean": "a\nb\n", "loose": "c\nd\n\n \n", "short": "c\n\n\n"}.items():
        (tmp_path / name).write_text(content)
    pairs = translate.read_parallel(tmp_path / "clean", tmp_path / "loose")
    assert pairs == [("a", "c"), ("b", "d")]
    with pytest.raises(translate.UsageError, match=r"has 2 lines and .* has 3"):
        translate.read_parallel(tmp_path / "clean", tmp_path / "short")


def test_pieces_are_joined_as_their_script_is_written():
    assert join_pieces(["狗在跑。", " 人在走", "", "a  dog", "runs"]) == "狗在跑。人在走 a dog runs"


def test_unknown_characters_and_cut_translations_are_reported(model, capsys):
    generate = translate.EncoderDecoder.generate
    with mock.patch.object(
        translate.EncoderDecoder,
        "generate",
        lambda *a, **k: generate(*a, **k | {"max_new_tokens": 1}),
    ):
        run(translate, "translate", model, stdin="\nHund läuft 狗\n".encode())
    err = capsys.readouterr().err
    assert "25% of the tokens of the input" in err and "line 2, were cut off" in err


def test_another_models_tokenizer_is_refused(model, tmp_path):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    shutil.copy(Path(__file__).parent / "runs_32dc983/translate/tokenizer.json", tmp_path)
    with pytest.raises(SystemExit, match="belongs to another model"):
        run(translate, "translate", tmp_path, stdin=b"Hund")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_output_to_a_full_disk_is_an_error(model):
    with (
        open("/dev/full", "w") as full,
        mock.patch.object(sys, "stdout", full),
        pytest.raises(SystemExit, match="could not write the output: No space left"),
    ):
        run(translate, "translate", model, stdin=b"Hund")
