"""Finding out that a private name is gone, and saying so once.

Nothing is probed during our import. On a hot path the use is the probe: it stands in a `try`, which
is free until it fails. A route that cannot be left halfway asks `first_missing` before it starts.
"""

import importlib
import sys
import warnings
from collections.abc import Iterator
from functools import cache
from types import CodeType, ModuleType

from . import names
from .compiler import constant_when_compiled
from .names import Private

_reported: dict[str, str] = {}  # the reason for each name that has been warned of


def find(path: str) -> object:
    """What a dotted path leads to now, or None."""
    first, *steps = path.split(".")
    found: object = sys.modules.get(first)
    for step in steps:
        parent, found = found, getattr(found, step, None)
        if found is None and isinstance(parent, ModuleType):
            try:
                found = importlib.import_module(f"{parent.__name__}.{step}")
            except ImportError:
                return None
    return found


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant


@cache
def _code_mentions(home: str, name: str) -> bool:
    """Compiled code is searched, so a comment does not count and no source file is needed."""
    loader = getattr(find(home), "__loader__", None)
    code = loader.get_code(home) if loader is not None and hasattr(loader, "get_code") else None
    return code is not None and name in _words(code)


def exists(private: Private) -> bool:
    if private.in_code:
        return _code_mentions(private.home, private.name)
    return hasattr(find(private.home), private.name)


@constant_when_compiled
def step_aside(name: str) -> str:
    """For a name that is gone. Warns the first time, and returns the reason for `explain`."""
    if name not in _reported:
        home, _, feature, _ = names.TABLE[name]
        _reported[name] = reason = f"this version of {home.partition('.')[0]} has no {name}"
        warnings.warn(f"fastformer does not use {feature}, since {reason}", stacklevel=2)
    return _reported[name]


@constant_when_compiled
def first_missing(*wanted: str) -> str | None:
    """Steps aside for the first of these names that is gone, if any is, and returns the reason."""
    for name in wanted:
        if not exists(names.TABLE[name]):
            return step_aside(name)
    return None


@constant_when_compiled
def has_been_reported(message: str) -> bool:
    """Whether the message gives a missing name as its reason, so that it would be a repeat."""
    return any(reason in message for reason in [*_reported.values()])


def missing_features() -> list[tuple[str, str]]:
    """Each feature that has had to step aside, with the reason."""
    reported = [(names.TABLE[name], reason) for name, reason in [*_reported.items()]]
    return [(private.feature, reason) for private, reason in reported if not exists(private)]
