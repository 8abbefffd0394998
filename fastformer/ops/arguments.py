"""What every op does to its arguments: checks, autocast, and the dropout seed."""

import math

import torch
from torch import Tensor

from ..reference.dropout import Places


def check_rate(p: float, name: str = "dropout_p") -> None:
    if not 0.0 <= p <= 1.0:
        raise ValueError(f"{name} must be between 0 and 1, got {p}")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_floating(name: str, tensor: Tensor, min_dim: int = 1) -> None:
    check_tensor(name, tensor)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {tensor.dtype}")
    if tensor.dim() < min_dim:
        raise ValueError(f"{name} needs at least {min_dim} dimensions, got {tuple(tensor.shape)}")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, expected it on {device}")


def check_like(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], device: torch.device
) -> None:
    """An optional floating-point operand of a known shape."""
    if tensor is None:
        return
    check_floating(name, tensor, 0)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {tuple(shape)}")
    check_device(name, tensor, device)


def check_places(places: Places | None, x: Tensor) -> None:
    if places is None:
        return
    rows, expected = places.rows, (math.prod(x.shape[:-1]),)
    check_tensor("places.rows", rows)
    if rows.dtype != torch.int64:
        raise TypeError(f"places.rows must be torch.int64, got {rows.dtype}")
    if rows.shape != expected:
        raise ValueError(f"places.rows has shape {tuple(rows.shape)}, expected {expected}")
    check_device("places.rows", rows, x.device)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would run a matmul of `x`, if it would touch it."""
    kind = x.device.type
    if kind != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def autocast(x: Tensor) -> Tensor:
    dtype = autocast_dtype(x)
    return x if dtype is None or dtype == x.dtype else x.to(dtype)


def draw_seeds(count: int, device: torch.device) -> Tensor:
    """Seeds live on the device, so that each replay of a CUDA graph gets new ones."""
    return torch.randint(2**63 - 1, (count,), dtype=torch.int64, device=device)


def seed_for(p: float, seed: Tensor | None, device: torch.device) -> Tensor | None:
    """None without dropout, else the caller's seed or a new one."""
    if not p:
        return None
    return draw_seeds(1, device) if seed is None else seed


def places_for(p: float, places: Places | None) -> Tensor | None:
    """The places as a kernel takes them. Only dropout reads them."""
    return places.rows.contiguous() if p and places is not None else None
