"""`torch.fx` records torch's own modules as single calls, and has to treat the drop-ins alike."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import nn
from torch.fx import Proxy

_Forward = TypeVar("_Forward", bound=Callable[..., Any])


def leaf_for_fx(forward: _Forward) -> _Forward:
    @wraps(forward)
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for argument in args[:1] or kwargs.values():
            if isinstance(argument, Proxy):
                return _record(self, argument.tracer, args, kwargs)
        return forward(self, *args, **kwargs)

    return cast(_Forward, call)


def _record(module: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    stock: Any = next(cls for cls in type(module).__mro__ if cls.__module__.startswith("torch.nn."))
    ours = type(module).forward.__module__.startswith("fastformer.")
    if module is tracer.root or not ours:  # it is being traced through, as torch's would be
        return stock.forward(module, *args, **kwargs)
    return tracer.create_proxy("call_module", tracer.path_of_module(module), args, kwargs)
