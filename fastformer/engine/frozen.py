"""The weights of a frozen model, laid out once, and the specs that use them.

A stack is still described on every call, so hooks and replaced parts are seen as always. Only its
Linears are then exchanged for copies, which last until an original changes or goes.
"""

import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import is_replica, version_of
from ..ops import cpu_products, routing
from ..ops.arguments import autocast_dtype
from ..ops.host import read_obstacle
from ..ops.library import needs_dispatcher
from .spec import Attention, Called, Layer, Linear, Operands, StackSpec, input_projections, parts_of
from .weights import without_gaps

ATTRIBUTE = "_frozen"  # of a stack's module
_ALL, _QUERIES, _KEYS_AND_VALUES = (0, 3), (0, 1), (1, 3)  # thirds of the stacked rows


class _Copy(NamedTuple):
    stamp: list[Any]  # of the originals, as they were
    dtype: torch.dtype | None
    made: Any
    watchers: list[Any]


def _is_stored(part: Any) -> bool:
    """A weight that is computed for each call would be laid out for each call."""
    if type(part) is not Linear or type(part.weight) is not nn.Parameter:
        return False
    plain = part.weight.dtype in routing.KERNEL_DTYPES and part.weight.numel() > 0
    return plain and (part.bias is None or type(part.bias) is nn.Parameter)


def _can_join(parts: Sequence[Any]) -> bool:
    if not all(map(_is_stored, parts)):
        return False
    return len(parts) == 1 or len({(part.weight.shape, part.weight.dtype) for part in parts}) == 1


def _make(parts: Sequence[Linear], thirds: tuple[int, int], dtype: torch.dtype | None) -> Any:
    def joined(tensors: Sequence[Any]) -> Any:
        if tensors[0] is None:
            return None
        whole = torch.cat([*tensors])  # a copy even of one, which must not keep its original alive
        return whole[len(whole) * thirds[0] // 3 : len(whole) * thirds[1] // 3]

    weight, bias = map(joined, without_gaps([*zip(*parts)]))
    if not weight.is_cuda:
        return cpu_products.lay_out(weight, bias, dtype)
    # A graph holds the addresses of Parameters only.
    made = [x if x is None else nn.Parameter(x.to(dtype or x.dtype), False) for x in (weight, bias)]
    torch.cuda.current_stream(weight.device).synchronize()  # other threads have other streams
    return Linear(*made)


class FrozenWeights:
    """All the stacks of a model share one."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype, self.lock = dtype, threading.Lock()
        self.copies: dict[tuple[Any, ...], _Copy] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles name this class, so it has to keep its name and its module."""
        return FrozenWeights, (self.dtype,)

    def forget(self, *_: object) -> None:
        self.copies.clear()

    def _copy(self, parts: Sequence[Linear], dtype: Any, thirds: tuple[int, int] = _ALL) -> Any:
        tensors = [tensor for part in parts for tensor in part if tensor is not None]
        key, stamp = (thirds, *map(id, tensors)), [(x.data_ptr(), version_of(x)) for x in tensors]
        if (found := self.copies.get(key)) and found.stamp == stamp and found.dtype is dtype:
            return found.made
        # Memory that was freed may come back at the same address, with other values.
        owner = weakref.ref(self)

        def drop(_: object) -> None:
            if (alive := owner()) is not None:
                alive.copies.pop(key, None)

        with self.lock, torch.inference_mode(False), torch.no_grad():
            found = self.copies.get(key)  # another thread may have made it meanwhile
            if not (found and found.stamp == stamp and found.dtype is dtype):
                watchers = [weakref.ref(x.untyped_storage(), drop) for x in tensors]
                self.copies[key] = found = _Copy(
                    stamp, dtype, _make(parts, thirds, dtype), watchers
                )
        return found.made

    def _for_gpu(self, parts: Sequence[Any], dtype: torch.dtype | None) -> Any:
        """One Linear for them all, or None if they have to stay apart."""
        if not _can_join(parts):
            return None
        if len(parts) > 1:
            return self._copy(parts, dtype)
        if dtype in (None, parts[0].weight.dtype):
            return parts[0]
        # The kernel that follows reads a lone bias as it is stored.
        return parts[0]._replace(weight=self._copy([Linear(parts[0].weight, None)], dtype).weight)

    def _branch(self, branch: Any, dtype: Any, on_gpu: bool) -> Any:
        copy, parts = self._for_gpu if on_gpu else self._copy, input_projections(branch)
        out = copy([branch.out], dtype) or branch.out
        if type(branch) is Attention and branch.cross and not on_gpu:
            inputs = [self._copy(parts, dtype, thirds) for thirds in (_QUERIES, _KEYS_AND_VALUES)]
            return branch._replace(inputs=tuple(inputs), out=out)
        if (joined := copy(parts, dtype)) is None:
            return branch._replace(out=out)
        if type(branch) is Attention:
            return branch._replace(inputs=(joined,), out=out)
        return branch._replace(up=joined, gate=None, holds_gate=branch.gated, out=out)

    def _layer(self, layer: Layer, dtype: Any, x: Tensor) -> Layer:
        branches: list[Any] = [sublayer.branch for sublayer in layer.sublayers]
        if layer.call is not None or Called in map(type, branches):
            return layer
        operands = layer.operands
        if not x.is_cuda:
            if reason := _cpu_obstacle(layer):
                routing.note("weights", "unfrozen", reason)
                return layer
            like = branches[0].out.weight
            operands = Operands(like.device, like.dtype, like.shape[0])
        sublayers = [
            one._replace(branch=self._branch(one.branch, dtype, x.is_cuda))
            for one in layer.sublayers
        ]
        return layer._replace(sublayers=tuple(sublayers), operands=operands, checkpoint=None)

    def _dtype_for(self, x: Tensor) -> torch.dtype | None:
        if x.is_cuda and self.dtype == torch.int8:
            raise RuntimeError(
                "this model was frozen to int8, which is for the CPU. "
                "Call fastformer.restore(model), or freeze it again with another dtype"
            )
        return self.dtype or autocast_dtype(x)

    def spec(self, spec: StackSpec, x: Tensor) -> StackSpec:
        dtype = self._dtype_for(x)
        layers = tuple([self._layer(layer, dtype, x) for layer in spec.layers])
        return spec._replace(layers=layers, frozen=True, autocast=self.dtype if x.is_cuda else None)

    def output_layer(self, part: Any, x: Tensor) -> Any:
        if x.is_cuda:
            return self._for_gpu([part], self._dtype_for(x)) or part
        return Called(self._copy([part], self.dtype)) if _is_stored(part) else part


def _cpu_obstacle(layer: Layer) -> str | None:
    """`frozen_cpu` takes a layer whole or not at all."""
    if Called in map(type, parts_of(layer.sublayers)):
        return "a part of a layer is custom or has hooks"
    for sublayer in layer.sublayers:
        branch: Any = sublayer.branch
        if sublayer.dropout or branch.dropout:
            return "a dropout is in training mode"
        if not (_can_join(input_projections(branch)) and _is_stored(branch.out)):
            return "a weight is no plain Parameter, or the projections differ in shape"
    return None


def weights_of(spec: StackSpec, x: Tensor) -> FrozenWeights | None:
    """Those of a frozen stack, unless this call has to run on the original weights."""
    if torch.compiler.is_compiling() or spec.frozen:
        return None
    weights = getattr(spec.module, "__dict__", {}).get(ATTRIBUTE)
    if weights is None:
        return None
    if spec.module.training:
        raise RuntimeError(
            "this model is frozen and cannot train: call model.eval(), or fastformer.restore(model)"
        )
    reason = read_obstacle(x) or routing.transform_obstacle()
    if needs_dispatcher(x) or is_replica(spec.module):
        reason = "a dispatch mode or DataParallel has to see the original weights"
    elif not x.is_cuda and (x.device.type != "cpu" or autocast_dtype(x) or not x.numel()):
        reason = "the batch is empty, under the CPU's autocast, or on neither the CPU nor CUDA"
    elif routing.current_backend() != "auto" and not x.is_cuda:
        reason = f"the back end is {routing.current_backend()!r}"
    if reason:
        routing.note("weights", "unfrozen", reason)
    return None if reason else weights


def for_a_search(spec: StackSpec, output: Any, memory: Tensor) -> tuple[StackSpec, Any]:
    """A decoder and its output layer, on their frozen weights if they have any."""
    if (weights := weights_of(spec, memory)) is None:
        return spec, output
    return weights.spec(spec, memory), weights.output_layer(output, memory)


def in_its_dtype(spec: StackSpec) -> AbstractContextManager[Any]:
    if spec.autocast is None:
        return nullcontext()
    return torch.autocast("cuda", spec.autocast, cache_enabled=False)


class NoBackward(torch.autograd.Function):
    """Merely leaving the graph would let a head train in silence while the stack stood still."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, trained: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise RuntimeError(
            "this model is frozen and has no gradients: call fastformer.restore(model)"
        )
