"""Changing what one instance computes, by giving it a subclass of its class.

Unlike a `forward` set on the instance, this survives DataParallel's shallow copies.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

_MADE: dict[tuple[Any, ...], type[nn.Module]] = {}


def _blank(*recipe: Any) -> nn.Module:
    """Pickles name this function, so it has to keep its name and its module."""
    return object.__new__(subclass(*recipe))


def original_of(made: type) -> Any:
    """The class that `subclass` made this one from, or None."""
    return next((recipe[0] for recipe, cls in _MADE.items() if cls is made), None)


def subclass(original: type[nn.Module], make: Callable[[Any], type], of: type) -> type[nn.Module]:
    """`original` with the methods of `make(of)`, under its own name, which checkpoints record."""
    if (original, make, of) in _MADE:
        return _MADE[original, make, of]
    fast = make(of)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle finds classes by name, and this one's name leads to the original.
        return _blank, (original, make, of), self.__getstate__()

    members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    # A drop-in goes behind the user's class, whose other overrides must keep their precedence.
    bases: tuple[type, ...] = (original, fast)
    if not issubclass(fast, nn.Module):
        bases = (original,)
        members |= {name: value for name, value in vars(fast).items() if name[:2] != "__"}
    made = type(original.__name__, bases, {**members, "__reduce_ex__": reduce})
    return _MADE.setdefault((original, make, of), made)


def forward_owner(cls: type) -> Any:
    """The class in which the `forward` of `cls` was written."""
    return next(ancestor for ancestor in cls.__mro__ if "forward" in vars(ancestor))
