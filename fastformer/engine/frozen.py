"""The weights of a frozen stack: joined, cast or packed once, and renewed when they change."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..compat import dispatch_mode_obstacle, is_replica, replica_obstacle
from ..ops import routing
from ..ops.arguments import autocast_dtype
from ..ops.host import read_obstacle
from ..ops.library import needs_dispatcher
from .backends import onednn
from .backends.table import Backend, Bound, PackedMatrix
from .copies import DeviceCopies, PackedCopies, identity, tensors_of
from .plan import Project
from .weights import Linears, Matrix, can_join, linears_of, needs_copy

if TYPE_CHECKING:
    from .stack import Stack


def _can_copy(linears: Linears) -> bool:
    """Not if a weight is computed for each call, since it would be copied for each."""
    lasting = all(type(x) is nn.Parameter for x in tensors_of([linears]))
    return lasting and can_join(linears) and linears[0].weight.dtype in routing.KERNEL_DTYPES


class FrozenWeights:
    """Pickles name this class, so it has to keep its name and its module."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype, self.lock = dtype, threading.Lock()
        self.copies: dict[
            str, DeviceCopies | PackedCopies
        ] = {}  # of the layers, of the output layer

    def __reduce__(self) -> tuple[object, ...]:
        return FrozenWeights, (self.dtype,)

    def forget(self, *_: object) -> None:
        self.copies.clear()

    def backend(self, x: Tensor) -> Backend | None:
        """The one that runs frozen models on the CPU."""
        return None if x.is_cuda else onednn.BACKEND

    def _dtype_for(self, x: Tensor) -> torch.dtype | None:
        if x.is_cuda and self.dtype == torch.int8:
            raise RuntimeError(
                "this model was frozen to int8, which is for the CPU. "
                "Call fastformer.restore(model), or freeze it again with another dtype"
            )
        return self.dtype or autocast_dtype(x)

    def _current(
        self, name: str, groups: Sequence[Linears], x: Tensor
    ) -> Sequence[Matrix] | Sequence[PackedMatrix]:
        """Up-to-date copies of these groups, which are kept under `name`."""
        dtype, tensors = self._dtype_for(x), tensors_of(groups)
        key, owner = (dtype, identity(tensors)), weakref.ref(self)

        def drop(_: object) -> None:
            """Memory that was freed may come back at the same address, with other values."""
            if (alive := owner()) is not None:
                alive.copies.pop(name, None)

        with self.lock, torch.inference_mode(False), torch.no_grad():
            copies = self.copies.get(name)
            if copies is None or copies.key != key or not copies.refresh(groups, tensors):
                self.copies.pop(name, None)  # so that the old and the new are never both held
                del copies
                backend = self.backend(x)
                if backend is None or backend.pack is None:
                    copies = DeviceCopies(key, groups, dtype)
                else:
                    copies = PackedCopies(key, groups, lambda one: backend.pack(one, dtype))  # type: ignore[misc]
                copies.watchers = [weakref.ref(one.untyped_storage(), drop) for one in tensors]
                self.copies[name] = copies
            return copies.matrices

    def serve(self, bound: Bound, x: Tensor) -> Bound:
        """The same plan, on the copies of all the weights that have any."""
        dtype, weights, groups = self._dtype_for(x), bound.weights, {}
        for section in bound.sections:
            # A back end that has taken a section has checked its weights.
            checked = section.backend is not None and section.backend.pack is not None
            for op in [op for block in section.blocks for op in block.ops if type(op) is Project]:
                whole = linears_of(op._replace(rows=None) if op.rows else op, weights)
                if checked or (x.is_cuda and needs_copy(whole, dtype) and _can_copy(whole)):
                    groups[op.number] = linears_of(op, weights) if op.rows else whole
        copies = dict(zip(groups, self._current("layers", [*groups.values()], x)))
        if x.is_cuda:
            routing.note("weights", "frozen", module=bound.module)
        return bound._replace(**{"matrices" if x.is_cuda else "packed": copies})  # type: ignore[arg-type]

    def output_layer(self, matrix: Matrix, x: Tensor) -> Matrix | Callable[[Tensor], Tensor]:
        """A search's, which is no part of the stack, and is frozen with it."""
        if not _can_copy([matrix]) or (x.is_cuda and not needs_copy([matrix], self._dtype_for(x))):
            return matrix
        return self._current("output layer", [[matrix]], x)[0]

    def autocast(self, x: Tensor) -> AbstractContextManager[object]:
        """On a GPU, a frozen stack runs as under autocast to its dtype."""
        if not x.is_cuda or self._dtype_for(x) is None or self.dtype is None:
            return nullcontext()
        return torch.autocast("cuda", self.dtype, cache_enabled=False)

    def finish(self, result: Tensor, x: Tensor, trained: Tensor | None) -> Tensor:
        """`trained` is any tensor that would have got a gradient through the stack."""
        result = result.to(x.dtype) if x.is_cuda and self.dtype is not None else result
        return result if trained is None else _NoBackward.apply(result, trained)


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
    elif not x.is_cuda and (x.device.type != "cpu" or autocast_dtype(x) or not x.numel()):
        reason = "the batch is empty, under the CPU's autocast, or on neither the CPU nor CUDA"
    elif routing.current_backend() != "auto" and not x.is_cuda:
        reason = f"the back end is {routing.current_backend()!r}"
    if reason:
        routing.note("weights", "unfrozen", reason, stack.module)
        if x.numel():
            stack.warn("freeze", reason)
    return None if reason else stack.state.frozen


class _NoBackward(torch.autograd.Function):
    """Merely leaving the graph would let a head train in silence while the stack stood still."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, trained: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise RuntimeError(
            "this model is frozen and has no gradients: call fastformer.restore(model)"
        )
