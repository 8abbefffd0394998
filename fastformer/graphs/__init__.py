"""CUDA graphs over batches of changing lengths: `graphed`, and what `accelerate` turns on."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar, cast

import torch
from torch import nn

from ..engine.stack import stacks_of
from ..engine.state import own_state, using_graphs
from .cache import GraphCache

Model = TypeVar("Model", bound=nn.Module)
MAX_GRAPHS = 16
_ENTRY_POINTS = ("__call__", "forward", "loss", "encode", "decode", "generate")
# A view has its model's very `__dict__`, so what is its own has to stand elsewhere.
_VIEWS: weakref.WeakKeyDictionary[nn.Module, tuple[Any, GraphCache]] = weakref.WeakKeyDictionary()


def unwrapped(module: Model) -> Model:
    """The model behind what `graphed` returned. Any other module is its own."""
    return _VIEWS[module][0] if isinstance(module, Graphed) and module in _VIEWS else module


class Graphed(nn.Module):
    """Another view of a model, of a subclass of its class, whose calls replay graphs."""

    @property
    def graph_count(self) -> int:
        return len(_VIEWS[self][1]) if self in _VIEWS else 0

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        if self not in _VIEWS:  # made by calling a view's class, so it is an ordinary model
            return object.__new__, (type(self).__bases__[1],), self.__getstate__()
        model, graphs = _VIEWS[self]
        return _view, (model, graphs.max_graphs)  # a copy captures its own graphs

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only for the pickles of earlier releases, which hold a wrapper around the model."""
        _become_view(self, state["_model"], state["_cache"].max_graphs)


def _routed(name: str, original: type) -> Callable[..., object]:
    @functools.wraps(getattr(original, name))
    def method(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or self not in _VIEWS:  # as a replica of DataParallel
            return getattr(original, name)(self, *args, **kwargs)
        model, graphs = _VIEWS[self]
        with using_graphs(graphs):
            return getattr(type(model), name)(model, *args, **kwargs)

    return method


@functools.cache
def _view_class(original: type) -> type:
    """Under the original's name, which checkpoints record."""
    members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    names = [name for name in _ENTRY_POINTS if callable(getattr(original, name, None))]
    members |= {name: _routed(name, original) for name in names}
    return type(original.__name__, (Graphed, original), members)


def _become_view(view: Model, model: nn.Module, max_graphs: int) -> Model:
    object.__setattr__(view, "__class__", _view_class(cast(type, model.__class__)))
    object.__setattr__(view, "__dict__", model.__dict__)
    _VIEWS[view] = model, GraphCache(max_graphs)
    return view


def _view(model: Model, max_graphs: int) -> Model:
    """Pickles name this function, so it has to keep its name and its module."""
    return _become_view(object.__new__(_view_class(cast(type, model.__class__))), model, max_graphs)


def give_graphs(stack: nn.Module) -> None:
    """A frozen stack's are bounded by their memory, and not by their number."""
    if (state := own_state(stack)).graphs is None:
        state.graphs = GraphCache(MAX_GRAPHS if state.frozen is None else None)


def graphed(model: Model, *, max_graphs: int = MAX_GRAPHS) -> Model:
    """A view of a model in which its Transformer stacks replay as CUDA graphs, both ways.

    The view is an instance of the model's class and shares all its state, and the model itself goes
    on running eagerly. Token counts are rounded up to buckets, and each bucket is captured when it
    is first met. Results are fresh tensors. Without a GPU nothing changes.

    Args:
        model: One of `fastformer.models`, or any module that holds accelerated stacks.
        max_graphs: With so many graphs, a new bucket runs eagerly until it proves more frequent
            than one of theirs.

    Example:
        >>> fast = fastformer.graphed(fastformer.models.make_model(100, 100, layers=1))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if max_graphs < 1:
        raise ValueError(f"max_graphs must be at least 1, got {max_graphs}")
    if not stacks_of(model):
        found = f"fastformer found no stack to graph in {type(model).__name__}"
        warnings.warn(f"{found}: call accelerate() on it first", stacklevel=2)
    return _view(unwrapped(model), max_graphs)
