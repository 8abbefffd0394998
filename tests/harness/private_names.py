"""Taking a private name away from fastformer alone, since its library mostly cannot do without."""

import inspect
import sys
from contextlib import contextmanager
from types import CodeType

import pytest

from fastformer.compat import names, probes
from fastformer.kernels import launching


def _renamed(value, old, new):
    if isinstance(value, CodeType):
        parts = {
            part: _renamed(getattr(value, part), old, new) for part in ("co_names", "co_consts")
        }
        return value.replace(**parts)
    if type(value) is tuple:
        return tuple(_renamed(one, old, new) for one in value)
    return new if isinstance(value, str) and value == old else value


def _members():
    for home, module in [*sys.modules.items()]:
        if home.startswith("fastformer.compat."):
            for name, value in [*vars(module).items()]:
                if not name.startswith("__") and getattr(value, "__module__", home) == home:
                    yield module, name, value


def _forget_what_was_found():
    for _, _, value in _members():
        if hasattr(value, "cache_clear"):
            value.cache_clear()
    launching._signatures.clear()
    for binaries in launching._compiled.values():
        binaries.clear()


@contextmanager
def nothing_reported():
    """As in a new process: no name has been looked for, or warned of."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probes, "_reported", {})
        _forget_what_was_found()
        try:
            yield patch
        finally:
            _forget_what_was_found()


@contextmanager
def hidden(name):
    """The code of compat asks for `name` under another spelling, which no library has.

    To that code this is the same as a release that has renamed it.
    """
    other = f"{name}_as_it_was"
    with nothing_reported() as patch:
        patch.setitem(names.TABLE, other, names.TABLE[name]._replace(name=other))
        for module, member, value in _members():
            if isinstance(value, str | tuple):
                patch.setattr(module, member, _renamed(value, name, other))
            elif callable(value) and inspect.isfunction(function := inspect.unwrap(value)):
                patch.setattr(function, "__code__", _renamed(function.__code__, name, other))
        yield
