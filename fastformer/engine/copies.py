"""Copies of weights that last between calls, and how they notice that an original has changed.

Torch counts most writes to a tensor. It does not count those through `.data` or NumPy, nor those of
fused optimizers and some multi-tensor ops. These change nearly every value of a weight, so some
hundred values, spread over each weight, are compared with what they were.
"""

import ctypes
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from ..compat import current_stream, version_of
from ..ops import routing
from .backends.table import PackedMatrix
from .weights import Linears, Matrix, join, refill, shares

_SAMPLES = 256


def tensors_of(groups: Sequence[Linears]) -> list[Tensor]:
    return [x for linears in groups for linear in linears for x in linear if x is not None]


def identity(tensors: Sequence[Tensor]) -> Hashable:
    """Equal while they are the same memory, read in the same way."""
    return tuple([(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in tensors])


def _sampled(x: Tensor) -> np.ndarray:
    """A view that does not own the memory, and so does not keep a replaced weight alive.

    Its step is odd, so that it meets every column of a matrix of the usual widths.
    """
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    memory = (ctypes.c_char * (span * x.itemsize)).from_address(x.data_ptr())
    step = max((span // _SAMPLES - 1) | 1, 1)
    return np.frombuffer(memoryview(memory), f"u{x.itemsize}")[::-step]


class PackedCopies:
    """On the CPU, in a back end's own layout. They cannot be renewed in place."""

    watchers: Sequence[object] = ()

    def __init__(
        self, key: Hashable, groups: Sequence[Linears], pack: Callable[[Matrix], PackedMatrix]
    ) -> None:
        tensors = tensors_of(groups)
        self.key, self.samples = key, [_sampled(x) for x in tensors if x.numel()]
        self.stamp = self._stamp(tensors)
        self.matrices = [pack(join([linears], None)[0]) for linears in groups]

    def _stamp(self, tensors: Sequence[Tensor]) -> Hashable:
        return (*map(version_of, tensors), *map(np.ndarray.tobytes, self.samples))

    def refresh(self, groups: Sequence[Linears], tensors: Sequence[Tensor]) -> bool:
        """Whether they still hold. The caller has checked the `key`, so the samples are safe."""
        return self._stamp(tensors) == self.stamp


class DeviceCopies:
    """On a GPU. They are renewed where they are, with no wait, so graphs go on reading them."""

    watchers: Sequence[object] = ()

    def __init__(self, key: Hashable, groups: Sequence[Linears], dtype: torch.dtype | None) -> None:
        self.key, self.matrices = key, []
        # For each stream, the versions that it has seen and its kernels that look for other writes.
        self.watches: dict[int, tuple[list[int], list[kernels.renewal.Renewal]]] = {}
        if groups:
            device = groups[0][0].weight.device
            with torch.cuda.device(device):
                self.matrices = join(groups, dtype)
                self.refresh(groups, tensors_of(groups))
            torch.cuda.current_stream(device).synchronize()  # other threads have other streams

    def refresh(self, groups: Sequence[Linears], tensors: Sequence[Tensor]) -> bool:
        if not tensors:
            return True
        stream, versions = current_stream(tensors[0].get_device()), [*map(version_of, tensors)]
        seen, renewals = self.watches.get(stream, (None, []))
        if versions != seen or not renewals:  # without the kernel, every call copies
            found = shares(self.matrices, groups)
            refill(found)
            watchable = all(x.is_contiguous() for x in tensors)
            if not renewals and watchable and routing.triton_obstacle(tensors[0]) is None:
                renewals = [kernels.renewal.Renewal(*pairs, _SAMPLES) for pairs in found.values()]
            self.watches[stream] = versions, renewals
        for renewal in renewals:
            renewal()
        return True
