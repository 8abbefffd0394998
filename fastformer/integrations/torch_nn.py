"""Turning torch.nn's modules into the drop-ins, in place."""

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .. import nn as drop_ins
from .subclassing import subclass

DROP_INS: dict[type[nn.Module], type[nn.Module]] = {
    getattr(nn, name): getattr(drop_ins, name) for name in drop_ins.__all__
}


def drop_in(stock: type[nn.Module]) -> type:
    return DROP_INS[stock]


def convert(module: nn.Module, skip_padding: bool) -> bool:
    """Convert one module, not its children. Returns whether it is a drop-in now."""
    for stock, fast in DROP_INS.items():
        if not isinstance(module, stock):
            continue
        if type(module) is stock:
            module.__class__ = fast
        # Removing a parametrisation restores the class's first base, so that must not change.
        elif type(module).forward is stock.forward and not is_parametrized(module):
            module.__class__ = subclass(type(module), drop_in, stock)
        if skip_padding and type(module).forward is fast.forward and hasattr(fast, "_skip_padding"):
            module._skip_padding = True  # type: ignore[assignment]
        return isinstance(module, fast)
    return False
