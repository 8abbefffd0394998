"""Launching a Triton kernel without working out its arguments or its specialisation every time.

A binary is found by each tensor's dtype and alignment, and the exact value of every other argument
that Triton may specialise on. That is more than Triton looks at, so a hit is always the right one.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import itemgetter, or_
from typing import TYPE_CHECKING, Protocol

import torch

from .. import compat

if TYPE_CHECKING:
    from triton import JITFunction


class Pointer(Protocol):
    """All that a launch asks of a tensor."""

    @property
    def dtype(self) -> torch.dtype: ...
    def data_ptr(self) -> int: ...


_Reorder = Callable[[Sequence[object]], tuple[object, ...]]

_MOST_KEYS = 8192
_compiled: dict[Hashable, dict[tuple[object, ...], Callable[..., None]]] = {}
# Threads take turns at compiling. Of two that compiled one kernel, Triton would keep one binary and
# unload the other. It also parses Python, which some versions of that cannot do on two threads.
_compiling = threading.RLock()
_signatures: dict[int, tuple[_Reorder, list[bool]]] = {}


def _signature(kernel: "JITFunction") -> tuple[_Reorder, list[bool]]:
    """What puts the tensors and the scalars back in order, and which scalars are free sizes."""
    parameters = compat.triton_parameters(kernel)
    is_tensor = [p.name[0].isupper() and not p.is_constant for p in parameters]
    given = sorted(range(len(is_tensor)), key=lambda index: not is_tensor[index])
    free = [p.is_free for p, tensor in zip(parameters, is_tensor) if not tensor]
    return itemgetter(*map(given.index, range(len(given)))), free


class Launch:
    """A kernel with all its arguments but the tensors, whose names are capitalised.

    The layers of a stack differ in their tensors alone, so one of these serves them all.
    """

    def __init__(
        self, kernel: "JITFunction", grid: tuple[int, int], *scalars: Hashable,
        warps: int = 4, stages: int = 3, registers: int | None = None,
    ) -> None:  # fmt: skip
        if id(kernel) not in _signatures:
            _signatures[id(kernel)] = _signature(kernel)
        self.in_order, free = _signatures[id(kernel)]
        self.kernel, self.grid, self.scalars = kernel, grid, scalars
        self.options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
        self.device = torch.cuda.current_device()
        # All that matters of a free size is whether it needs 64 bits.
        settings = [
            x >= 2**31 if is_free and isinstance(x, int) else x
            for x, is_free in zip(scalars, free, strict=True)
        ]
        if len(_compiled) >= _MOST_KEYS:
            _compiled.clear()
        self.binaries = _compiled.setdefault(
            (id(kernel), self.device, warps, stages, registers, *settings), {}
        )

    def __call__(self, *tensors: Pointer | None) -> None:
        """The caller has checked their device: given addresses, Triton does not ask the driver."""
        addresses = [t if t is None else t.data_ptr() for t in tensors]
        key: tuple[object, ...] = tuple([t if t is None else t.dtype for t in tensors])
        if reduce(or_, filter(None, addresses), 0) % 16:  # which is rare
            key += tuple([address and address % 16 for address in addresses])
        if (launcher := self.binaries.get(key)) is not None:
            launcher(self.grid, self.in_order((*addresses, *self.scalars)))
        else:
            arguments = self.in_order(tensors + self.scalars)
            with _compiling:
                compiled = self.kernel[self.grid](*arguments, **self.options)
                self.binaries[key] = compat.triton_launcher(compiled, self.device)
