"""The weights of a frozen stack: joined, cast or packed once, and renewed when they change."""

import weakref
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import dispatch_mode_obstacle, is_replica, replica_obstacle
from ..locks import fork_safe_lock
from ..native import load_error
from ..ops import hand_offs, routing
from ..ops.arguments import autocast_dtype
from ..ops.host import read_obstacle
from ..ops.library import Context, needs_dispatcher
from .backends import native, packed_ops
from .backends.table import Backend, Bound, PackedMatrix, PackedWeights
from .copies import DeviceCopies, Originals, PackedCopies, tensors_of
from .freed import refuse
from .plan import BRANCH, RESIDUAL, LinearSlots, Project
from .weights import Linears, Matrix, base_linears, can_join, needs_copy

if TYPE_CHECKING:
    from .stack import Stack

_LAYERS, _OUTPUT_LAYER = "layers", "output layer"


def _can_copy(linears: Linears) -> bool:
    """Not if a weight is computed for each call, since it would be copied for each."""
    lasting = all(type(x) is nn.Parameter for x in tensors_of(linears))
    return lasting and can_join(linears) and linears[0].weight.dtype in routing.KERNEL_DTYPES


def _worth_copying(bound: Bound, dtype: torch.dtype | None) -> list[Project]:
    """On a GPU, those whose weights have to be joined, cast or merged."""
    copied = []
    for op in [op for op in bound.plan.ops if type(op) is Project]:
        whole = base_linears(op._replace(rows=None) if op.rows else op, bound.weights)
        adapters_last = all(type(bound.weights[slot]) is nn.Parameter for slot in op.merged_slots)
        if (op.merged or needs_copy(whole, dtype)) and _can_copy(whole) and adapters_last:
            copied.append(op)
    return copied


def cpu_backend(dtype: torch.dtype) -> Backend:
    """For a whole frozen model whose matmuls are in `dtype`."""
    handed_off = any(rule.dtype == dtype for rule in hand_offs.CPU_RULES)
    return packed_ops.BACKEND if handed_off or load_error() else native.BACKEND


def packed_originals(bound: Bound) -> Originals:
    """On the CPU, those of every layer that a back end has taken, and so has checked."""
    blocks = [block for one in bound.sections if one.backend is not None for block in one.blocks]
    return Originals([op for block in blocks for op in block.ops], bound.weights, bound.sections)


@dataclass(frozen=True)
class PackedOutput:
    """An output layer on the CPU."""

    packed: PackedMatrix
    original: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.packed.logits(x, self.original)


class _Kept(NamedTuple):
    copies: DeviceCopies | PackedCopies
    kind: Hashable  # the dtype and the back end that they were made for
    watchers: list[object]  # which drop the copies when an original's memory is freed


class FrozenWeights:
    """Pickles name this class, so it has to keep its name and its module."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype, self.lock = dtype, fork_safe_lock()
        self.copies: dict[str, _Kept] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return FrozenWeights, (self.dtype,)

    def forget(self, *_: object) -> None:
        """For when weights were loaded. On a GPU the copies stay where graphs read them."""
        for name, kept in [*self.copies.items()]:
            if isinstance(kept.copies, DeviceCopies):
                kept.copies.invalidate()
            else:
                self.copies.pop(name, None)

    @property
    def has_freed_originals(self) -> bool:
        kept = self.copies.get(_LAYERS)
        return (
            kept is not None and isinstance(kept.copies, PackedCopies) and bool(kept.copies.freed)
        )

    def backend(self, x: Tensor) -> Backend | None:
        """The one that runs frozen models on the CPU."""
        return None if x.is_cuda else cpu_backend(self.dtype or x.dtype)

    def _dtype_for(self, x: Tensor) -> torch.dtype | None:
        if x.is_cuda and self.dtype == torch.int8:
            raise RuntimeError(
                "this model was frozen to int8, which is for the CPU. "
                "Call fastformer.restore(model), or freeze it again with another dtype"
            )
        return self.dtype or autocast_dtype(x)

    def _current(self, name: str, originals: Originals, x: Tensor) -> DeviceCopies | PackedCopies:
        """Up-to-date copies, which are kept under `name`."""
        backend, dtype = self.backend(x), self._dtype_for(x)
        pack = None if backend is None else backend.pack
        name = f"{name} in {dtype}" if x.is_cuda else name  # calls may differ in their autocast
        with self.lock:
            kept = self.copies.get(name)
            if kept is not None and kept.kind == (dtype, pack) and kept.copies.refresh(originals):
                return kept.copies
            if name == _LAYERS and self.has_freed_originals:
                refuse("a change to the layers, such as a hook, an adapter or a new weight,")
            del kept
            self.copies.pop(name, None)  # so that the old and the new are never both held
            with torch.inference_mode(False), torch.no_grad():
                if pack is None:
                    copies: DeviceCopies | PackedCopies = DeviceCopies(originals, dtype)
                else:
                    copies = PackedCopies(originals, pack, dtype)
            self.copies[name] = _Kept(copies, (dtype, pack), self._watchers(name, originals))
            return copies

    def _watchers(self, name: str, originals: Originals) -> list[object]:
        """Memory that was freed may come back at the same address, with other values."""
        owner = weakref.ref(self)

        def drop(_: object) -> None:
            if (alive := owner()) is not None:
                alive.copies.pop(name, None)

        return [weakref.ref(x.untyped_storage(), drop) for x in originals.tensors()]

    def outlive_originals(self) -> PackedCopies:
        """The layers' copies, which from now on stay when their originals are freed."""
        copies, _, watchers = self.copies[_LAYERS]
        assert isinstance(copies, PackedCopies)
        watchers.clear()
        return copies

    def serve(self, bound: Bound, x: Tensor) -> Bound:
        """The same plan, on the copies of all the weights that have any."""
        if not x.is_cuda:
            packed = self._current(_LAYERS, packed_originals(bound), x).matrices
            assert isinstance(packed, PackedWeights)
            return bound._replace(packed=packed)
        copied = bound.remember(_worth_copying, self._dtype_for(x))
        copies = self._current(_LAYERS, Originals(copied, bound.weights, bound.sections), x)
        assert isinstance(copies, DeviceCopies)
        routing.note("weights", "frozen", module=bound.module)
        return bound._replace(matrices=copies.matrices)

    def output_layer(self, matrix: Matrix, x: Tensor) -> Matrix | PackedOutput:
        """A search's, which is no part of the stack, and is frozen with it."""
        if not _can_copy([matrix]) or (x.is_cuda and not needs_copy([matrix], self._dtype_for(x))):
            return matrix
        slots = LinearSlots(0, None if matrix.bias is None else 1)
        op = Project(_OUTPUT_LAYER, 0, RESIDUAL, (slots,), (BRANCH,), bias_may_wait=False)
        copy = self._current(_OUTPUT_LAYER, Originals([op], tensors_of([matrix])), x).matrices[0]
        return copy if isinstance(copy, Matrix) else PackedOutput(copy, matrix.weight)

    def autocast(self, x: Tensor) -> AbstractContextManager[object]:
        """On a GPU, a frozen stack runs as under autocast to its dtype."""
        if not x.is_cuda or self._dtype_for(x) is None or self.dtype is None:
            return nullcontext()
        return torch.autocast("cuda", self.dtype, cache_enabled=False)

    def finish(self, result: Tensor, x: Tensor, trained: Tensor | None) -> Tensor:
        """`trained` is any tensor that would have got a gradient through the stack."""
        result = result.to(x.dtype) if x.is_cuda and self.dtype is not None else result
        # A view that was made without gradients could not be changed in place with them.
        return result.detach() if trained is None else _NoBackward.apply(result, trained)


def weights_for(stack: "Stack", x: Tensor) -> FrozenWeights | None:
    """Those of a frozen stack, unless this call has to run on the original weights."""
    if not stack.is_frozen:
        return None
    if stack.module.training:
        raise RuntimeError(
            "this model is frozen and cannot train: call model.eval(), or fastformer.restore(model)"
        )
    reason = read_obstacle(x) or routing.transform_obstacle()
    if needs_dispatcher(x) or is_replica(stack.module):
        reason = "a dispatch mode or DataParallel has to see the original weights"
        reason = dispatch_mode_obstacle() or replica_obstacle() or reason
    elif not x.is_cuda and (x.device.type != "cpu" or autocast_dtype(x)):
        reason = "the batch is under the CPU's autocast, or on neither the CPU nor CUDA"
    elif routing.current_backend() != "auto" and not x.is_cuda:
        reason = f"the back end is {routing.current_backend()!r}"
    if reason:
        routing.note("weights", "unfrozen", reason, stack.module)
        refuse_without_originals(stack.state.frozen, reason)
        stack.warn("freeze", reason)
    return None if reason else stack.state.frozen


def refuse_without_originals(frozen: FrozenWeights | None, reason: str) -> None:
    """For a call that has to run on them. A freed weight would raise too, without the reason."""
    if frozen is not None and frozen.has_freed_originals:
        refuse(f"this call ({reason})")


class _NoBackward(torch.autograd.Function):
    """Merely leaving the graph would let a head train in silence while the stack stood still."""

    @staticmethod
    def forward(ctx: Context, result: Tensor, trained: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Context, _: Tensor) -> None:
        raise RuntimeError(
            "this model is frozen and has no gradients: call fastformer.restore(model)"
        )
