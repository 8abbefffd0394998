"""Whether a function is still the one that its library wrote. One that is gone is not."""

import inspect
import sys

import torch
from torch import nn

from .compiler import constant_when_compiled

_unpatched: dict[object, bool] = {}
# The methods that the `forward` of torch's layers calls, whatever this version has named them.
_LAYER_STEPS = tuple(
    {
        name: None
        for layer in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
        for name, member in vars(layer).items()
        if inspect.isfunction(member) and name != "forward" and not name.startswith("__")
    }
)


def _comes_from(function: object, libraries: set[str]) -> bool:
    """Whether it, and all that it wraps, was written there. `__module__` is copied by wrappers."""
    while function is not None:
        home = getattr(function, "__globals__", {}).get("__name__", "")
        function = getattr(function, "__wrapped__", None)
        # Transformers puts a wrapper of the hub's package on some of its own classes.
        from_the_hub = home.startswith("kernels.") and home.endswith(".layer") and function
        if not (from_the_hub or home.partition(".")[0] in libraries):
            return False
    return True


@constant_when_compiled
def is_unpatched(kind: type, method: str = "forward") -> bool:
    """Whether the class's method, and all that wraps it, is still its own library's."""
    if (function := getattr(kind, method, None)) is None:
        return False
    if function not in _unpatched:
        owner = next(cls for cls in kind.__mro__ if method in vars(cls))
        libraries = {owner.__module__.partition(".")[0], "torch", "fastformer"}
        _unpatched[function] = _comes_from(function, libraries)
    return _unpatched[function]


@constant_when_compiled
def is_own_function(module_name: str, name: str) -> bool:
    """Whether a Python module of transformers still has its own function of this name."""
    function = getattr(sys.modules[module_name], name, None)
    if isinstance(function, torch.jit.ScriptFunction):  # as some of DeBERTa's are
        return function.name == name
    if isinstance(function, nn.Module):  # as the hub's package makes it, if that is installed
        return type(function).__module__ == module_name
    return getattr(function, "__name__", None) == name and _comes_from(function, {"transformers"})


@constant_when_compiled
def replaced_function(module_name: str, names: tuple[str, ...]) -> str | None:
    """The first of these that the Python module has, and that is no longer its own."""
    present = [name for name in names if name in vars(sys.modules[module_name])]
    return next((name for name in present if not is_own_function(module_name, name)), None)


def overrides_blocks(layer: nn.Module, base: type) -> bool:
    """Whether a layer replaces one of the steps of torch's `forward`, as subclasses often do."""
    kind, own = type(layer), layer.__dict__
    for name in _LAYER_STEPS:
        if name in own or getattr(kind, name, None) is not getattr(base, name, None):
            return True
        if hasattr(base, name) and not is_unpatched(base, name):
            return True
    return False
