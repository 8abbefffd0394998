"""Running stages within their limits, and packing what each one leaves into an archive."""

import json
import shlex
import tarfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .deadline import Outcome, run_until


class Step(NamedTuple):
    name: str
    command: Sequence[str]
    variables: Mapping[str, str] = {}
    share: float = 1  # the most that it may take of the stage's remaining time
    optional: bool = False  # its outcome does not count for the stage


class Stage(NamedTuple):
    name: str
    minutes: float
    steps: Sequence[Step]


class Folders(NamedTuple):
    results: Path
    tables: Path
    logs: Path
    archives: Path


def worst(outcomes: Sequence[Outcome]) -> Outcome:
    if Outcome.FAILED in outcomes:
        return Outcome.FAILED
    return Outcome.PASSED if set(outcomes) <= {Outcome.PASSED} else Outcome.STOPPED


class Check:
    """Stages that run one after another, and share one build."""

    def __init__(self, build: Step, folders: Folders) -> None:
        self.build, self.folders = build, folders
        self.built = Outcome.NOT_STARTED
        for folder in (folders.logs, folders.archives):  # a bad path fails before any GPU time
            folder.mkdir(parents=True, exist_ok=True)

    def run(self, stages: Sequence[Stage], minutes: float) -> dict[str, Outcome]:
        """Each stage ends at its own limit, or else when the `minutes` of all have passed."""
        end = time.monotonic() + 60 * minutes
        outcomes = {stage.name: Outcome.NOT_STARTED for stage in stages}
        for stage in stages:
            limit = time.monotonic() + 60 * stage.minutes
            outcome = outcomes[stage.name] = self._run_stage(stage, min(limit, end))
            out_of_time = time.monotonic() >= end or (limit > end and outcome is Outcome.STOPPED)
            if out_of_time or self.built is not Outcome.PASSED:
                break
        return outcomes

    def _run_stage(self, stage: Stage, deadline: float) -> Outcome:
        log = self.folders.logs / f"{stage.name}.log"
        log.write_text("")
        before = self._saved_files()
        steps = [self.build] * (self.built is not Outcome.PASSED) + [*stage.steps]
        summary = {step.name: {"outcome": Outcome.NOT_STARTED} for step in steps}
        try:
            for step in steps:
                start = time.monotonic()
                summary[step.name] = {"outcome": Outcome.STOPPED}  # which stands after Ctrl-C
                outcome = _run_step(step, start + step.share * (deadline - start), log)
                seconds = round(time.monotonic() - start, 1)
                summary[step.name] = {"outcome": outcome, "seconds": seconds}
                _say(f"{stage.name}, {step.name}: {outcome.value} after {seconds} s", log)
                if step is self.build:
                    self.built = outcome
                if self.built is not Outcome.PASSED:
                    break
        finally:
            report = log.with_suffix(".summary.json")
            report.write_text(json.dumps(summary, indent=1) + "\n")
            saved = [path for path, at in self._saved_files().items() if before.get(path) != at]
            self._pack(stage, {log.name: log, "summary.json": report}, saved)
        return worst([summary[step.name]["outcome"] for step in steps if not step.optional])

    def _saved_files(self) -> dict[Path, int]:
        """The results and tuned tables, each with the time of its last change."""
        folders = (self.folders.results, self.folders.tables)
        paths = [path for folder in folders for path in folder.glob("*.json")]
        return {p: p.stat().st_mtime_ns for p in paths if not p.name.endswith(".summary.json")}

    def _pack(self, stage: Stage, files: dict[str, Path], saved: list[Path]) -> None:
        for path in saved:
            kind = "tables" if path.parent == self.folders.tables else "results"
            files[f"{kind}/{path.name}"] = path
        target = self.folders.archives / f"{stage.name}.tar.gz"
        with tarfile.open(target, "w:gz") as archive:
            for name, path in files.items():
                archive.add(path, f"{stage.name}/{name}")
        print(f"Saved {target}", flush=True)


def _say(line: str, log: Path) -> None:
    with log.open("a") as file:
        print(line, file=file)
    print(line, flush=True)


def _run_step(step: Step, deadline: float, log: Path) -> Outcome:
    _say(f"$ {shlex.join(step.command)}", log)
    try:
        return run_until(deadline, step.command, step.variables, log)
    except OSError as error:  # such as a machine without compute-sanitizer
        _say(str(error), log)
        return Outcome.FAILED
