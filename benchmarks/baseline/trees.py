"""Taking a commit out of the history, and starting a worker in a tree."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.harness.processes import ROOT


def missing(commit: str, repository: Path = ROOT) -> str | None:
    """Why the commit cannot be had, if it cannot."""
    if not shutil.which("git"):
        return "git is not installed"
    # Without this, a copy that lies inside another repository would get that one's history.
    if not (repository / ".git").exists():
        return "this copy has no git history"
    command = ["git", "cat-file", "-e", f"{commit}^{{commit}}"]
    if subprocess.run(command, cwd=repository, capture_output=True).returncode:
        return f"this clone lacks commit {commit}, which `git fetch --unshallow` would bring"
    return None


def export(commit: str, folder: Path) -> Path:
    """The commit's code and simulator with today's benchmarks, so that both trees do one job."""
    command = ["git", "archive", commit, "fastformer", "csrc", "tests"]
    archive = subprocess.check_output(command, cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks")
    return folder


class Worker:
    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process

    def ask(self, command: str, *arguments: object) -> str | float:
        """Calls that method of `worker.Commands` in the other process."""
        print(json.dumps([command, *arguments]), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise RuntimeError(f"the worker ended with code {self.process.wait()}: see its stderr")
        return json.loads(answer)

    def pin(self, core: int) -> None:
        """Every thread, since a backward pass runs in one of autograd's."""
        for thread in os.listdir(f"/proc/{self.process.pid}/task"):
            os.sched_setaffinity(int(thread), {core})


@contextmanager
def worker_in(tree: Path, hash_seed: int) -> Iterator[Worker]:
    """It runs on that tree's simulator, which builds the extension from that tree's sources."""
    # These two lead to this process's simulator and package, and the tree's own will set them.
    variables = {k: v for k, v in os.environ.items() if k not in ("LD_PRELOAD", "PYTHONPATH")}
    variables |= {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": str(hash_seed)}
    command = [sys.executable, "-m", "tests.simulator", "-m", "benchmarks.baseline.worker"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tree, env=variables, **pipes) as process:
        try:
            yield Worker(process)
        finally:
            process.kill()
