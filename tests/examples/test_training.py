"""The loop: on a GPU, on several ranks, and across an interruption."""

import shutil

import pretrain_bert
import pytest
import torch
import translate

from tests.harness.processes import torchrun

from .scripts import (
    assert_same_training,
    before_step,
    both_scripts,
    command,
    run,
    run_until,
    weights,
)


@pytest.mark.unsimulated
@both_scripts
def test_an_interrupted_run_resumes_to_the_same_weights(module, text, tmp_path, capsys):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    # A copy, because WordPiece training breaks ties at random: two runs have two tokenizers.
    with before_step(6, lambda: shutil.copytree(whole, parts)):
        run(module, *command(module, text, whole))
    for extra, message in (
        ([], "pass --resume"),
        (["--resume", "--width", "16"], "began with --width 32"),
    ):
        with pytest.raises(SystemExit, match=message):
            run(module, *command(module, text, parts), *extra)
    run_until(7, module, *command(module, text, parts), "--resume")
    run(module, *command(module, text, parts), "--resume")
    torch.testing.assert_close(weights(parts), weights(whole))
    assert "warning" not in capsys.readouterr().err


@pytest.mark.offline
@pytest.mark.unsimulated
@both_scripts
def test_under_torchrun(module, text, tmp_path):
    torchrun(module.__file__, *command(module, text, tmp_path))
    assert (tmp_path / "model.safetensors").exists()
    if module is pretrain_bert:
        import transformers

        fill = transformers.pipeline("fill-mask", str(tmp_path))
        assert len(fill("ein [MASK] läuft")) == 5 and (tmp_path / "loss.png").exists()


@pytest.mark.gpu
@both_scripts
def test_training_replays_graphs(module, tmp_path, monkeypatch):
    for name, content in {"de": "a b\n" * 3, "en": "c\n" * 3, "prose": "a a. b b.\n"}.items():
        (tmp_path / name).write_text(content)
    sizes = "--width 16 --heads 1 --dropout 0 " + (
        "--feed-forward 16 --epochs 1 --batch-tokens 2"
        if module is translate
        else "--steps 3 --batch 1 --max-length 7"
    )
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    run(module, *command(module, tmp_path, tmp_path / "graphs"), *sizes.split())
    # One forward graph and one backward graph, each replayed in all three steps.
    assert len(replays) == 6 and len(set(replays)) == 2

    if module is pretrain_bert:  # its tokenizer's ties are broken at random
        files = {"tokenizer.json": (tmp_path / "graphs/tokenizer.json").read_text()}
        monkeypatch.setattr(module, "wordpiece_files", lambda *_: files)
    run(module, *command(module, tmp_path, tmp_path / "eager"), *sizes.split(), "--no-graphs")
    assert len(replays) == 6
    assert_same_training(weights(tmp_path / "graphs"), weights(tmp_path / "eager"))
