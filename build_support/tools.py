"""What both builds need: a C++ compiler, ninja, and a trial that tells whose fault an error is."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Tools = TypeVar("Tools")

# Distributions keep older versions beside a default that is too new for nvcc.
COMPILERS = ["c++", *(f"g++-{version}" for version in range(16, 10, -1)), "g++", "clang++"]


def compiler_names() -> list[str]:
    """Those that the user named, if any. `NVCC_CCBIN` is nvcc's own setting."""
    named = [os.environ.get(name, "").strip() for name in ("CXX", "NVCC_CCBIN")]
    return [*filter(None, named)] or COMPILERS


def find_compilers() -> list[list[str]]:
    found: dict[tuple[str, ...], list[str]] = {}
    for name in compiler_names():
        program, *options = [f"{name}/g++"] if os.path.isdir(name) else shlex.split(name)
        if path := shutil.which(program):
            found.setdefault((os.path.realpath(path), *options), [os.path.abspath(path), *options])
    return [*found.values()]


def find_ninja() -> str | None:
    # A virtual environment that is not activated has its ninja off the PATH.
    search = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    return shutil.which("ninja", path=search)


def missing_tool() -> str | None:
    if not find_compilers():
        return f"the C++ compiler {compiler_names()[0]} was not found"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the Python headers were not found"
    return None


def missing_build_requirement() -> str | None:
    found = find_ninja() and importlib.util.find_spec("pybind11")
    return None if found else "it needs ninja and pybind11"


def python_includes() -> list[str]:
    import pybind11

    return [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]


def escape(path: Path) -> str:
    """A path as a ninja file names it."""
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def command(*words: object) -> str:
    """A shell command as a ninja file holds it."""
    return shlex.join(map(str, words)).replace("$", "$$")


def compile_rule(name: str, compiler: str) -> list[str]:
    return [
        f"rule {name}",
        f"  command = {compiler} -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
    ]


def ninja_command(lines: list[str], folder: Path) -> list[str]:
    """Write a ninja file, and return the command that builds it. `MAX_JOBS` limits its jobs."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    jobs = os.environ.get("MAX_JOBS")
    return [find_ninja() or "ninja", "-C", str(folder), *([f"-j{jobs}"] if jobs else [])]


def error_of(build: list[str]) -> str | None:
    """The few lines that say why a command fails, if it does."""
    try:
        done = subprocess.run(build, capture_output=True, errors="replace")
    except OSError as error:
        return str(error)
    if done.returncode == 0:
        return None
    output = (done.stdout + done.stderr).splitlines()
    lines = [line for line in output if " -o " not in line]  # without ninja's echo of commands
    causes = [line for line in lines if "error" in line.lower() or "fatal" in line]
    return "\n    ".join((causes or lines)[:6])


def first_that_builds(
    candidates: dict[str, Tools], trial_error: Callable[[Tools, Path], str | None], folder: Path
) -> Tools | str:
    """The first that passes the trial, or else each one's name and error."""
    folder.mkdir(parents=True, exist_ok=True)
    failures = ["no compiler could build a trial program"]
    for name, tools in candidates.items():
        with tempfile.TemporaryDirectory(dir=folder) as trial:
            error = trial_error(tools, Path(trial).resolve())
        if error is None:
            return tools
        failures.append(f"  {name}:\n    {error}")
    return "\n".join(failures)
