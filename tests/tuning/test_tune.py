"""`python -m fastformer tune` and the comparison, on a clock whose times the tests decide."""

import json
import math
from contextlib import closing
from itertools import chain

import pytest
import torch

from fastformer.__main__ import main
from fastformer.diagnostics import demo, tuning
from fastformer.diagnostics.clock import Clock
from fastformer.diagnostics.tuning.session import Session
from fastformer.kernels import extension, layer_norm, tuned
from fastformer.ops import hand_offs
from tests.harness.compare import EVERYTHING, LOSS
from tests.harness.device import ON_GPU
from tests.harness.kernels import JOINT, fused, launches

FEW_ROWS = "activation, few rows"


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch):
    monkeypatch.setattr(tuning.os, "sched_getaffinity", lambda pid: {0})


def scripted(cost):
    """A clock on which a step takes `cost(choices)`, and each measurement one second."""

    class Scripted(Clock):
        elapsed = 0

        def now(self):
            return self.elapsed

        def gpu_seconds(self, step):
            self.elapsed += 1
            self.result = step()
            return cost(tuned.table(0).choices, self)

        wall_seconds = gpu_seconds

    return Scripted


def tune(only, cost, seconds=1000):
    code = main(
        ["tune", "--tokens", "8", "--only", only, "--seconds", str(seconds)], scripted(cost)
    )
    return code, tuned.table(0).choices


def favouring(*winners):
    def cost(choices, clock):
        return min([1.0] + [0.5 + 0.1 * i for i, w in enumerate(winners) if w in choices.values()])

    return cost


@pytest.mark.gpu
@pytest.mark.parametrize(
    "only, winner, kernel",
    [
        ("dim 64, length 48, joint", (32, 32, 2, 1), JOINT),
        ("dense mask, dim 64, length 48, query", (16, 16, 2, 1), "attention_backward_query"),
        ("width 384, backward", (128, 8, 4, 4), "add_norm_backward"),
        (FEW_ROWS, (64,), "bias_activation_backward"),
    ],
)
def test_the_winner_is_checked_reported_and_saved(cache, capsys, monkeypatch, only, winner, kernel):
    monkeypatch.setattr(tuning.rows, "processors", lambda device: 2)  # for a smaller check
    with launches() as counts:
        code, choices = tune(only, favouring(winner), seconds=4 if "dim" in only else 3)
    assert code == 0 and [*choices.values()] == [winner] and counts[kernel]
    out = capsys.readouterr()
    assert "2.00x" in out.out and str(tuned.table(0).path) in out.out and "Tuning" in out.err


@pytest.mark.gpu
def test_a_fast_wrong_candidate_loses_to_the_next(cache, capsys, monkeypatch):
    right = extension.bias_activation

    def broken(y, *args, **options):
        right(y, *args, **options)
        if tuned.choice(0, FEW_ROWS) == (64,) and y is not None:
            y[-1] = 0

    monkeypatch.setattr(extension, "bias_activation", broken)
    assert tune(FEW_ROWS, favouring((64,), (16,)))[1] == {FEW_ROWS: (16,)}
    assert "faster but WRONG: 64 rows" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_narrow_win_or_a_lucky_one_keeps_the_default(cache):
    assert tune(FEW_ROWS, lambda choices, _: 0.99 ** (choices[FEW_ROWS] != (32,)))[1][FEW_ROWS] == (
        32,
    )
    assert tune(FEW_ROWS, lambda _, clock: 0.5 if clock.elapsed == 2 else 1)[1][FEW_ROWS] == (32,)


@pytest.mark.gpu
def test_a_candidate_that_does_not_fit_is_passed_over(cache):
    from triton.runtime.errors import OutOfResources

    def cost(choices, clock):
        if choices[FEW_ROWS] == (64,):
            raise OutOfResources(2, 1, "shared memory")
        return favouring((128,))(choices, clock)

    assert tune(FEW_ROWS, cost)[1] == {FEW_ROWS: (128,)}


@pytest.mark.gpu
def test_the_budget_ends_a_run_and_earlier_choices_stay(cache, capsys):
    earlier = {layer_norm.choice_name(768, True): (256, 2, 2, 4), FEW_ROWS: (256,)}
    tuned.save(cache, 0, earlier)
    clocks = []

    def cost(choices, clock):
        clocks.append(clock)
        return favouring((256,))(choices, clock)

    assert tune("activation", cost, seconds=1)[1] == earlier
    assert len(clocks) == 4 and "1 were left as they were" in capsys.readouterr().out


@pytest.mark.gpu
def test_an_interruption_keeps_what_was_decided(cache, monkeypatch):
    monkeypatch.setattr(extension, "MANY_ROWS", 16)

    def cost(choices, clock):
        if FEW_ROWS in choices and len(choices) > 1:
            raise KeyboardInterrupt
        return 1

    assert tune("activation", cost) == (130, {FEW_ROWS: (32,)})


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["lone LayerNorm", "unmasked attention, dim 64"])
def test_a_hand_off_ends_where_torch_stops_winning(cache, monkeypatch, case):
    norm = case == hand_offs.LAYER_NORM
    monkeypatch.setattr(torch.backends.cuda, "flash_sdp_enabled", lambda: True)
    ladders = tuning.ladders.for_layer_norm() if norm else tuning.ladders.for_attention(64)
    sizes = [1024, 2048, 4096, 8192] if norm else [32, 24, 16, 8]
    monkeypatch.setattr(tuning, "experiments", lambda _: [x._replace(sizes=sizes) for x in ladders])
    torchs_times = iter([0.5] * 4 + [1.1] * 2 + [0.99] * 2)  # in inference, and then in training

    def cost(choices, clock):
        return next(torchs_times) if (0, 2**62) in choices.values() else 1.0

    assert tune(case, cost)[1] == {
        hand_offs.choice_name(case, False): (0, 2048) if norm else (24, 2**62),
        hand_offs.choice_name(case, True): (),
    }


@pytest.mark.gpu
def test_each_attention_contest_times_and_checks_the_row_that_it_names():
    tiles, device = tuning.attention.tiles, torch.device("cuda", 0)
    for contest in chain(*tuning.attention.contests(device)):
        row, kernel = contest.workload.args[0], contest.name.rpartition(" ")[2]
        with tuned.trying(0, {contest.name: (1, 2, 3, 4)}):
            for length in (3 * int(row.lengths(2).sum()) // 4, int(row.lengths(2).max())):
                plan = tiles.choose(device, row.dtype, (row.dim,) * 2, length, row.dense)
                assert getattr(plan, kernel) == (1, 2, 3, 4), contest.name


@pytest.mark.gpu
def test_workers_compile_what_the_timing_needs_and_name_what_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    clock = Clock(torch.device("cuda", 0))
    contest = tuning.attention.contests(clock.device)[0][0]
    trials = [{contest.name: tile} for tile in ((16, 64, 1, 2), (17, 16, 1, 1))]
    with closing(Session(clock, 96, {}, workers=1)) as session:
        assert session.compile_ahead(trials, contest.workload, clock.now() + 1000) == [True, False]
        made = [*tmp_path.glob("*/*.ptx")]
        with session.trying(trials[0]), fused("attention_forward"):
            contest.workload(session.tokens)()
    assert len(made) == 1 and [*tmp_path.glob("*/*.ptx")] == made


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dim, dtype", [(32, torch.bfloat16), (128, torch.bfloat16), (64, torch.float32)]
)
def test_the_check_of_a_tile_passes_the_default_and_sees_another_mask(dim, dtype, monkeypatch):
    row, factors = tuning.attention.Row(dim, 40, dtype, False), tuning.attention._dropout_factors
    assert tuning.attention._is_right(row)
    monkeypatch.setattr(tuning.attention, "_dropout_factors", lambda *a: factors(*a).roll(1, -1))
    assert not tuning.attention._is_right(row)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("tune --seconds nan", "above 0 and finite"),
        ("tune --only nonsense", "activation, few rows" if ON_GPU else "need an NVIDIA GPU"),
        ("tune --output /dev/null/tables", "Not a directory" if ON_GPU else "need an NVIDIA GPU"),
        ("--json x tune", "belong to the timing"),
        ("--json /dev/null/x.json", "Not a directory"),
        ("--sizes 2 8 129 1", "2 heads divide"),
        ("--sizes 2 8 0 1", "above 0"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(cache, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split(), scripted(None))
    assert message in capsys.readouterr().err and not [*cache.iterdir()]


@pytest.mark.gpu
def test_the_comparison_runs_both_sides_and_saves_what_it_prints(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("fastformer.__main__._check", lambda device: True)  # it has its own test
    arguments = ["--sizes", "2", "8", "64", "1", "--json", str(tmp_path / "gpu.json")]
    with launches() as counts:
        assert main(arguments, scripted(lambda _, clock: 1 / clock.elapsed)) == 0
    saved, out = json.loads((tmp_path / "gpu.json").read_text()), capsys.readouterr().out
    assert saved["kernels"][0] == {"name": "attention, padded", "stock_ms": 1000, "ms": 500}
    assert len(saved["kernels"]) == len(saved["steps"]) == 4 and saved["sizes"]["width"] == 64
    assert "2.00x" in out and out.count("ms per step") == 4 and counts[LOSS[0]]


@pytest.mark.parametrize("correct", [True, False])
def test_the_check_alone_times_nothing(capsys, monkeypatch, correct):
    monkeypatch.setattr("fastformer.__main__._check", lambda device: correct)
    assert main(["--check-only"]) == (0 if correct else 1)
    out = capsys.readouterr().out
    assert "CUDA extension" in out and " ms" not in out


@pytest.mark.gpu
def test_the_real_clock_and_the_training_check_run_on_the_device():
    clock = Clock(torch.device("cuda", 0))
    with fused(*EVERYTHING):
        assert demo.check_training(clock.device, 2).ok
    calls = []
    for measure in (clock.gpu_seconds, clock.wall_seconds):
        assert 0 <= measure(lambda: calls.append(torch.ones(8, device="cuda"))) < math.inf
    assert len(calls) >= 14
