"""Loading the extension, and choosing its instruction set and its threads."""

import ctypes
import importlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from operator import is_
from pathlib import Path
from typing import Protocol, cast

import torch

from .steps import Buffer, Call, MatrixSource, PackedMatrix, Stage, Threads

ISA_VARIABLE = "FASTFORMER_CPU_ISA"
_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft


class CompiledProgram(Protocol):
    def run(self, call: Call) -> None: ...


class Extension(Protocol):
    """What csrc/cpu/bindings.cpp defines. It trusts every size and address that it is given."""

    MOST_CANDIDATES: int
    Program: Callable[[str, Sequence[Buffer], Sequence[Stage]], CompiledProgram]
    pack: Callable[[str, Sequence[MatrixSource], Threads], list[PackedMatrix]]
    shortlist: Callable[[str, tuple[object, ...]], None]
    instruction_sets: Callable[[], list[str]]
    values_are_identical: Callable[[list[dict[object, object]], list[object]], bool]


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


def values_are_identical(dicts: list[dict[object, object]], values: list[object]) -> bool:
    """Whether the dicts' values, one dict after another, are these very objects."""
    if not isinstance(found := _imported(), str):
        return found.values_are_identical(dicts, values)
    held = [*chain.from_iterable(map(dict.values, dicts))]
    return len(held) == len(values) and all(map(is_, held, values))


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


def _torchs_openmp() -> ctypes.CDLL | None:
    """Torch's library, in whose dependencies the OpenMP runtime's symbols are looked up."""
    for path in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
        with suppress(OSError):
            return ctypes.CDLL(str(path), os.RTLD_NOLOAD)
    return None


@cache
def _openmp_entry() -> int:
    """The address of `GOMP_parallel` in the runtime that torch is linked to, or 0.

    After a fork, GCC's runtime waits for ever for the threads that stayed behind in the parent, in
    torch's ops as in ours. So it is told to end them ahead of each fork, and starts others later.
    """
    runtime = _torchs_openmp()
    entry = getattr(runtime, "GOMP_parallel", None)
    pause = getattr(runtime, "omp_pause_resource_all", None)
    if entry is None or pause is None:
        return 0
    os.register_at_fork(before=partial(pause, _SOFT_PAUSE))
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


def start() -> None:
    """Raises now if the variable is wrong, and makes ready for a fork ahead of the first call."""
    instruction_set()
    _openmp_entry()


def threads() -> Threads:
    return Threads(torch.get_num_threads(), _openmp_entry())
