"""`explain`: which path each module takes, and why."""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from ..integrations.torch_nn import DROP_INS
from ..ops import routing


class Step(NamedTuple):
    module: str  # as in `named_modules`
    op: str
    path: str
    reason: str  # empty on the fast path


class Explanation(list[Step]):
    """The steps in the order they ran. Prints as a table."""

    def __repr__(self) -> str:
        rows = [Step("module", "op", "path", "reason")]
        rows += [step._replace(module=step.module or "(model)") for step in self]
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _caller(frame: FrameType | None, names: dict[int, str]) -> str:
    """The module, or part of a spec, that the innermost function takes first.

    Hooks would find it too, but they switch fusion off.
    """
    while frame is not None:
        code = frame.f_code
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        module = getattr(first, "module", None) if isinstance(first, tuple) else first
        if id(module) in names:
            return names[id(module)]
        frame = frame.f_back
    return ""


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call `model(*args, **kwargs)` once, and list each step's (module, op, path, reason).

    `model` may also be a method, such as `model.generate`, or a function.

    The path is "triton" or "cuda" for a kernel, "reference" for its plain-PyTorch twin, "module"
    for a child that was called instead of fused, and "torch" for torch's own `forward`.
    """
    owner = getattr(inspect.unwrap(model), "__self__", model)
    modules = [*owner.named_modules()] if isinstance(owner, nn.Module) else []
    names = {id(module): name for name, module in modules}
    steps = Explanation()

    def record(op: str, path: str, reason: str) -> None:
        steps.append(Step(_caller(inspect.currentframe(), names), op, path, reason))

    previous, routing.observer = routing.observer, record
    try:
        model(*args, **kwargs)
    finally:
        routing.observer = previous
    seen = {step.module for step in steps}
    for name, module in modules:
        stock = isinstance(module, tuple(DROP_INS)) and not isinstance(
            module, tuple(DROP_INS.values())
        )
        if stock and name not in seen and not isinstance(module, nn.LayerNorm):
            own = type(module) not in DROP_INS
            reason = "it has its own forward" if own else "accelerate() was not called on it"
            steps.append(Step(name, type(module).__name__, "torch", reason))
    return steps
