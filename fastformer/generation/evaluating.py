"""Turning dropout off for a search, while other threads may be using the model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..engine.spec import Called, StackSpec

_lock = threading.Lock()
_holders: dict[nn.Module, tuple[int, list[nn.Module]]] = {}  # how many, and what was training


def without_dropout(part: Any) -> Any:
    """A spec, or a part of one, with all its rates at 0. No module is touched."""
    if isinstance(part, StackSpec):
        return part._replace(layers=tuple(map(without_dropout, part.layers)))
    if hasattr(part, "sublayers"):
        return part._replace(sublayers=tuple(map(without_dropout, part.sublayers)))
    if hasattr(part, "branch"):
        part = part._replace(branch=without_dropout(part.branch))
    has_rate = not isinstance(part, Called) and not isinstance(part.dropout, Called)
    return part._replace(dropout=0.0) if has_rate else part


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
