"""Launching a Triton kernel without working out its specialisation every time.

The key holds each tensor's dtype and alignment and every other argument's exact value. That is more
than Triton specialises on, so a hit is always the right binary. A new length misses once, in the
first layer, and the other layers of the step hit.
"""

from typing import Any

import torch
import triton.language as tl
from triton.runtime import driver

_MOST_KEYS = 8192
# Asking whether something is a Tensor is several times slower than asking this.
_PLAIN = frozenset({type(None), bool, int, float, str, tuple, torch.Size, tl.dtype})
_compiled: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Any, grid: tuple[int, int], *args: Any, warps: int = 4, stages: int = 3) -> None:
    """`kernel[grid](*args)`. A tuple among the arguments must not hold tensors."""
    device = getattr(driver.active, "get_current_device", int)()  # an interpreter has none
    described = [(a.dtype, a.data_ptr() % 16) if type(a) not in _PLAIN else a for a in args]
    key = (id(kernel), device, warps, stages, *described)
    compiled = _compiled.get(key)
    if compiled is not None:
        compiled[(*grid, 1)](*args)
        return
    if len(_compiled) >= _MOST_KEYS:
        _compiled.clear()
    _compiled[key] = kernel[grid](*args, num_warps=warps, num_stages=stages)
