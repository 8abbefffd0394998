"""Everything about some bound plans and modules that a captured graph would bake in.

Most of it changes only when a guard fails, and so is worked out once for each plan. A call reads
just what no guard watches: the tensors' addresses, and which of them train.
"""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..compat import has_hooks, parametrization_obstacle, tensor_tables
from ..engine.backends.table import Bound
from ..engine.plan import Call
from ..locks import fork_safe_lock

_BOOKKEEPING = vars(nn.Module()).keys()
_COMPUTED = "a weight is computed anew for each call"


class Token:
    """Stands for a long tuple of settings, and is far quicker to hash and to compare."""


_tokens: weakref.WeakValueDictionary[Hashable, Token] = weakref.WeakValueDictionary()
_lock = fork_safe_lock()


def _token(settings: Hashable) -> Token:
    """Equal settings get the same one, so a graph outlasts a switch to `eval()` and back."""
    with _lock:
        return _tokens.setdefault(settings, Token())


def _forms(tensors: Iterable[Tensor]) -> Hashable:
    return tuple([(x.dtype, x.shape, x.stride()) for x in tensors])


def _tensors_in(tables: Iterable[Iterable[Tensor | None]]) -> list[Tensor]:
    return [x for table in tables for x in table if x is not None]


class Modules(NamedTuple):
    """Some modules that a graph calls. It holds for as long as a guard on them does."""

    settings: Token
    # Live views of the modules' own tables, so a tensor that is replaced shows here.
    parameter_tables: list[Iterable[Tensor | None]]
    buffer_tables: list[Iterable[Tensor | None]]
    are_parametrized: bool


def summarize(roots: Iterable[nn.Module]) -> Modules | str:
    """Returns a reason if no graph can stand in for them."""
    settings: list[object] = []
    parameter_tables: list[Iterable[Tensor | None]] = []
    buffer_tables: list[Iterable[Tensor | None]] = []
    modules = [one for root in roots for one in root.named_modules()]
    for path, module in modules:
        if has_hooks(module):
            return "a module has hooks, which a replay would skip"
        # Any attribute may matter: an adapter is switched through one.
        own = [value for name, value in vars(module).items() if name not in _BOOKKEEPING]
        plain_tensors = [value for value in own if isinstance(value, Tensor)]
        others = [value for value in own if not isinstance(value, Tensor)]
        settings += path, type(module), module.training, repr(others)
        parameters, buffers = tensor_tables(module)
        parameter_tables += [parameters.values()] if parameters else []
        buffer_tables += [[*plain_tensors]] if plain_tensors else []
        buffer_tables += [buffers.values()] if buffers else []
    if not all(isinstance(x, nn.Parameter) for x in _tensors_in(parameter_tables)):
        return _COMPUTED
    settings += [_forms(_tensors_in(parameter_tables + buffer_tables))]
    parametrized = any(is_parametrized(module) for _, module in modules)
    return Modules(_token(tuple(settings)), parameter_tables, buffer_tables, parametrized)


class _Summary(NamedTuple):
    """Of a bound plan."""

    settings: Token
    called: Modules


def _parameters(bound: Bound) -> Sequence[Tensor]:
    """The buckets of a position bias have a slot too, and are no parameter."""
    if bound.plan.position_bias is None:
        return bound.weights
    buckets = bound.plan.position_bias[1]
    return [*bound.weights[:buckets], *bound.weights[buckets + 1 :]]


def _summary(bound: Bound) -> _Summary | str:
    calls = [op for op in bound.plan.ops if type(op) is Call]
    if whole := next((op for op in calls if op.takes_context), None):
        return whole.reason if whole.role == "epilogue" else "a layer is sharded"
    if not all(isinstance(x, nn.Parameter) for x in _parameters(bound)):
        return _COMPUTED
    called = summarize(one for one in bound.callables if isinstance(one, nn.Module))
    if isinstance(called, str):
        return called
    functions = [one for one in bound.callables if not isinstance(one, nn.Module)]
    settings = (bound.plan, _forms(bound.weights), called.settings, *functions)
    return _Summary(_token(settings), called)


class Fingerprint(NamedTuple):
    addresses: tuple[int, ...]  # of all that it reads, beside its inputs
    settings: Hashable  # a graph with other settings may be wanted again, as after `train()`
    parameters: list[Tensor]  # one that is used twice comes twice
    buffers: list[Tensor]  # of the modules that are called


def fingerprint(bounds: Sequence[Bound], others: Sequence[Modules] = ()) -> Fingerprint | str:
    """Returns a reason if no graph can stand in for them."""
    settings, called = [one.settings for one in others], [*others]
    parameters: list[Tensor] = []
    constants: list[Tensor] = []
    for bound in bounds:
        if isinstance(summary := bound.remember(_summary), str):
            return summary
        settings.append(summary.settings)
        called.append(summary.called)
        parameters += _parameters(bound)
        constants += _tensors_in(bound.matrices.values())
        constants += [bound.weights[slot] for slot in bound.plan.position_bias or ()]
    if any(one.are_parametrized for one in called) and (reason := parametrization_obstacle()):
        return reason
    parameters += _tensors_in(chain(*[one.parameter_tables for one in called]))
    buffers = _tensors_in(chain(*[one.buffer_tables for one in called]))
    addresses = tuple(map(Tensor.data_ptr, parameters + buffers + constants))
    return Fingerprint(addresses, tuple(settings), parameters, buffers)
