"""Loading the extension, and choosing its instruction set and its threads."""

import ctypes
import importlib
import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Protocol, cast

import torch

from .steps import Buffer, Call, MatrixSource, PackedMatrix, Stage, Threads

ISA_VARIABLE = "FASTFORMER_CPU_ISA"
_FIRST_PROCESS = os.getpid()


class CompiledProgram(Protocol):
    def run(self, call: Call) -> None: ...


class Extension(Protocol):
    """What csrc/cpu/bindings.cpp defines. It trusts every size and address that it is given."""

    MOST_CANDIDATES: int
    Program: Callable[[str, Sequence[Buffer], Sequence[Stage]], CompiledProgram]
    pack: Callable[[str, Sequence[MatrixSource], Threads], list[PackedMatrix]]
    instruction_sets: Callable[[], list[str]]


@cache
def _imported() -> Extension | str:
    try:
        return cast(Extension, importlib.import_module("fastformer._cpu"))
    except ModuleNotFoundError:
        return "the native CPU engine was not built"
    except ImportError as error:
        return f"the native CPU engine does not load: {error}"


def load_error() -> str | None:
    """Why the engine cannot run, if it cannot."""
    found = _imported()
    return found if isinstance(found, str) else None


def loaded() -> Extension:
    found = _imported()
    if isinstance(found, str):
        raise RuntimeError(found)
    return found


def instruction_sets() -> list[str]:
    """Those that were compiled and that this CPU has, the fastest first."""
    return loaded().instruction_sets()


def instruction_set() -> str:
    """What matrices are packed for from now on: the fastest, or what FASTFORMER_CPU_ISA names."""
    usable = instruction_sets()
    chosen = os.environ.get(ISA_VARIABLE) or usable[0]
    if chosen not in usable:
        raise ValueError(f"{ISA_VARIABLE} is {chosen!r}, expected one of {usable} on this machine")
    return chosen


@cache
def _openmp_entry() -> int:
    """The address of `GOMP_parallel` in the runtime that torch is linked to, or 0."""
    for path in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
        try:
            # A symbol is looked up in the library's dependencies too.
            entry = ctypes.CDLL(str(path), os.RTLD_NOLOAD).GOMP_parallel
        except (OSError, AttributeError):
            continue
        return ctypes.cast(entry, ctypes.c_void_p).value or 0
    return 0


def threads() -> Threads:
    # After a fork, OpenMP would wait for threads that stayed behind in the parent.
    forked = os.getpid() != _FIRST_PROCESS
    return Threads(torch.get_num_threads(), 0 if forked else _openmp_entry())
