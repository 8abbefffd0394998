"""Telling `torch.compile` not to trace a function, without the seconds that importing it takes."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., object])


@cache
def _dynamo_knows_the_mark() -> bool:
    """Read from its source, since importing it is the cost to avoid."""
    source = Path(torch.__file__).parent / "_dynamo" / "decorators.py"
    return source.is_file() and "_dynamo_marked_constant" in source.read_text(encoding="utf-8")


def constant_when_compiled(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`.

    This runs during our import and falls back on the real thing, so it has nothing to warn of.
    """
    if not _dynamo_knows_the_mark():
        return torch.compiler.assume_constant_result(function)
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def _is_exporting() -> bool:
    """Asked outside the trace, since some versions of Dynamo take every trace for an export."""
    return torch.compiler.is_exporting()


def is_compiled_for_here() -> bool:
    """Whether `torch.compile` is tracing, and not an export, whose program may run without us."""
    return torch.compiler.is_dynamo_compiling() and not _is_exporting()
