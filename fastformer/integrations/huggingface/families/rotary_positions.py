"""Rotary tables from a model's own `rotary_emb`, so every way of stretching them is followed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....compat import DynamicModule as Module
from ....compat import children, is_own_function
from ..family import are_stock

_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half")
LAYER_TYPES = ("full_attention", "sliding_attention")  # in the order of their tables


def _positions_or_default(x: Tensor, positions: Tensor | None) -> Tensor:
    return torch.arange(x.shape[1], device=x.device)[None] if positions is None else positions


def stacked_tables(tables: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """As `Family.rotary` gives them. In stock's cosines and sines, the two halves are alike."""
    halves = [part[..., : part.shape[-1] // 2] for table in tables for part in table]
    return torch.cat(halves, -1).unflatten(-1, (len(tables), -1))


def only_table(model: Module, x: Tensor, positions: Tensor | None) -> Tensor:
    return stacked_tables([model.rotary_emb(x, _positions_or_default(x, positions))])


def table_for_each_layer_type(model: Module, x: Tensor, positions: Tensor | None) -> Tensor:
    positions, used = _positions_or_default(x, positions), model.config.layer_types
    tables = {kind: model.rotary_emb(x, positions, kind) for kind in LAYER_TYPES if kind in used}
    return stacked_tables([tables.get(kind, tables[used[0]]) for kind in LAYER_TYPES])


def obstacle(model: Module) -> str | None:
    module_name, rotary = model._stock_model.__module__, children(model)["rotary_emb"]
    known = all(is_own_function(module_name, name) for name in _FUNCTIONS)
    if known and are_stock(module_name, rotary) and next(rotary.parameters(), None) is None:
        return None
    return "its rotary positions are custom, hooked or learned"
