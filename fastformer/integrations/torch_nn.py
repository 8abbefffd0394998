"""Turning torch.nn's modules into the drop-ins, in place."""

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .. import nn as drop_ins
from ..compat import has_own_forward, is_unpatched
from ..engine.state import set_options
from ..nn.layers import keeps_blocks
from .subclassing import subclass

DROP_INS: dict[type[nn.Module], type[nn.Module]] = {
    getattr(nn, name): getattr(drop_ins, name) for name in drop_ins.__all__
}
_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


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
        if skip_padding and type(module).forward is fast.forward and hasattr(fast, "_stacks"):
            set_options(module, skip_padding=True)
        return isinstance(module, fast)
    return False


def fallback_reason(module: nn.Module) -> str | None:
    """Why one of torch's Transformer modules does not run our `forward`, if it does not."""
    for stock, fast in DROP_INS.items():
        if not isinstance(module, stock) or stock is nn.LayerNorm:
            continue
        if has_own_forward(module) or type(module).forward not in (stock.forward, fast.forward):
            return "it has its own forward"
        if not is_unpatched(stock):
            return f"the forward of torch's {stock.__name__} has been patched"
        if isinstance(module, _LAYERS) and not keeps_blocks(module):
            return "it replaces one of the steps of torch's forward"
        if not isinstance(module, fast):
            return (
                "it is parametrised"
                if is_parametrized(module)
                else "accelerate() was not called on it"
            )
    return None
