"""Noticing any change to a model that could change its description, for less than one costs.

A guard does not know what a family reads. It remembers all that a module tree consists of: each
module's class, attributes, children and hooks, the classes' methods, the configs, and the form of
each parameter and buffer. The check is a few passes in C over live views of those dictionaries.

Tensors are held by neither the guard nor the plan, so one that is replaced is freed at once.
Nor is the root, which owns its guard and would otherwise have to wait for the garbage collector.
"""

from collections.abc import Collection, Iterable
from itertools import chain, compress
from operator import attrgetter, is_

import torch
from torch import Tensor, nn

from ..compat import global_hooks, tensor_tables

_form_of = attrgetter("dtype", "device", "shape")


def _is_plain(parameter: Tensor | None) -> bool:
    """Others, such as a lazy module's, may have no shape or strides. None of them is fused."""
    if parameter is None or type(parameter) not in (nn.Parameter, Tensor):
        return False
    return parameter.layout == torch.strided


def _containers(module: nn.Module) -> Iterable[Collection[object]]:
    """What can change inside a module's attributes, which stay the same objects meanwhile."""
    parameters, buffers = tensor_tables(module)
    for name, value in [*vars(module).items()]:
        if isinstance(value, dict) and value is not parameters and value is not buffers:
            yield value.values()
        elif isinstance(value, list | set):
            yield value
        elif name == "config" and hasattr(value, "__dict__"):
            yield vars(value).values()


class Guard:
    def __init__(self, root: nn.Module, own_attribute: str) -> None:
        """`own_attribute` is that of the root under which this guard will be kept."""
        modules = [*root.modules()]
        self.own_attribute, self.inner = own_attribute, modules[1:]
        self.root_values, self.classes = self._values_of(root), [*map(type, modules)]

        ancestors = {ancestor for kind in self.classes for ancestor in kind.__mro__} - {object}
        containers: list[Collection[object]] = [vars(module).values() for module in self.inner]
        containers += [vars(ancestor).values() for ancestor in ancestors]
        containers += [hooks.values() for hooks in global_hooks()]
        for module in modules:
            containers += _containers(module)
        # Most are tables of hooks, which are empty, and need only stay so.
        self.empty = [container for container in containers if not container]
        self.filled = [container for container in containers if container]
        self.sizes, self.contents = [*map(len, self.filled)], [*chain.from_iterable(self.filled)]

        self.tables = [table.values() for module in modules for table in tensor_tables(module)]
        self.empty += [table for table in self.tables if not table]
        self.tables = [table for table in self.tables if table]
        parameters = [*chain.from_iterable(self.tables)]
        self.kinds, self.plain = [*map(type, parameters)], [*map(_is_plain, parameters)]
        self.forms = self._forms_of(parameters)

    def _values_of(self, root: nn.Module) -> list[object]:
        return [value for name, value in [*vars(root).items()] if name != self.own_attribute]

    def _forms_of(self, parameters: Iterable[object]) -> tuple[list[object], list[object]]:
        """Setting `.data`, as `to` does, changes these and leaves the Parameter the same object."""
        plain = [*compress(parameters, self.plain)]
        return [*map(_form_of, plain)], [*map(Tensor.stride, plain)]  # type: ignore[arg-type]

    def holds(self, root: nn.Module) -> bool:
        """Whether nothing has changed. DataParallel's replicas fail, having other children."""
        values = self._values_of(root)
        if len(values) != len(self.root_values) or not all(map(is_, values, self.root_values)):
            return False
        if any(self.empty) or [*map(len, self.filled)] != self.sizes:
            return False
        if not all(map(is_, chain.from_iterable(self.filled), self.contents)):
            return False
        if [type(root), *map(type, self.inner)] != self.classes:
            return False
        parameters = [*chain.from_iterable(self.tables)]
        return [*map(type, parameters)] == self.kinds and self._forms_of(parameters) == self.forms
