"""Changing what one instance computes, by giving it a subclass of its class.

Unlike a `forward` set on the instance, this survives DataParallel's shallow copies.
"""

from functools import cache
from typing import Any

from torch import nn


def _blank(original: type[nn.Module], fast: type) -> nn.Module:
    return object.__new__(subclass(original, fast))


@cache
def subclass(original: type[nn.Module], fast: type) -> type[nn.Module]:
    """`original` with the methods of `fast`, under its own name, which checkpoints record."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle finds classes by name, and this one's name leads to the original.
        return _blank, (original, fast), self.__getstate__()

    members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    # A drop-in goes behind the user's class, whose other overrides must keep their precedence.
    bases = (original, fast) if issubclass(fast, nn.Module) else (fast, original)
    return type(original.__name__, bases, {**members, "__reduce_ex__": reduce})
