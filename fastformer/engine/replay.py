"""Where `graphed` plugs into the engine, which knows nothing else about graphs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Replayer = Callable[..., Tensor]  # stands in for `run_eagerly` on packed tokens


class _Current(threading.local):
    replayer: Replayer | None = None


_current = _Current()


def replayer() -> Replayer | None:
    return None if torch.compiler.is_compiling() else _current.replayer


@contextmanager
def replaying(function: Replayer) -> Iterator[None]:
    previous, _current.replayer = _current.replayer, function
    try:
        yield
    finally:
        _current.replayer = previous
