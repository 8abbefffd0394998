"""What transformers' `Trainer` does to a model without telling it."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., object])


def trainer_call(method: str) -> Mapping[str, object] | None:
    """The variables of a method of transformers' `Trainer`, if this thread is inside it."""
    if "transformers.trainer" in sys.modules and not torch.compiler.is_compiling():
        frame = inspect.currentframe()
        while frame and (frame := frame.f_back):
            home = frame.f_globals.get("__name__")
            if frame.f_code.co_name == method and home == "transformers.trainer":
                return frame.f_locals
    return None


class _NoLabel(str):
    def __contains__(self, part: object) -> bool:
        return isinstance(part, str) and part != "label" and super().__contains__(part)


def optional_label(name: str) -> Callable[[_Function], _Function]:
    """`Trainer` evaluates no loss unless it has each argument with "label" in its name.

    This hides one from that search alone. It stays in the signature, which chooses the columns.
    """

    def decorate(forward: _Function) -> _Function:
        signature = inspect.signature(forward)
        parameters = {**signature.parameters}
        parameters[name] = parameters[name].replace(name=_NoLabel(name))
        forward.__signature__ = signature.replace(parameters=[*parameters.values()])  # type: ignore[attr-defined]
        return forward

    return decorate
