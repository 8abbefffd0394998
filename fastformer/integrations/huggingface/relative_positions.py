"""A table of biases by bucket of distance, as T5 and MPNet have it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...engine import fusable
from ...engine.spec import Constant, PositionBias
from ...ops.host import read_obstacle
from ...ops.routing import is_ordinary

_buckets: dict[tuple[Any, ...], Constant] = {}


def describe(
    embedding: Any, function: Callable[..., Tensor] | None, count: int, reach: int, *first: Any
) -> PositionBias | str:
    """`function(distances, *first, count, reach)` gives the buckets. None means an unknown one."""
    known = fusable.is_fusable(embedding, nn.Embedding) and is_ordinary(table := embedding.weight)
    if not known or function is None or reach <= count // 2 or len(table) < count:
        return "its position bias is custom, hooked or sharded"
    key = (function, table.device, *first, count, reach)
    lasting = read_obstacle(table) is None  # not so in a trace or in someone's capture
    if lasting and key in _buckets:
        return PositionBias(table, _buckets[key])
    # On the table's device, where stock's logarithm would be rounded too.
    buckets = function(torch.arange(-reach, reach + 1, device=table.device), *key[2:])
    if not lasting:
        return PositionBias(table, Constant(buckets))
    with torch.inference_mode(False):
        return PositionBias(table, _buckets.setdefault(key, Constant(buckets.clone())))
