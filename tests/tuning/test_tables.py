"""A saved table is used by later processes, and one that cannot be trusted is not."""

import json
import warnings
from types import SimpleNamespace

import pytest
import torch

import fastformer as ff
from fastformer.kernels import tuned
from fastformer.kernels.attention import tiles
from tests.harness.compare import randn
from tests.harness.launchers import triton_launches
from tests.harness.processes import ROOT, python

pytestmark = pytest.mark.gpu
CHOICES = {"add and norm, width 64, forward": (64, 4, 1, 8)}


def warps_of_the_norm():
    x = randn(3, 64)
    with triton_launches() as kernels:
        ff.functional.dropout_add_layer_norm(x, x, None, None)
    return kernels[0].num_warps


def test_a_later_process_uses_it_and_explain_says_so(cache):
    path = tuned.save(cache, 0, CHOICES)
    code = "from tests.tuning.test_tables import *\nx = randn(3, 64)\n"
    code += "steps = ff.explain(ff.functional.dropout_add_layer_norm, x, x, None, None)\n"
    code += "print(warps_of_the_norm(), steps)"
    out = python("-W", "error::UserWarning", "-c", code).stdout
    assert out.startswith("1 ") and f"tuned   by {path}" in out


def test_without_one_nothing_is_written_or_said(cache):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert warps_of_the_norm() == 4
    assert not [*cache.iterdir()] and not tuned.paths_in_use()


DAMAGE = {
    "half written": lambda text: text[: len(text) // 2],
    "empty": lambda text: b"",
    "another tile": lambda text: text.replace(b"   64,", b"   63,"),
    "no object": lambda text: b"[1]",
    "no text": lambda text: b"\x80" * 9,
}


@pytest.mark.parametrize("damage", [*DAMAGE, "stale", "renamed"])
def test_a_bad_one_is_ignored_with_one_warning(cache, monkeypatch, damage):
    path = tuned.save(cache, 0, CHOICES)
    if damage in DAMAGE:
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    else:
        monkeypatch.setattr(tuned, "REVISION", tuned.REVISION + 1)
    if damage == "renamed":
        path = path.rename(cache / tuned.file_name(tuned.identity(0)))
    with pytest.warns(UserWarning, match="python -m fastformer tune") as caught:
        assert [warps_of_the_norm(), warps_of_the_norm()] == [4, 4]
        assert not any(tuned.table(i).choices for i in range(torch.cuda.device_count()))
    assert len(caught) == 1 and path.name in str(caught[0].message)


def install(monkeypatch, torch_version, triton_version):
    """As a new process finds things after pip has installed these versions."""
    triton = SimpleNamespace(version=triton_version)
    monkeypatch.setattr(torch, "__version__", torch_version)
    monkeypatch.setattr(tuned, "metadata", SimpleNamespace(distributions=lambda name: [triton]))
    monkeypatch.setattr(tuned, "_tables", {})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("triton", ["3.6.0", "3.6.1"])
def test_one_outlives_a_patch_release(cache, monkeypatch, triton):
    install(monkeypatch, "2.11.0+cu130", "3.6.0")
    path = tuned.save(cache, 0, CHOICES)
    install(monkeypatch, "2.11.1+cu130", triton)
    assert tuned.table(0) == (CHOICES, path)
    assert tuned.save(cache, 0, {}) == path  # tuning again leaves no second file


@pytest.mark.parametrize(
    "versions",
    [
        ("2.12.0+cu130", "3.6.0"),
        ("2.11.0+cu130", "3.7.0"),
        ("2.11.0+cu128", "3.6.0"),
        ("2.11.0.dev20260101+cu130", "3.6.0"),
    ],
)
def test_one_outlives_no_other_upgrade(cache, monkeypatch, versions):
    install(monkeypatch, "2.11.0+cu130", "3.6.0")
    tuned.save(cache, 0, CHOICES)
    install(monkeypatch, *versions)
    with pytest.warns(UserWarning, match="tuned for other versions"):
        assert not tuned.table(0).choices


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["2.11.0+cu130", "2.11.1+cu130"])
def test_one_that_was_saved_with_its_patch_numbers_still_serves(cache, monkeypatch, version):
    """That is how fastformer saved them up to commit 945e79a."""
    exact = tuned.identity(0) | {"torch": "2.11.0+cu130", "triton": "3.6.0"}
    with monkeypatch.context() as earlier:
        earlier.setattr(tuned, "identity", lambda index: exact)
        path = tuned.save(cache, 0, CHOICES)
    install(monkeypatch, version, "3.6.0")
    assert path.name != tuned.file_name(tuned.identity(0))
    assert tuned.table(0) == (CHOICES, path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_one_that_an_editor_saved_again_still_serves(cache, encoding):
    path = tuned.save(cache, 0, CHOICES)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), encoding, newline="\r\n")
    assert tuned.table(0).choices == CHOICES


def test_a_shipped_one_hands_off_no_training_and_yields_to_the_users(cache, monkeypatch):
    monkeypatch.setattr(tuned, "SHIPPED", cache / "shipped")
    tuned.SHIPPED.mkdir()
    tuned.save(tuned.SHIPPED, 0, CHOICES | {"hand-off of lone LayerNorm, training": (0, 9)})
    assert tuned.table(0).choices == CHOICES
    tuned.save(cache, 0, {"activation, few rows": (64,)})
    assert tuned.table(0).choices == CHOICES | {"activation, few rows": (64,)}


def test_every_shipped_table_is_sound_and_current():
    for path in ROOT.glob("fastformer/kernels/tables/*.json"):
        made_for = json.loads(path.read_text())["made_for"]
        assert tuned.read(path.parent, made_for).path == path
        assert made_for["kernels"] == tuned.REVISION and "Simulated" not in made_for["gpu"]


def test_a_tuned_tile_serves_only_the_heads_that_it_was_checked_on():
    device, wide = torch.device("cuda", 0), tiles.Tile(64, 64, 4, 1)
    table = tiles.table_name(tiles.architecture(device), torch.half, False)
    with tuned.trying(0, {tiles.choice_name(table, (64, 48), "forward"): wide}):
        plans = [tiles.choose(device, torch.half, (64, dim), 20, False) for dim in (64, 40, 32)]
    assert [plan.forward == wide for plan in plans] == [True, True, False]
