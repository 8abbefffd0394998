"""`explain`: which path each module takes, and why."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import nn

from ..compat import has_own_forward, missing_features
from ..engine.ledger import Ledger
from ..engine.state import state_of
from ..graphs import unwrapped
from ..integrations import huggingface, torch_nn
from ..kernels import tuned
from ..ops import hand_offs, routing


class Step(NamedTuple):
    module: str  # as in `named_modules`
    op: str
    path: str
    reason: str  # empty on the fast path


class Explanation(list[Step]):
    """The steps in the order they ran. Prints as a table, in which a repeated step stands once."""

    def __repr__(self) -> str:
        rows = [step._replace(module=step.module or "(model)") for step in dict.fromkeys(self)]
        return as_table([Step._fields, *rows])


def as_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def owner_of(function: object) -> nn.Module | None:
    """The module itself, or the one that a method belongs to, through any wrappers."""
    while function is not None and not isinstance(function, nn.Module):
        inner = (getattr(function, name, None) for name in ("__self__", "func", "__wrapped__"))
        function = next((one for one in inner if one is not None), None)
    return None if function is None else unwrapped(function)


def _account(name: str, ledger: Ledger) -> list[Step]:
    """How a stack's calls have gone since it got its graphs."""
    eager = ledger.eager.copy()
    if not (ledger.captures or ledger.replays or eager):
        return []
    mib = sum(holder.reserved_bytes() for holder in ledger.holders()) / 2**20
    counts = f"captures: {ledger.captures}, replays: {ledger.replays}, eager calls: {eager.total()}"
    lines = [f"{counts}, memory held: {mib:.0f} MiB"]
    lines += [f"{count} eager, since {reason}" for reason, count in eager.most_common()]
    return [Step(name, "graphs", "so far", line) for line in lines]


def explain(model: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Call a model once, and list each step's (module, op, path, reason). It prints as a table.

    The path is "triton" or "cuda" for a kernel, "reference" for plain PyTorch, "module" for a
    child that was called instead of fused, and "torch" or "transformers" for the stock `forward`.
    Other steps say whether the batch was "packed" or "padded", a layer "unfused", a graph
    "replayed" or "eager", the weights "frozen" or "unfrozen", and the kernels "tuned".
    A feature is "unavailable" if it needs a private name that another library no longer has.
    Last come each stack's captures, replays and eager calls "so far", and its graphs' memory.

    Args:
        model: A module, a method such as `model.generate`, or a function.
        *args, **kwargs: What it is called with.

    Example:
        >>> fastformer.explain(fastformer.nn.LayerNorm(8), torch.randn(2, 8))[0].op
        'add_norm'
    """
    return steps_of(partial(model, *args, **kwargs), owner_of(model))


def steps_of(call: Callable[[], object], owner: nn.Module | None) -> Explanation:
    """`owner` is the model from which the modules' names lead."""
    modules = [] if owner is None else [*owner.named_modules()]
    names = {id(module): name for name, module in modules}
    steps = Explanation()

    def record(op: str, path: str, reason: str) -> None:
        module, below = routing.location()  # an op of a plan knows its path from its stack
        name = ".".join(filter(None, (names.get(id(module), ""), below)))
        steps.append(Step(name, op, path, reason))

    with routing.observing(record):
        call()
    seen = {step.module for step in steps if step.path in ("torch", "transformers")}
    for name, module in modules:
        if huggingface.is_base_model(module):
            inside = any(step.module.startswith(name) for step in steps)
            path, reason = "transformers", None if inside else huggingface.fallback_reason(module)
        else:
            # An EncoderDecoder runs stock modules on the engine without converting them.
            stock = type(module) in torch_nn.DROP_INS and not has_own_forward(module)
            ran = stock and any(f"{s.module}.".startswith(f"{name}.") for s in steps)
            path, reason = "torch", None if ran else torch_nn.fallback_reason(module)
        if reason and name not in seen:
            steps.append(Step(name, type(module).__name__, path, reason))
    if any(step.path in ("triton", "cuda") or hand_offs.TUNED in step.reason for step in steps):
        steps += [Step("", "tuning", "tuned", f"by {table}") for table in tuned.paths_in_use()]
    steps += [step for name, one in modules for step in _account(name, state_of(one).ledger)]
    steps += [Step("", feature, "unavailable", reason) for feature, reason in missing_features()]
    return steps
