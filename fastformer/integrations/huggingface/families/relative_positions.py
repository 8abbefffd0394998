"""The buckets of distances, and a table of biases for them, as T5 and MPNet have it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ....compat import DynamicModule as Module
from ....engine import fusable
from ....engine.spec import PositionBias, Weight
from ....ops.host import read_obstacle
from ....ops.routing import is_ordinary

_buckets: dict[tuple[object, ...], Tensor] = {}


def buckets_like(like: Tensor, function: Callable[..., Tensor], *settings: int | str) -> Tensor:
    """`function(distances, *settings)`, for the distances up to the last setting either way.

    They are kept for good, so that a graph may hold their address.
    """
    key, reach = (function, like.device, *settings), int(settings[-1])
    lasting = read_obstacle(like) is None  # not so in a trace or in someone's capture
    if lasting and key in _buckets:
        return _buckets[key]
    # On the table's device, where stock's logarithm would be rounded too.
    buckets = function(torch.arange(-reach, reach + 1, device=like.device), *settings)
    if not lasting:
        return buckets
    with torch.inference_mode(False):
        return _buckets.setdefault(key, buckets.clone())


def _buckets_for(table: Weight, function: Callable[..., Tensor], *settings: int) -> Tensor:
    return buckets_like(table.read(), function, *settings)


def describe(
    embedding: Module,
    function: Callable[..., Tensor] | str | None,
    count: int,
    reach: int,
    *first: bool,
) -> PositionBias | str:
    """`function(distances, *first, count, reach)` gives the buckets.

    None means an unknown one, and a string says why there is none.
    """
    if isinstance(function, str):
        return function
    known = fusable.is_fusable(embedding, nn.Embedding) and is_ordinary(embedding.weight)
    if not known or function is None or reach <= count // 2 or len(embedding.weight) < count:
        return "its position bias is custom, hooked or sharded"
    table = Weight(embedding, "weight")
    return PositionBias(table, partial(_buckets_for, table, function, *first, count, reach))
