"""The comparison with an earlier commit stands up to noise, and says why when it cannot run."""

import itertools
import shutil
import subprocess

import pytest

from benchmarks.baseline import pairing, trees
from benchmarks.baseline.pairing import Pair

pytestmark = [pytest.mark.offline, pytest.mark.unsimulated]


def test_each_goes_first_in_turn_and_keeps_its_own_times():
    clock = itertools.count(1)
    pairs = pairing.take_turns(lambda: next(clock), lambda: -next(clock), 3)
    assert pairs == [Pair(1, -2), Pair(4, -3), Pair(5, -6)]


def test_slow_spells_and_bursts_leave_the_ratio_as_it_is():
    spells = [Pair(8 * slowdown, 10 * slowdown) for slowdown in (1, 1, 2, 4, 2)]
    bursts = [Pair(80, 10), Pair(40, 10)]
    assert pairing.ratio([spells + bursts]) == (0.8, 0.8, 0.8)


def test_an_odd_process_shows_in_the_spread_alone():
    runs = [[Pair(ours, 10)] * 3 for ours in (8, 9, 8)]
    assert pairing.ratio(runs) == (0.8, 0.8, 0.9)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_missing_history_has_a_reason(tmp_path, monkeypatch):
    assert trees.missing("HEAD", tmp_path) == "this copy has no git history"
    author = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], [*author, "commit", "--allow-empty", "-m", "First"]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True)
    assert trees.missing("HEAD", tmp_path) is None
    assert "lacks commit 945e79a" in trees.missing("945e79a", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert trees.missing("HEAD", tmp_path) == "git is not installed"
