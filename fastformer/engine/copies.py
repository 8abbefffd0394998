"""Copies of weights that last between calls, and how they notice that an original has changed.

Torch counts most writes to a tensor. It does not count those through `.data` or NumPy, nor those of
fused optimizers and some multi-tensor ops. These change nearly every value of a weight, so some
hundred values, spread over each weight, are compared with what they were.
"""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from ..compat import current_stream, versions_of
from ..native.addresses import identity
from ..ops import routing
from .backends.table import Pack, PackedWeights
from .freed import FreedWeight
from .plan import Op, Project, Slot
from .weights import Linears, Matrix, base_linears, join, linears_of, parts_of, refill, shares

_SAMPLES = 256
_RUN = 8  # on the CPU, so many neighbouring values are sampled together


class Originals(NamedTuple):
    """The weights of all Projects among `ops`. What follows a Project can shape its copy."""

    ops: Sequence[Op]
    weights: Sequence[Tensor]
    # The stack's cached sections. While they are the same list its guard has held, so the ops are
    # the same, and no weight's class or shape needs a second check.
    sections: object | None = None

    def projects(self) -> list[Hashable]:
        """Copies go by a Project's number, which shifts when an earlier Linear gains a hook."""
        return [(op.number, op.rows, op.merged) for op in self.ops if type(op) is Project]

    def slots(self) -> list[Slot]:
        return [slot for op in self.ops if type(op) is Project for slot in op.slots]

    def tensors(self) -> list[Tensor]:
        return [self.weights[slot] for slot in self.slots()]

    def groups(self, dtype: torch.dtype | None) -> dict[int, Linears]:
        """Weights with merged adapters come in `dtype`, if that is given.

        Layers that share their weights get the same tensors, and so one copy.
        """
        groups: dict[int, Linears] = {}
        made: dict[Hashable, Linears] = {}
        for op in [op for op in self.ops if type(op) is Project]:
            merges = [(adapter.linear, scale) for adapter, scale in op.merged]
            key = (op.rows, *merges, *[id(self.weights[slot]) for slot in op.slots])
            if key not in made:
                made[key] = linears_of(op, self.weights, dtype=dtype)
            groups[op.number] = made[key]
        return groups


def tensors_of(linears: Linears) -> list[Tensor]:
    return [x for linear in linears for x in linear if x is not None]


def _sampled(x: Tensor) -> np.ndarray:
    """A view that does not own the memory, and so does not keep a replaced weight alive.

    The samples come in short runs, since on the CPU each place that is read costs a cache miss.
    The runs lie an odd number apart, so that they meet other columns of a matrix each time.
    """
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    memory = (ctypes.c_char * (span * x.itemsize)).from_address(x.data_ptr())
    values = np.frombuffer(memoryview(memory), np.uint8)
    if span <= _SAMPLES:
        return values
    runs = _SAMPLES // _RUN
    step = ((span - _RUN) // (runs - 1) - 1) | 1
    return np.ndarray(runs, f"V{_RUN * x.itemsize}", values, strides=step * x.itemsize)


class _Checked(NamedTuple):
    """Where the originals are found, for as long as their `sections` are these."""

    sections: object | None
    kept: list[Slot]
    freed: list[Slot]


class PackedCopies:
    """On the CPU, in a back end's own layout. They cannot be renewed in place."""

    def __init__(self, originals: Originals, pack: Pack, dtype: torch.dtype | None) -> None:
        self.projects = originals.projects()
        self.watch(originals.tensors())
        # Layers that share their weights share the copy.
        groups = originals.groups(torch.float32 if dtype == torch.int8 else dtype)
        keys = {number: identity(tensors_of(linears)) for number, linears in groups.items()}
        distinct = {keys[number]: linears for number, linears in groups.items()}
        joined = {key: join([linears], None)[0] for key, linears in distinct.items()}
        matrices = {number: joined[key] for number, key in keys.items()}
        self.matrices = PackedWeights(pack(originals.ops, matrices, dtype))

    def watch(self, tensors: Sequence[Tensor]) -> None:
        """Take these for the originals, as they are now."""
        self.freed = [x for x in tensors if type(x) is FreedWeight]
        kept = [x for x in tensors if type(x) is not FreedWeight]
        self.identity, self.samples = identity(kept), [_sampled(x) for x in kept]
        self.stamp, self.checked = self._stamp(kept), _Checked(None, [], [])
        self.addresses = [x.data_ptr() for x in kept]

    def _stamp(self, tensors: Sequence[Tensor]) -> Hashable:
        return (*versions_of(tensors), *map(np.ndarray.tobytes, self.samples))

    def refresh(self, originals: Originals) -> bool:
        """Whether they still hold."""
        weights, checked = originals.weights, self.checked
        if originals.sections is None or originals.sections is not checked.sections:
            checked = _Checked(originals.sections, [], [])
            for slot in originals.slots():
                (checked.freed if type(weights[slot]) is FreedWeight else checked.kept).append(slot)
            found = originals.projects(), identity([weights[slot] for slot in checked.kept])
            if found != (self.projects, self.identity):
                return False
            self.checked = checked
        if [id(weights[slot]) for slot in checked.freed] != [*map(id, self.freed)]:
            return False
        kept = [weights[slot] for slot in checked.kept]
        # The samples are safe to read only while the tensors are the same memory.
        return [*map(Tensor.data_ptr, kept)] == self.addresses and self._stamp(kept) == self.stamp


class DeviceCopies:
    """On a GPU. They are renewed where they are, with no wait, so graphs go on reading them."""

    def __init__(self, originals: Originals, dtype: torch.dtype | None) -> None:
        groups, tensors = originals.groups(dtype), originals.tensors()
        self.projects, self.identity = originals.projects(), identity(tensors)
        self.addresses, self.slots = [*map(Tensor.data_ptr, tensors)], originals.slots()
        self.sections = originals.sections  # for which those slots hold
        self.dtype = dtype
        self.matrices: dict[int, Matrix] = {}
        # For each stream, the versions that it has seen and its kernels that look for other writes.
        self.watches: dict[int, tuple[list[int], list[Callable[[], None]]]] = {}
        if groups:
            device = tensors[0].device
            with torch.cuda.device(device):
                self.matrices = dict(zip(groups, join([*groups.values()], dtype)))
                self.refresh(originals)
            torch.cuda.current_stream(device).synchronize()  # other threads have other streams

    def _renewals(self, originals: Originals) -> list[Callable[[], None]]:
        """The kernels that see uncounted writes, or none if they cannot watch these weights."""
        tensors, weights = originals.tensors(), originals.weights
        if not all(x.is_contiguous() for x in tensors) or routing.triton_obstacle(tensors[0]):
            return []
        groups: list[Linears] = []
        merges: dict[Hashable, list[kernels.renewal.Merge]] = {}  # by their three dtypes
        projects = [op for op in originals.ops if type(op) is Project]
        distinct = {id(self.matrices[op.number]): op for op in projects}.values()
        for op in distinct:
            linears = base_linears(op, weights)
            for index, copy in enumerate(parts_of(self.matrices[op.number].weight, linears)):
                own = [
                    (weights[a.down], weights[a.up], s) for a, s in op.merged if a.linear == index
                ]
                if not own:
                    continue
                dtypes = {x.dtype for down, up, _ in own for x in (down, up)}
                if len(dtypes) > 1 or not dtypes <= {*routing.KERNEL_DTYPES}:
                    return []
                base = linears[index].weight
                merge = kernels.renewal.Merge(copy, base, own)
                merges.setdefault((copy.dtype, base.dtype, *dtypes), []).append(merge)
                # The merge renews this weight. `shares` leaves out one that is its own copy.
                linears[index] = linears[index]._replace(weight=copy)
            groups.append(linears)
        copies = shares([self.matrices[op.number] for op in distinct], groups).values()
        renewals: list[Callable[[], None]] = []
        renewals += [kernels.renewal.Renewal(*pairs, _SAMPLES) for pairs in copies]
        renewals += [kernels.renewal.MergeRenewal(alike, _SAMPLES) for alike in merges.values()]
        return renewals

    def invalidate(self) -> None:
        """Have the next call copy every weight."""
        self.watches = {stream: ([], renewals) for stream, (_, renewals) in self.watches.items()}

    def refresh(self, originals: Originals) -> bool:
        """Whether they could be brought up to date."""
        if originals.sections is None or originals.sections is not self.sections:
            forms = originals.projects(), identity(originals.tensors())
            if forms != (self.projects, self.identity):
                return False
            self.sections, self.slots = originals.sections, originals.slots()
        tensors = [originals.weights[slot] for slot in self.slots]
        if [*map(Tensor.data_ptr, tensors)] != self.addresses:
            return False
        if not tensors:
            return True
        stream, versions = current_stream(tensors[0].get_device()), versions_of(tensors)
        seen, renewals = self.watches.get(stream, (None, []))
        if versions != seen or not renewals:  # without the kernel, every call copies
            with torch.no_grad():
                groups = originals.groups(self.dtype)
            refill(shares([*self.matrices.values()], [*groups.values()]))
            renewals = renewals or self._renewals(originals)
            self.watches[stream] = versions, renewals
        for renewal in renewals:
            renewal()
        return True
