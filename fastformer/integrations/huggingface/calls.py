"""What the `forward` of every family does with a call: its arguments, and the way back to stock."""

import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor, nn

from ...compat import DynamicModule as Module
from ...compat import constant_when_compiled
from ...engine.frozen import refuse_without_originals
from ...engine.layout import Layout
from ...engine.ledger import retry_without_graphs
from ...engine.stack import Stack
from ...engine.state import count_eager, state_of, view_graphs, warn_once
from ...ops import routing
from .family import Arguments

_Result = TypeVar("_Result")
CACHE_NAMES = ("cache", "past_key_values")  # the second is from before transformers renamed it
CACHE_BY_DEFAULT = "a cache has to be returned: pass use_cache=False if none is needed"
# What transformers' flash attention is handed and reads, without naming it in a signature.
_FLASH_OPTIONS = {"deterministic", "target_dtype", "use_top_left_mask", "sliding_window", "s_aux"}


def parameter_names(forward: Callable[..., object]) -> list[str]:
    """Those after `self` that an argument can be given to by position."""
    parameters = [*inspect.signature(forward).parameters.values()][1:]
    return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]


def by_name(names: Sequence[str], args: Sequence[object], kwargs: Arguments) -> Arguments | None:
    """None if one is spare or given twice, which the original `forward` then tells the caller."""
    given = dict(zip(names, args))
    return given | kwargs if len(given) == len(args) and not given.keys() & kwargs.keys() else None


def without_nones(arguments: Arguments) -> Arguments:
    return {name: value for name, value in arguments.items() if value is not None}


def gives_a_cache(arguments: Arguments) -> bool:
    return any(name in arguments for name in CACHE_NAMES)


def option(model: nn.Module, arguments: Arguments, name: str, default: object = False) -> object:
    """The call's setting, or else the config's."""
    return arguments[name] if name in arguments else getattr(model.config, name, default)


def _names_in(function: Callable[..., object]) -> set[str]:
    """Those of its parameters, and the strings that it could look up among its `kwargs`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return set()
    strings = [constant for constant in code.co_consts if isinstance(constant, str)]
    return {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *strings}


@cache
def _read_below(stock: type) -> set[str]:
    """Every keyword that can mean something to a base model, its layers or its attention."""
    import transformers

    home = sys.modules[stock.__module__]
    classes = [one for one in vars(home).values() if inspect.isclass(one)]
    parts = [
        one for one in classes if issubclass(one, nn.Module) and not hasattr(one, "base_model")
    ]
    functions = [vars(stock)["forward"], *[one.forward for one in parts]]
    functions += [*transformers.AttentionInterface().values()]
    functions += [one for name, one in vars(home).items() if name.endswith("attention_forward")]
    return _FLASH_OPTIONS.union(*map(_names_in, functions))


@constant_when_compiled
def _is_ignored(stock: type, name: str) -> bool:
    takes_any = inspect.getfullargspec(inspect.unwrap(vars(stock)["forward"])).varkw is not None
    return takes_any and not name.startswith("output_") and name not in _read_below(stock)


def uncovered_argument(
    stock: type[nn.Module], arguments: Arguments, covered: Collection[str]
) -> str | None:
    """An argument that stock passes over, as it does `labels` in an encoder, is no reason."""
    for name in arguments:
        if name not in covered and not _is_ignored(stock, name):
            return f"the argument {name} is not covered"
    return None


def with_retry(model: nn.Module, work: Callable[[], _Result]) -> _Result:
    """`work()`, once more without graphs if the GPU runs out of memory.

    In training only a stack is tried again, which has its seeds. The embeddings would drop anew.
    """
    return work() if torch.compiler.is_compiling() or model.training else retry_without_graphs(work)


def note_fallback(
    model: Module, reason: str, has_padding: bool, always_warns: bool = False
) -> None:
    """The call goes to the original `forward`. Warns of what that undoes."""
    routing.note("model", "transformers", reason, model)
    state = state_of(model)
    if not torch.compiler.is_compiling():
        refuse_without_originals(state.frozen, reason)
    asked = ["skip_padding"] * (has_padding and state.options.skip_padding)
    asked += ["graphs"] * (state.graphs is not None or view_graphs() is not None)
    if asked or always_warns or state.frozen is not None:
        feature = "freeze" if state.frozen is not None else " or ".join(asked) or "accelerate"
        warn_once(state.warned, feature, f"the original forward runs: {reason}")
    if "graphs" in asked and not torch.compiler.is_compiling() and model.device.type == "cuda":
        count_eager(state, f"the original forward runs: {reason}")


def note_read_padding(stack: Stack) -> None:
    reason = "the task head reads the padded positions"
    routing.note("packing", "padded", reason, stack.module)
    stack.warn_of_padding(reason)


def zero_padding(output: Module, layout: Layout) -> None:
    """Give the original's output the zeros that skipping the padding promises."""
    last = output.last_hidden_state

    def zeroed(state: Tensor | None) -> Tensor | None:
        if state is last:  # stock returns one tensor under both names
            return output.last_hidden_state
        return None if state is None else layout.output(state)

    output.last_hidden_state = layout.output(last)
    if output.hidden_states is not None:
        output.hidden_states = tuple([zeroed(state) for state in output.hidden_states])  # type: ignore[assignment]
