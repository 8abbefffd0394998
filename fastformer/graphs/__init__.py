"""`graphed`: CUDA graphs over batches of changing lengths."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn

from .._compat import STATE_ATTRIBUTES
from ..engine.replay import replaying
from .cache import GraphCache

_ENTRY_POINTS = ("loss", "encode", "decode", "generate")


class Graphed(nn.Module):
    """It shares the model's children and parameters, so the two have one state dict."""

    _model: nn.Module

    def __init__(self, model: nn.Module, max_graphs: int) -> None:
        super().__init__()
        shared = (*STATE_ATTRIBUTES, "training")
        vars(self).update({name: vars(model)[name] for name in shared}, _model=model)
        self._cache = GraphCache(max_graphs)

    @property
    def graph_count(self) -> int:
        return len(self._cache)

    def _routed(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        with replaying(self._cache.run):
            return function(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._routed(self._model, *args, **kwargs)

    def train(self, mode: bool = True) -> "Graphed":
        self.training = self._model.train(mode).training
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_model" not in vars(self):
            raise AttributeError(name)
        value = getattr(self._model, name)
        if name not in _ENTRY_POINTS or isinstance(value, nn.Module):
            return value
        return wraps(value)(lambda *args, **kwargs: self._routed(value, *args, **kwargs))


def graphed(model: nn.Module, *, max_graphs: int = 16) -> Graphed:
    """Wrap a model so that its Transformer stacks replay as CUDA graphs, forward and backward.

    The model is one of `fastformer.models`, or holds accelerated stacks. Token counts are rounded
    up to buckets, each bucket is captured when it is first met, and a batch that would need more
    than `max_graphs` runs eagerly. Results are fresh tensors. Without a GPU nothing is captured.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if max_graphs < 1:
        raise ValueError(f"max_graphs must be at least 1, got {max_graphs}")
    if not any(hasattr(module, "_skip_padding") for module in model.modules()):
        found = f"fastformer found no stack to graph in {type(model).__name__}"
        warnings.warn(f"{found}: call accelerate() on it first", stacklevel=2)
    return Graphed(model, max_graphs)
