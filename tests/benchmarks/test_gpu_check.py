"""A stage ends by its deadline and leaves an archive, whatever its commands do."""

import fcntl
import json
import signal
import subprocess
import sys
import tarfile
import time
from itertools import accumulate

import pytest

from benchmarks.gpu_check import __main__ as command_line
from benchmarks.gpu_check import stages
from benchmarks.gpu_check.deadline import Outcome
from benchmarks.gpu_check.running import Check, Folders, Stage, Step
from tests.harness.processes import ROOT

pytestmark = [pytest.mark.offline, pytest.mark.unsimulated]
SECOND = 1 / 60  # in minutes


def shell(name, script, **options):
    return Step(name, ["sh", "-c", script], **options)


BUILD = shell("build", "echo compiled")


@pytest.fixture
def folders(tmp_path):
    folders = Folders(*(tmp_path / name for name in Folders._fields))
    folders.results.mkdir()
    return folders


def archive_of(folders, stage):
    """The text of each file, by its name within the stage's folder."""
    with tarfile.open(folders.archives / f"{stage}.tar.gz") as archive:
        return {
            member.name.removeprefix(f"{stage}/"): archive.extractfile(member).read().decode()
            for member in archive
        }


def summary_of(folders, stage):
    summary = json.loads(archive_of(folders, stage)["summary.json"])
    return {name: step["outcome"] for name, step in summary.items()}


def log_lines(folders, stage):
    return archive_of(folders, stage)[f"{stage}.log"].splitlines()


def test_the_archive_holds_the_log_and_what_the_stage_saved(folders):
    (folders.results / "earlier.json").write_text("{}")
    steps = [
        shell(
            "timing",
            f"echo 1 > {folders.results}/gpu.json; echo $NOTE >&2",
            variables={"NOTE": "hi"},
        ),
        shell("tuning", f"mkdir {folders.tables}; echo 2 > {folders.tables}/gpu.json"),
    ]
    assert Check(BUILD, folders).run([Stage("one", 1, steps)], 1) == {"one": Outcome.PASSED}
    files = archive_of(folders, "one")
    assert files.keys() == {"one.log", "summary.json", "results/gpu.json", "tables/gpu.json"}
    assert (files["results/gpu.json"], files["tables/gpu.json"]) == ("1\n", "2\n")
    assert {"compiled", "hi"} <= {*log_lines(folders, "one")}
    assert [path.name for path in folders.archives.iterdir()] == ["one.tar.gz"]


def test_the_deadline_ends_processes_that_ignore_an_interrupt(folders, tmp_path):
    lock = tmp_path / "lock"  # which the step's child holds for as long as it lives
    child = f"flock {lock} sh -c 'echo 1 > {folders.results}/gpu.json; sleep 100'"
    steps = [shell("stuck", f"trap '' INT TERM; {child} & wait"), shell("later", "true")]
    start = time.monotonic()
    assert Check(BUILD, folders).run([Stage("one", 3 * SECOND, steps)], 9) == {"one": "stopped"}
    assert summary_of(folders, "one") == {
        "build": "passed",
        "stuck": "stopped",
        "later": "not started",
    }
    assert archive_of(folders, "one")["results/gpu.json"] == "1\n"
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
    assert 3 <= time.monotonic() - start < 30


def test_a_step_is_interrupted_first_and_leaves_time_beyond_its_share(folders):
    polite = "trap 'echo last words; exit' INT; while true; do sleep 0.1; done"
    steps = [shell("compiling", polite, share=0.1, optional=True), shell("timing", "true")]
    assert Check(BUILD, folders).run([Stage("one", 30 * SECOND, steps)], 9) == {"one": "passed"}
    assert summary_of(folders, "one")["compiling"] == "stopped"
    assert "last words" in log_lines(folders, "one")


def test_the_whole_check_has_a_deadline_too(folders):
    chosen = [Stage("one", 9, [shell("slow", "exec sleep 100")]), Stage("two", 9, [])]
    assert Check(BUILD, folders).run(chosen, 2 * SECOND) == {"one": "stopped", "two": "not started"}


@pytest.mark.parametrize("command", [["false"], ["./no-such-sanitizer"]])
def test_a_failure_is_reported_and_the_rest_goes_on_with_the_same_build(folders, command):
    good = shell("good", "true")
    chosen = [Stage("one", 1, [Step("bad", command), good]), Stage("two", 1, [good])]
    assert Check(BUILD, folders).run(chosen, 9) == {"one": "failed", "two": "passed"}
    assert summary_of(folders, "one") == {"build": "passed", "bad": "failed", "good": "passed"}
    assert summary_of(folders, "two") == {"good": "passed"}


def test_nothing_runs_after_a_failed_build(folders):
    chosen = [Stage(name, 1, [shell("timing", "true")]) for name in ("one", "two")]
    check = Check(shell("build", "echo no nvcc; false"), folders)
    assert check.run(chosen, 9) == {"one": "failed", "two": "not started"}
    assert summary_of(folders, "one") == {"build": "failed", "timing": "not started"}
    assert "no nvcc" in log_lines(folders, "one")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_check_leaves_its_archive(folders, number):
    code = (
        "from benchmarks.gpu_check.__main__ import main, stages\n"
        "slow = stages.Step('build', ['sh', '-c', 'echo begun; exec sleep 100'])\n"
        "stages.build = lambda settings: slow\n"
        "raise SystemExit(main())"
    )
    options = [f"--{name}={path}" for name, path in folders._asdict().items()]
    command = [sys.executable, "-c", code, "gpu-headline", *options]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert "begun\n" in process.stdout
        process.send_signal(number)
        assert process.wait(60) == 130
    assert [*summary_of(folders, "gpu-headline").values()] == ["stopped", *["not started"] * 2]


def test_the_limits_fit_a_quarter_and_a_half_of_an_hour(folders):
    known = stages.stages(stages.Settings(folders, 1, [], rehearse=False))
    ends = [*accumulate(stage.minutes for stage in known)]
    assert (ends[0], ends[2], ends[5]) == (8, 15, command_line.WHOLE_MINUTES)
    assert max(stage.minutes for stage in known) == 8


def test_each_stage_has_a_make_target_and_is_documented(folders):
    manual = (ROOT / "CONTRIBUTING.md").read_text()
    for stage in stages.stages(stages.Settings(folders, 1, [], rehearse=False)):
        command = ["make", "--dry-run", stage.name, "ARCHIVES=out"]
        recipe = subprocess.check_output(command, cwd=ROOT, text=True)
        assert f'benchmarks.gpu_check {stage.name} --archives="out"' in recipe
        assert f"| `make {stage.name}` | {stage.minutes} |" in manual
