"""Noticing any change to a model that could change its description, for less than one costs.

A guard does not know what a family reads. It remembers each module's class, attributes, children
and hooks, the classes' methods, the configs, and the form of each parameter and buffer. The check
is a few passes over those dictionaries, none of them a loop in Python.

It looks into a module's lists, dicts and config, and no deeper. A family that depends on anything
deeper has to read it on every call.

Neither the guard nor the plan holds a parameter or a buffer, so one that is replaced is freed at
once. Nor do they hold the root, which would otherwise have to wait for the garbage collector. A
tensor that is a plain attribute counts like any other, so pruning, which sets a new one in each
call, has its model described again each time.
"""

import gc
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from itertools import chain, compress
from operator import attrgetter, is_
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..compat import form_check, global_hooks, tables_that_no_call_reads, tensor_tables
from ..native.extension import values_are_identical

_Result = TypeVar("_Result")
_form_of = attrgetter("dtype", "device", "shape")
_UNREAD = tables_that_no_call_reads()
Memo = dict[Hashable, object]  # what has been worked out since a guard was made


def remembered(
    memo: Memo | None, function: Callable[..., _Result], subject: object, *args: Hashable
) -> _Result:
    """`function(subject, *args)`. Like the guard, its result may hold no parameter or root."""
    if memo is None:
        return function(subject, *args)
    if (function, args) not in memo:
        memo[function, args] = function(subject, *args)
    return cast(_Result, memo[function, args])


def _is_plain(parameter: Tensor | None) -> bool:
    """Others, such as a lazy module's, may have no shape or strides. None of them is fused."""
    if parameter is None or type(parameter) not in (nn.Parameter, Tensor):
        return False
    return parameter.layout == torch.strided


def _forms_of(tensors: Sequence[Tensor]) -> tuple[list[object], list[object]]:
    """Setting `.data`, as `to` does, changes these and leaves the Parameter the same object."""
    return [*map(_form_of, tensors)], [*map(Tensor.stride, tensors)]


def _containers(module: nn.Module) -> Iterable[Collection[object]]:
    """What can change inside a module's attributes, which stay the same objects meanwhile."""
    parameters, buffers = tensor_tables(module)
    for name, value in [*vars(module).items()]:
        if value is parameters or value is buffers:  # the guard may not hold their tensors
            continue
        if name in _UNREAD:
            continue
        if isinstance(value, dict | list | set):
            yield value
        elif name == "config" and hasattr(value, "__dict__"):
            yield vars(value)


class _Contents:
    """What some dicts, lists and sets hold. An object that is merely equal counts as a change."""

    def __init__(self, containers: Iterable[Collection[object]]) -> None:
        self.empty: list[Collection[object]] = []  # most are tables of hooks, and need only stay so
        self.dicts: list[dict[object, object]] = []
        self.others: list[Collection[object]] = []
        for container in containers:
            if not container:
                self.empty.append(container)
            elif type(container) is dict:
                self.dicts.append(container)
            elif isinstance(container, Mapping):
                self.others.append(container.values())
            else:
                self.others.append(container)
        self.sizes = [*map(len, self.dicts), *map(len, self.others)]
        self.in_dicts = [*chain.from_iterable(map(dict.values, self.dicts))]
        self.in_others = [*chain.from_iterable(self.others)]

    def are_the_same(self) -> bool:
        if any(self.empty) or [*map(len, self.dicts), *map(len, self.others)] != self.sizes:
            return False
        if not all(map(is_, chain.from_iterable(self.others), self.in_others)):
            return False
        return values_are_identical(self.dicts, self.in_dicts)


class Guard:
    def __init__(
        self, root: nn.Module, own_attribute: str, without: nn.Module | None = None
    ) -> None:
        """`own_attribute` is that of the root under which this guard will be kept.

        `without` is a part of the root that has a guard of its own.
        """
        modules = [
            module for _, module in root.named_modules(None if without is None else {without})
        ]
        self.own_attribute, self.inner = own_attribute, modules[1:]
        self.root_values, self.classes = self._values_of(root), [*map(type, modules)]

        ancestors = {ancestor for kind in self.classes for ancestor in kind.__mro__} - {object}
        tables = [table for module in modules for table in tensor_tables(module)]
        self.contents = _Contents(
            chain(
                map(vars, self.inner),
                gc.get_referents(*map(vars, ancestors)),  # the dict behind each read-only view
                global_hooks(),
                *map(_containers, modules),
                (table for table in tables if not table),
            )
        )
        self.tables: list[Iterable[Any]] = [table.values() for table in tables if table]
        parameters = [*chain.from_iterable(self.tables)]
        self.kinds, self.plain = [*map(type, parameters)], [*map(_is_plain, parameters)]
        self.forms = _forms_of(plain := [*compress(parameters, self.plain)])
        self.quick_check = form_check(plain)

    def _values_of(self, root: nn.Module) -> list[object]:
        return [value for name, value in [*vars(root).items()] if name != self.own_attribute]

    def _keep_their_forms(self, tensors: Sequence[Tensor]) -> bool:
        if self.quick_check(*tensors):
            return True
        if _forms_of(tensors) != self.forms:
            return False
        self.quick_check = form_check(tensors)
        return True

    def holds(self, root: nn.Module) -> bool:
        """Whether nothing has changed. DataParallel's replicas fail, having other children."""
        values = self._values_of(root)
        if len(values) != len(self.root_values) or not all(map(is_, values, self.root_values)):
            return False
        if not self.contents.are_the_same():
            return False
        if [type(root), *map(type, self.inner)] != self.classes:
            return False
        parameters = [*chain.from_iterable(self.tables)]
        if [*map(type, parameters)] != self.kinds:
            return False
        return self._keep_their_forms([*compress(parameters, self.plain)])
