"""The weights of a frozen model, laid out once, and the specs that use them.

A stack is still described on every call, so hooks and replaced parts are seen as always. Only its
Linears are then exchanged for copies, which last until an original changes or goes.
"""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import is_replica, version_of
from ..ops import cpu_products, routing
from ..ops.arguments import autocast_dtype
from ..ops.host import read_obstacle
from ..ops.library import needs_dispatcher
from .spec import Attention, Called, Layer, Linear, Operands, StackSpec, Sublayer, input_projections
from .weights import without_gaps

ATTRIBUTE = "_frozen"  # of a stack's module
_ALL, _QUERIES, _KEYS_AND_VALUES = (0, 3), (0, 1), (1, 3)  # thirds of the stacked rows


class _Copy(NamedTuple):
    stamp: list[Any]  # of the originals, as they were
    dtype: torch.dtype | None
    made: Any
    watchers: list[Any]


def _stamp(x: Tensor) -> tuple[Any, ...]:
    """The first values catch most writes that torch does not count, such as PEFT's merge.

    On a GPU, reading them would make the host wait.
    """
    address, readable = x.data_ptr(), x.is_cpu and x.is_contiguous()
    first = ctypes.string_at(address, min(x.nbytes, 64)) if readable else x.stride()
    return address, version_of(x), x.shape, first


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
    made: Any = [
        x if x is None else nn.Parameter(x.to(dtype or x.dtype), False) for x in (weight, bias)
    ]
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
        """One product for these Linears, or None if they cannot have one."""
        tensors = [tensor for part in parts for tensor in part if tensor is not None]
        if {*map(type, tensors)} != {nn.Parameter}:
            return None  # it is computed for each call, and would be laid out for each
        key, stamp = (thirds, *map(id, tensors)), [*map(_stamp, tensors)]
        if (found := self.copies.get(key)) and found.stamp == stamp and found.dtype is dtype:
            return found.made
        kinds = {(part.weight.shape, part.weight.dtype) for part in parts}
        if (
            len(kinds) > 1
            or tensors[0].dtype not in routing.KERNEL_DTYPES
            or not tensors[0].numel()
        ):
            return None
        owner = weakref.ref(self)

        def drop(_: object) -> None:
            """Memory that was freed may come back at the same address, with other values."""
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
        if Called in map(type, parts):
            return None
        if len(parts) > 1:
            return self._copy(parts, dtype)
        ((weight, bias),) = parts
        # The kernel that follows reads a lone bias as it is stored.
        cast = None if dtype in (None, weight.dtype) else self._copy([Linear(weight, None)], dtype)
        return Linear(weight if cast is None else cast.weight, bias)

    def _branch(self, branch: Any, dtype: Any, on_gpu: bool) -> Any:
        """On the CPU, None unless each of its products can be laid out."""
        copy, parts = self._for_gpu if on_gpu else self._copy, input_projections(branch)
        if type(branch) is Attention and branch.cross and not on_gpu:
            inputs = [self._copy(parts, dtype, thirds) for thirds in (_QUERIES, _KEYS_AND_VALUES)]
        else:
            inputs = [copy(parts, dtype)]
        out = copy([branch.out], dtype)
        if inputs[0] is None or out is None:
            return branch if on_gpu else None
        if type(branch) is Attention:
            return branch._replace(inputs=tuple(inputs), out=out)
        return branch._replace(up=inputs[0], gate=None, holds_gate=branch.gated, out=out)

    def _layer(self, layer: Layer, dtype: Any, x: Tensor) -> Layer:
        """`frozen_cpu` takes a layer whole or not at all."""
        on_gpu, operands, sublayers = x.is_cuda, layer.operands, []
        if reason := _obstacle(layer, x):
            routing.note("weights", "unfrozen", reason)
            return layer
        for branch, *rest in layer.sublayers:
            if (laid_out := self._branch(branch, dtype, on_gpu)) is None:
                routing.note("weights", "unfrozen", "a weight is float64, odd in shape or computed")
                return layer
            sublayers.append(Sublayer(laid_out, *rest))  # type: ignore[arg-type]
        if not on_gpu:
            operands = Operands(x.device, x.dtype, x.shape[-1])
        return Layer(tuple(sublayers), operands, layer.padded_reason)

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
        return spec._replace(
            layers=layers, laid_out=True, autocast=self.dtype if x.is_cuda else None
        )

    def output_layer(self, part: Any, x: Tensor) -> Any:
        if x.is_cuda:
            return self._for_gpu([part], self._dtype_for(x)) or part
        made = self._copy([part], self.dtype) if type(part) is Linear else None
        return part if made is None else Called(made)


def _obstacle(layer: Layer, x: Tensor) -> str | None:
    if layer.call is not None:
        return "a layer is custom, sharded or has hooks"
    for sublayer in layer.sublayers:
        branch: Any = sublayer.branch
        if type(branch) is Called:
            return "an attention or a feed-forward is custom or has hooks"
        if x.is_cuda:
            continue
        if Called in map(type, (*sublayer, *branch, *input_projections(branch))):
            return "a part of a layer is custom or has hooks"
        if sublayer.dropout or branch.dropout:
            return "a dropout is in training mode"
        if input_projections(branch)[0].weight.dtype is not x.dtype:
            return "the input and the weights differ in dtype"  # which stock refuses
    return None


def is_frozen(spec: StackSpec) -> bool:
    """Never for a compiler, which has to see the original weights."""
    return not torch.compiler.is_compiling() and ATTRIBUTE in getattr(spec.module, "__dict__", ())


def weights_of(spec: StackSpec, x: Tensor) -> FrozenWeights | None:
    """Those of a frozen stack, unless this call has to run on the original weights."""
    if spec.laid_out or not is_frozen(spec):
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
    return None if reason else vars(spec.module)[ATTRIBUTE]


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
