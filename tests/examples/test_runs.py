"""A run's folder: other people's files, other jobs, crashes, damage and changed settings."""

import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import pretrain_bert
import pytest
import safetensors.torch
import torch
import translate
from common import state

from .runs_32dc983.make import COMMANDS
from .scripts import (
    assert_same_training,
    before_step,
    both_scripts,
    command,
    contents,
    run,
    run_until,
    weights,
)

pytestmark = pytest.mark.unsimulated
STATE = "training.safetensors"


@pytest.fixture(scope="module")
def stopped_once(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    run_until(5, translate, *command(translate, text, folder))
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A translation run with a checkpoint at step 4."""
    return shutil.copytree(stopped_once, tmp_path / "stopped")


def resume(text, folder, *extra):
    run(translate, *command(translate, text, folder), "--resume", *extra)


@both_scripts
@pytest.mark.parametrize("commit, warnings", [("32dc983", 1), ("945e79a", 0)])
def test_a_run_of_the_released_scripts_resumes(module, commit, warnings, tmp_path, capsys):
    name, saved = module.__name__, Path(__file__).with_name(f"runs_{commit}")
    shutil.copytree(saved / name, tmp_path, dirs_exist_ok=True)
    arguments = [*COMMANDS[name], "--out", tmp_path, "--resume"]
    if module is pretrain_bert:  # twice, since it must keep its old documents after a new save
        run_until(5, module, *arguments)
    run(module, *arguments)
    assert capsys.readouterr().err.count("no record of --learning-rate") == warnings
    expected = safetensors.torch.load_file(saved / f"{name}.finished.safetensors")
    assert_same_training(weights(tmp_path), expected)


@both_scripts
@pytest.mark.parametrize("extra", [[], ["--resume"]])
@pytest.mark.parametrize(
    "name",
    [
        "tokenizer.json",
        "config.json",
        "vocab.txt",
        "pytorch_model.bin",
        "model-00001-of-00002.safetensors",
    ],
)
def test_another_models_files_are_left_alone(module, extra, name, text, tmp_path):
    (tmp_path / name).write_text("theirs")
    with pytest.raises(SystemExit, match=f"already holds {name}"):
        run(module, *command(module, text, tmp_path), *extra)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == "theirs"


def test_the_other_scripts_run_is_left_alone(text, stopped):
    before = contents(stopped)
    with pytest.raises(SystemExit, match="a run of another script"):
        run(pretrain_bert, *command(pretrain_bert, text, stopped), "--resume")
    assert contents(stopped) == before


def test_there_must_be_a_run_to_resume(text, tmp_path):
    with pytest.raises(SystemExit, match="no run to resume"):
        resume(text, tmp_path / "typo")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("step", [0, 5])
def test_a_second_job_is_refused(step, text, tmp_path):
    def second_job():
        for extra in ([], ["--resume"]):
            with pytest.raises(SystemExit, match="another job is using"):
                run(translate, *command(translate, text, tmp_path), *extra)

    (tmp_path / "log.txt").write_text("a file that is no part of a model")
    with before_step(step, action := mock.Mock(side_effect=second_job)):
        run(translate, *command(translate, text, tmp_path))
    assert action.call_count == 1 and weights(tmp_path)


def test_a_kill_at_any_write_can_be_resumed(text, tmp_path):
    """A copy of the folder from just before each rename is what a kill there would leave."""
    whole, kills, replace = tmp_path / "whole", [], Path.replace

    def copy_and_replace(path, target):
        kills.append(shutil.copytree(whole, tmp_path / str(len(kills))))
        return replace(path, target)

    with mock.patch.object(Path, "replace", copy_and_replace):
        run(translate, *command(translate, text, whole), "--epochs", "1", "--save-every", "3")
    assert len(kills) >= 8
    for folder in kills:
        resume(text, folder, "--epochs", "1")
        torch.testing.assert_close(weights(folder), weights(whole))
        assert contents(folder).keys() == contents(whole).keys()


def test_a_released_run_that_died_in_its_first_save_starts_again(tmp_path):
    shutil.copytree(
        Path(__file__).with_name("runs_32dc983") / "translate", tmp_path, dirs_exist_ok=True
    )
    (tmp_path / STATE).rename(tmp_path / f"{STATE}.partial")
    run(translate, *COMMANDS["translate"], "--out", tmp_path, "--resume")
    record = state.read_record(tmp_path / STATE)
    assert record.version == 2 and record.step > 2  # a new run, and past the abandoned one


def test_a_start_that_failed_can_be_put_right(text, tmp_path):
    with pytest.raises(SystemExit, match="error: "):
        run(translate, *command(translate, text, tmp_path), "--heads", "5")
    run(translate, *command(translate, text, tmp_path))
    assert state.read_record(tmp_path / STATE).settings["--heads"] == 2


@pytest.mark.parametrize(
    "name, damage, message",
    [
        (STATE, lambda data: b"", "is damaged"),
        (STATE, lambda data: data[:100], "is damaged"),
        (STATE, lambda data: data[:-100], "is damaged"),
        (STATE, lambda data: data[:-100] + bytes(100), "do not match their checksum"),
        (STATE, lambda data: safetensors.torch.save({"x": torch.ones(1)}), "not a training state"),
        (STATE, lambda data: data.replace(b'version\\": 2', b'version\\": 9'), "a newer version"),
        ("tokenizer.json", lambda data: data[:100], "not the one that the run began with"),
    ],
)
def test_damage_is_named(name, damage, message, text, stopped):
    (stopped / name).write_bytes(damage((stopped / name).read_bytes()))
    before = contents(stopped)
    with pytest.raises(SystemExit, match=f"{name} .*{message}"):
        resume(text, stopped)
    assert contents(stopped) == before


@pytest.mark.parametrize(
    "target, error, message",
    [
        ("os.fsync", OSError(errno.ENOSPC, "No space left"), f"{STATE}: No space left"),
        ("pathlib.Path.replace", OSError(errno.EROFS, "Read-only"), f"{STATE}: Read-only"),
        ("safetensors.torch.save_file", safetensors.SafetensorError("quota"), "the model .*quota"),
    ],
)
def test_a_failed_write_loses_nothing(target, error, message, text, stopped):
    before = contents(stopped)
    with mock.patch(target, side_effect=error), pytest.raises(SystemExit, match=message):
        resume(text, stopped)
    after = contents(stopped)
    assert after.keys() == before.keys()
    assert after["model.safetensors"] == before["model.safetensors"]
    resume(text, stopped)
    assert contents(stopped)["model.safetensors"] != before["model.safetensors"]


def test_weights_that_are_not_finite_are_never_saved(text, stopped):
    before = contents(stopped)
    with pytest.raises(SystemExit, match="not finite at step 8: lower --learning-rate"):
        resume(text, stopped, "--learning-rate", "1e30")
    assert contents(stopped) == before


def test_changed_settings_get_a_warning_and_take_effect(text, stopped, capsys):
    before = weights(stopped)
    changes = "--learning-rate 0 --epochs 3 --warmup 1 --dropout 0.2 --label-smoothing 0"
    resume(text, stopped, *changes.split(), "--valid", text / "de", text / "en")
    err = capsys.readouterr().err
    assert "warning: the run had --learning-rate 0.002, and goes on with 0.0" in err
    assert all(f"the run had {flag} " in err for flag in [*changes.split()[::2], "--valid"])
    torch.testing.assert_close(weights(stopped), before)


def test_other_training_text_is_refused(text, stopped):
    _, source, target, *rest = command(translate, text, stopped)
    with pytest.raises(SystemExit, match="began with other training text"):
        run(translate, "train", target, source, *rest, "--resume")


@pytest.mark.parametrize("option", ["--learning-rate=nan", "--dropout=10", "--warmup=-1"])
def test_absurd_numbers_are_refused(option, text, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run(translate, *command(translate, text, tmp_path), option)
    assert f"{option.split('=')[0]}: must be" in capsys.readouterr().err
