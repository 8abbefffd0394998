"""What each stage runs and how long it may take, in order of worth.

The limits of the first three add up to 15 minutes, and those of the first six to 30.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from .running import Folders, Stage, Step

PYTEST = [sys.executable, "-m", "pytest", "-q"]
FASTFORMER = [sys.executable, "-m", "fastformer"]
SWEEP = "gpu-sweep"  # it writes a table into the package, so it runs only when it is named
# A rehearsal of a stage of tests only has to show that its command works.
FEW_TESTS = ["-k", "test_several_blocks and relu"]
LITTLE_TUNING = ["--seconds", "6", "--tokens", "32", "--only", "length 48, forward"]


class Settings(NamedTuple):
    folders: Folders
    jobs: int  # processes that run tests
    tuning: Sequence[str]  # the arguments of `python -m fastformer tune`
    rehearse: bool  # tiny sizes, for the simulator


def build(settings: Settings) -> Step:
    where = ["--build-lib", str(settings.folders.logs)] if settings.rehearse else ["--inplace"]
    return Step("build", [sys.executable, "-m", "benchmarks.gpu_check.build", *where])


def _tests(settings: Settings, path: str) -> Step:
    chosen = [path, "-n", str(settings.jobs), "--dist", "loadgroup"]
    if settings.rehearse:  # one file, since collecting the whole suite takes long
        chosen = ["tests/ops/test_activation.py", *FEW_TESTS]
    return Step("tests", [*PYTEST, *chosen, "-m", "not offline"])


def _sanitized(settings: Settings) -> list[Step]:
    def command(tool: list[str], paths: list[str]) -> list[str]:
        tests = [*PYTEST, *paths, "-m", "sanitize"]
        if settings.rehearse:
            return [*tests, *FEW_TESTS]
        sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]
        return [*sanitizer, "--tool", *tool, *tests]

    # Without the caching allocator, an access past a tensor's end is past its allocation's end too.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    in_cuda = ["tests/ops/test_activation.py", "tests/ops/test_decoding.py"]
    return [
        Step("memcheck", command(["memcheck"], ["tests/ops"]), uncached, share=0.7),
        Step("racecheck", command(["racecheck", "--kernel-name", "kns=fastformer"], in_cuda)),
    ]


def _benchmarks(files: str, markers: str) -> list[str]:
    return [*PYTEST, *(f"benchmarks/test_{name}.py" for name in files.split()), "-m", markers]


def _timing(settings: Settings, command: list[str]) -> Step:
    tiny = ["--rehearse"] * settings.rehearse
    return Step("timing", [*command, *tiny, f"--results={settings.folders.results}"])


def _warmed(
    settings: Settings, files: str, workers: int, markers: str = "not simulator"
) -> list[Step]:
    """A parallel pass fills the compilers' caches, and then one process does the timing."""
    command = _benchmarks(files, markers)
    compiling = ["--warm", "-n", str(workers), "-k", "fastformer or compile or Flex or recipe"]
    warming = Step("compiling", [*command, *compiling], share=0.55, optional=True)
    return [warming] * (not settings.rehearse) + [_timing(settings, command)]


def _headline(settings: Settings) -> list[Step]:
    uncompiled = [*_benchmarks("bert attention", "headline"), "-k", "not compile and not Flex"]
    self_check = Step("self-check", [*FASTFORMER, "--check-only"], share=0.5)
    return [self_check, _timing(settings, uncompiled)]


def _tuning(settings: Settings) -> Step:
    arguments = LITTLE_TUNING if settings.rehearse else settings.tuning
    return Step(
        "tuning", [*FASTFORMER, "tune", "--output", str(settings.folders.tables), *arguments]
    )


def stages(settings: Settings) -> list[Stage]:
    return [
        Stage("gpu-headline", 8, _headline(settings)),
        Stage("gpu-kernel-tests", 3, [_tests(settings, "tests/ops")]),
        Stage("gpu-peers", 4, _warmed(settings, "bert attention", 8, "headline")),
        Stage("gpu-tests", 7, [_tests(settings, "tests")]),
        Stage("gpu-sanitize", 4, _sanitized(settings)),
        Stage("gpu-bench", 4, _warmed(settings, "attention rows layer", 8)),
        Stage("gpu-bench-models", 8, _warmed(settings, "bert translation", 6)),
        Stage("gpu-bench-recipes", 8, _warmed(settings, "recipes", 6)),
        Stage("gpu-bench-seq2seq", 8, _warmed(settings, "seq2seq", 5)),
        Stage("gpu-bench-encoders", 8, _warmed(settings, "masked_lm encoders", 6)),
        Stage(SWEEP, 8, [_tuning(settings)]),
        Stage("gpu-build", 8, []),
    ]
