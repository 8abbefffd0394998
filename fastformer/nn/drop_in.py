"""What every drop-in owes to those who treat it as the stock module."""

from functools import wraps
from typing import Any, TypeVar

from torch import nn
from torch.fx import Proxy

from ..compat import is_unpatched

_Class = TypeVar("_Class", bound=type[Any])


def drop_in(cls: _Class) -> _Class:
    """It shows torch's signature, gives way to a patch on torch's class, and is a leaf for fx."""
    stock: Any = cls.__base__
    forward = cls.forward

    @wraps(forward)
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for argument in args[:1] or kwargs.values():
            if isinstance(argument, Proxy):
                tracer: Any = argument.tracer
                if self is tracer.root or type(self).forward is not call:
                    return stock.forward(self, *args, **kwargs)  # fx would trace through torch's
                return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        if not is_unpatched(stock):
            kwargs.pop("_padding_is_read", None)
            return stock.forward(self, *args, **kwargs)
        return forward(self, *args, **kwargs)

    cls.forward, cls._stock_class = call, stock
    if "__init__" in vars(cls):  # `skip_init` and `help` rely on the signature
        cls.__init__.__wrapped__ = stock.__init__
    return cls
