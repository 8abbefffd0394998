"""Changing what one instance computes, by giving it a subclass of its class.

Unlike a `forward` set on the instance, this survives DataParallel's shallow copies.
"""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from torch import nn

Module = type[nn.Module]
MakeMixin = Callable[[Module], type]
_Original = TypeVar("_Original", bound=nn.Module)
_Method = Callable[..., object]

_MADE: dict[tuple[Module, MakeMixin, Module], type] = {}
_PLUMBING = {*vars(type("Empty", (), {}))}  # what every class has of itself


def _blank(original: Module, make: MakeMixin, of: Module) -> nn.Module:
    """Pickles name this function, so it has to keep its name and its module."""
    return object.__new__(subclass(original, make, of))


def original_of(made: type) -> Module | None:
    """The class that `subclass` made this one from, or None."""
    return next((recipe[0] for recipe, cls in _MADE.items() if cls is made), None)


def _until_restored(method: _Method, original: Module, name: str) -> _Method:
    """A wrapper may keep the bound method, as Accelerate's autocast does, and outlast our class."""

    def call(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        current = getattr(original, name) if type(self) is original else method
        return current(self, *args, **kwargs)

    # `torch.compile` limits the recompilations of each code object, so no two methods share one.
    call.__code__ = call.__code__.replace(co_name=name)
    return wraps(method)(call)


def subclass(original: type[_Original], make: MakeMixin, of: Module) -> type[_Original]:
    """`original` with the methods of `make(of)`, under its own name, which checkpoints record."""
    if (original, make, of) in _MADE:
        return _MADE[original, make, of]
    fast = make(of)

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        # Pickle finds classes by name, and this one's name leads to the original.
        return _blank, (original, make, of), self.__getstate__()

    members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    # A drop-in goes behind the user's class, whose other overrides must keep their precedence.
    bases: tuple[type, ...] = (original, fast)
    if not issubclass(fast, nn.Module):
        bases = (original,)
        members |= {name: value for name, value in vars(fast).items() if name not in _PLUMBING}
        for name in members.keys() & ("forward", "generate"):
            members[name] = _until_restored(members[name], original, name)
    made = type(original.__name__, bases, {**members, "__reduce_ex__": reduce})
    return _MADE.setdefault((original, make, of), made)


def like_method_of(original: Module, name: str) -> Callable[[_Method], _Method]:
    """`functools.wraps` for the override of a method that a newer library may have dropped."""
    stock = getattr(original, name, None)
    return (lambda method: method) if stock is None else wraps(stock)


def forward_owner(cls: Module) -> Module:
    """The class in which the `forward` of `cls` was written."""
    return next(ancestor for ancestor in cls.__mro__ if "forward" in vars(ancestor))
