"""Where CUDA graphs plug into the engine, which knows nothing else about them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .spec import StackSpec

Replayer = Callable[..., Tensor]  # stands in for `run_eagerly`


class _Current(threading.local):
    replayer: Replayer | None = None
    generator: torch.Generator | None = None


_current = _Current()


def replayer(spec: StackSpec) -> Replayer | None:
    """That of an enclosing `graphed` model, or the one that `accelerate` gave this stack."""
    if torch.compiler.is_compiling():
        return None
    own = getattr(spec.module, "__dict__", {}).get("_graphs")
    return own if _current.replayer is None else _current.replayer


@contextmanager
def replaying(function: Replayer) -> Iterator[None]:
    previous, _current.replayer = _current.replayer, function
    try:
        yield
    finally:
        _current.replayer = previous


@contextmanager
def rehearsing(device: torch.device) -> Iterator[None]:
    """Seeds come from a generator of their own, so that captures change no later dropout."""
    _current.generator = torch.Generator(device)
    try:
        yield
    finally:
        _current.generator = None


def seed_generator() -> torch.Generator | None:
    return None if torch.compiler.is_compiling() else _current.generator
