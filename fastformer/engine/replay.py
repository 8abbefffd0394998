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


_current = _Current()


def replayer(spec: StackSpec) -> Replayer | None:
    """That of an enclosing `graphed` model, or the one that `accelerate` gave this stack."""
    if torch.compiler.is_compiling():
        return None
    return _current.replayer or getattr(spec.module, "__dict__", {}).get("_graphs")


@contextmanager
def replaying(function: Replayer) -> Iterator[None]:
    previous, _current.replayer = _current.replayer, function
    try:
        yield
    finally:
        _current.replayer = previous
