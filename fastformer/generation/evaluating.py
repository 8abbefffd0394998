"""Turning dropout off for a search, while other threads may be using the model."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..locks import fork_safe_lock

_lock = fork_safe_lock()
_holders: dict[nn.Module, tuple[int, list[nn.Module]]] = {}  # how many, and what was training


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """For code that has to be called. The modes come back when the last thread has left."""
    with _lock:
        count, training = _holders.get(model) or (0, [m for m in model.modules() if m.training])
        _holders[model] = count + 1, training
        if not count:
            model.eval()
    try:
        yield
    finally:
        with _lock:
            count, _ = _holders.pop(model)
            if count > 1:
                _holders[model] = count - 1, training
            else:
                for module in training:
                    module.training = True
