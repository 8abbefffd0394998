"""What every drop-in owes to those who treat it as the stock module."""

from functools import wraps
from typing import TypeVar

from torch import nn
from torch.fx import Proxy, Tracer

from ..compat import is_unpatched
from ..ops import routing

_Class = TypeVar("_Class", bound=type[nn.Module])


def drop_in(cls: _Class) -> _Class:
    """It shows torch's signature, gives way to a patch on torch's class, and is a leaf for fx."""
    stock = cls.__mro__[1]
    assert issubclass(stock, nn.Module)
    forward = cls.forward

    @wraps(forward)
    def call(self: nn.Module, *args: object, **kwargs: object) -> object:
        for argument in args[:1] or kwargs.values():
            if isinstance(argument, Proxy):
                tracer = argument.tracer
                if (
                    not isinstance(tracer, Tracer)
                    or self is tracer.root
                    or type(self).forward is not call
                ):
                    return stock.forward(self, *args, **kwargs)  # fx would trace through torch's
                return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        # A wrapper may keep this bound method after `restore` has given the module its stock class.
        if not is_unpatched(stock) or not isinstance(self, cls):
            kwargs.pop("_padding_is_read", None)
            return stock.forward(self, *args, **kwargs)
        if routing.observers:
            with routing.inside(self):
                return forward(self, *args, **kwargs)
        return forward(self, *args, **kwargs)

    cls.forward, cls._stock_class = call, stock  # type: ignore[attr-defined]
    if "__init__" in vars(cls):  # `skip_init` and `help` rely on the signature
        cls.__init__.__wrapped__ = stock.__init__  # type: ignore[attr-defined]
    return cls
