"""The tensors, numbers and texts in whatever a call returns."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

Path = tuple[str | int, ...]  # the keys and indices that lead to a value


def _is_list_of_floats(value: object) -> bool:
    return isinstance(value, list) and {*map(type, value)} == {float}


def leaves(value: object, path: Path = ()) -> dict[Path, object]:
    """Arrays and floats come as tensors. Other objects, such as a KV cache, are left out."""
    if isinstance(value, np.ndarray | np.number) and value.dtype.kind in "fiub":
        return {path: torch.tensor(np.ascontiguousarray(value)).reshape(value.shape)}
    if isinstance(value, float) or _is_list_of_floats(value):
        return {path: torch.tensor(value, dtype=torch.float64)}
    if isinstance(value, Tensor):
        return {path: value.to_padded_tensor(0) if value.is_nested else value}
    if isinstance(value, str | int):
        return {path: value}
    found: dict[Path, object] = {}
    for key, part in _parts(value).items():
        found |= leaves(part, (*path, key))
    return found


def _parts(value: object) -> Mapping[str, object] | Mapping[int, object]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | np.ndarray):
        return dict(zip(getattr(value, "_fields", range(len(value))), value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}
