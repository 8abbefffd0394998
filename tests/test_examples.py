import io
import random
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch

from tests.harness.processes import ROOT, torchrun

sys.path.insert(0, str(ROOT / "examples"))
import pretrain_bert
import training
import translate

pytestmark = pytest.mark.unsimulated
WORDS = {"ein": "a", "Hund": "dog", "läuft": "runs", "schnell": "fast", "Mann": "man", "rot": "red"}
TINY = [
    "--layers",
    "1",
    "--width",
    "32",
    "--heads",
    "2",
    "--save-every",
    "4",
    "--precision",
    "fp32",
]


def run(module, *arguments, stdin=b""):
    with mock.patch.multiple(
        sys, argv=["example", *map(str, arguments)], stdin=io.TextIOWrapper(io.BytesIO(stdin))
    ):
        args = module.parse()
        training.main(lambda: args.run(args) if module is translate else module.pretrain(args))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("text"), random.Random(0)
    sentences = [rng.sample([*WORDS], rng.randint(1, 3)) for _ in range(120)]
    (folder / "de").write_text("".join(" ".join(s) + "\n" for s in sentences) + "\n", "utf-8")
    (folder / "en").write_text(
        "".join(" ".join(map(WORDS.get, s)) + "\n" for s in sentences) + "x\n"
    )
    lines = [
        ". ".join(" ".join(s) for s in sentences[i : i + 4]) + ".\n\n" for i in range(0, 120, 4)
    ]
    (folder / "prose").write_text("".join(lines), "utf-8")
    return folder


def command(module, text, out):
    if module is translate:
        return [
            "train",
            text / "de",
            text / "en",
            "--out",
            out,
            "--epochs",
            "2",
            "--batch-tokens",
            "80",
            *TINY,
        ]
    sizes = ["--steps", "9", "--batch", "4", "--held-out-batches", "1"]
    return [text / "prose", "--held-out", text / "prose", "--out", out, *sizes, *TINY]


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


@pytest.mark.parametrize("module", [translate, pretrain_bert], ids=["translate", "pretrain_bert"])
def test_an_interrupted_run_resumes_to_the_same_weights(module, text, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    schedule = module.set_learning_rate

    def interrupted(optimizer, peak, step, *rest):
        if step == 6:
            raise KeyboardInterrupt
        schedule(optimizer, peak, step, *rest)

    with (
        mock.patch.object(module, "set_learning_rate", interrupted),
        pytest.raises(SystemExit, match="interrupted"),
    ):
        run(module, *command(module, text, parts))
    for extra, message in (
        ([], "pass --resume"),
        (["--resume", "--width", "16"], "began with --width 32"),
    ):
        with pytest.raises(SystemExit, match=message):
            run(module, *command(module, text, parts), *extra)
    run(module, *command(module, text, parts), "--resume")
    # WordPiece training breaks ties at random, so the two runs share one tokenizer.
    whole.mkdir()
    (whole / "tokenizer.json").write_bytes((parts / "tokenizer.json").read_bytes())
    with mock.patch.object(pretrain_bert, "write_tokenizer"):
        run(module, *command(module, text, whole))
    weights = [
        safetensors.torch.load_file(folder / "model.safetensors") for folder in (parts, whole)
    ]
    torch.testing.assert_close(*weights)


def test_masking_follows_the_80_10_10_rule():
    ids = torch.randint(1000, (400, 500))
    masked, labels = pretrain_bert.mask_tokens(ids, 1000, torch.Generator().manual_seed(0))
    chosen = labels != -100
    assert torch.equal(masked[~chosen], ids[~chosen]) and (ids[chosen] > pretrain_bert.MASK).all()
    shares = [
        chosen[ids > pretrain_bert.MASK],
        masked[chosen] == pretrain_bert.MASK,
        (masked == ids)[chosen],
    ]
    assert [round(share.float().mean().item(), 2) for share in shares] == [0.15, 0.8, 0.1]


def test_a_pair_is_labelled_0_only_if_it_is_contiguous():
    documents = [[[100 * d + 2 * s, 100 * d + 2 * s + 1] for s in range(5)] for d in range(3)]
    places, rng = [(d, cut) for d in range(3) for cut in range(1, 5)], random.Random(0)
    pairs = [pretrain_bert.draw_pair(documents, places, 5, rng) for _ in range(200)]
    assert all((b[0] == a[-1] + 1) == (label == 0) and len(a + b) <= 5 for a, b, label in pairs)
    assert 70 < sum(label for _, _, label in pairs) < 130


@pytest.mark.offline
@pytest.mark.parametrize("module", [translate, pretrain_bert], ids=["translate", "pretrain_bert"])
def test_under_torchrun(module, text, tmp_path):
    torchrun(module.__file__, *command(module, text, tmp_path))
    assert (tmp_path / "model.safetensors").exists()
    if module is pretrain_bert:
        import transformers

        fill = transformers.pipeline("fill-mask", str(tmp_path))
        assert len(fill("ein [MASK] läuft")) == 5 and (tmp_path / "loss.png").exists()
