"""Memory at fixed addresses, for graphs of several sizes that never run at the same time."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


class Buffers:
    """All tensors of one name share memory, so together they need no more than the largest."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.outgrown = 0  # how often a name has moved to larger memory
        self._memory: dict[Hashable, Tensor] = {}

    def get(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """It holds whatever its last user left there."""
        key, size = (name, dtype), math.prod(shape)
        if key in self._memory and len(self._memory[key]) < size:
            self.outgrown += 1
            del self._memory[key]
        if key not in self._memory:
            self._memory[key] = torch.empty(size, dtype=dtype, device=self.device)
        return self._memory[key][:size].view(shape)

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for memory in [*self._memory.values()])
