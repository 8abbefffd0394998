"""Make Triton's CPU interpreter a stricter stand-in for a GPU (Triton 3.6 to 3.8).

Import this before Triton, then call `install()`. It repairs bfloat16 (the stock interpreter does
arithmetic on the raw bits and truncates casts), rejects a load or store outside the launch's
tensors and two programs that store to one address, fills masked loads that name no `other` with
NaN, and records the bytes and matrix FLOPs of each launch in `launches`.

Block pointers, which Triton has deprecated, are not covered. It does not see races inside one
program, TF32 rounding, or anything that the compiler does.
"""

import os
from dataclasses import dataclass, replace
from typing import Any

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, ReduceOps, TensorHandle


@dataclass
class Launch:
    """What one kernel launch did. Bytes count every access, including those a cache would serve."""

    kernel: str
    loaded_bytes: int = 0
    stored_bytes: int = 0
    dot_flops: int = 0


@dataclass(frozen=True)
class _Driver:
    target: GPUTarget

    def get_current_target(self) -> GPUTarget:
        return self.target


launches: list[Launch] = []
_tensors: list[torch.Tensor] = []
_stores: dict[tuple[int, ...], list[np.ndarray]] = {}


def install(arch: int = 90) -> None:
    """Patch the interpreter for this process, posing as the given GPU. Call it once."""
    triton.runtime.driver.set_active(_Driver(GPUTarget("cuda", arch, 32)))
    _repair_bfloat16()
    _repair_loop_bounds()
    _watch_memory()
    _skip_needless_work()


def _widen(value: Any) -> Any:
    if isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16:
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return value


def _narrow(data: np.ndarray) -> TensorHandle:
    rounded = torch.from_numpy(np.array(data, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _repair_bfloat16() -> None:
    def in_float32(method: Any) -> Any:
        def wrapped(self: Any, *args: Any) -> TensorHandle:
            wide = [_widen(arg) for arg in args]
            result = method(self, *wide)
            widened = any(a is not b for a, b in zip(args, wide))
            return _narrow(result.data) if widened and result.data.dtype == np.float32 else result

        return wrapped

    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        setattr(InterpreterBuilder, name, in_float32(getattr(InterpreterBuilder, name)))

    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def cast_impl(self: Any, source: TensorHandle, target: Any) -> TensorHandle:
        source = _widen(source)
        return _narrow(source.data) if target.scalar == tl.bfloat16 else cast(self, source, target)

    def create_dot(self: Any, a: TensorHandle, b: TensorHandle, *rest: Any) -> TensorHandle:
        launches[-1].dot_flops += 2 * a.data.size * b.data.shape[-1]
        return dot(self, _widen(a), _widen(b), *rest)

    reduce_sum = ReduceOps.sum

    def sum_in_float32(self: Any, values: tl.tensor) -> tl.tensor:
        if values.dtype != tl.bfloat16:
            return reduce_sum(self, values)
        return reduce_sum(self, values.to(tl.float32)).to(tl.bfloat16)

    ReduceOps.sum = sum_in_float32
    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.create_dot = create_dot
    InterpreterBuilder.get_bf16 = lambda self, value: _narrow(np.array([value]))


def _repair_loop_bounds() -> None:
    """Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_tensor(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor


def _skip_needless_work() -> None:
    """Two thirds of the stock interpreter's time on small tiles goes to these."""
    # Its overflow checks are computed for every integer op, and asserted only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    patch, patched = interpreter._patch_lang, set()

    def patch_once_per_module_and_launch(function: Any) -> Any:
        key = (len(launches), function.__module__)
        if key not in patched:
            patched.add(key)
            return patch(function)

    interpreter._patch_lang = patch_once_per_module_and_launch


def _holds(tensor: torch.Tensor, addresses: np.ndarray) -> np.ndarray:
    """Which addresses are elements of the tensor. The gaps of a strided view are not."""
    offsets = (addresses.astype(np.int64) - tensor.data_ptr()) // tensor.element_size()
    inside = offsets >= 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape), reverse=True):
        if stride:
            offsets = offsets - np.minimum(offsets // stride, size - 1) * stride
    return inside & (offsets == 0)


def _checked(pointers: TensorHandle, mask: Any, verb: str) -> tuple[np.ndarray, int]:
    """Return the addresses that an access touches and its size in bytes."""
    active = np.asarray(mask.data, dtype=bool)
    addresses = stray = pointers.data[np.broadcast_to(active, pointers.data.shape)]
    for tensor in _tensors:
        stray = stray[~_holds(tensor, stray)] if stray.size else stray
    if stray.size:
        raise IndexError(f"{launches[-1].kernel} {verb} outside its tensors")
    return addresses, addresses.size * max(pointers.get_element_ty().primitive_bitwidth // 8, 1)


def _watch_memory() -> None:
    call, atomic = GridExecutor.__call__, InterpreterBuilder.create_atomic_rmw
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def launch(self: Any, *args: Any, **kwargs: Any) -> None:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        tensors = [getattr(leaf, "base", leaf) for leaf in leaves]  # a descriptor wraps its tensor
        _tensors[:] = [t for t in tensors if isinstance(t, torch.Tensor) and t.numel()]
        _stores.clear()
        launches.append(Launch(self.fn.__name__))
        call(self, *args, **kwargs)
        written = [np.unique(np.concatenate(parts)) for parts in _stores.values()]
        if written and np.unique(np.concatenate(written)).size < sum(map(len, written)):
            raise RuntimeError(f"two programs of {self.fn.__name__} store to one address")

    def masked_load(self: Any, pointers: Any, mask: Any, other: Any, *a: Any, **k: Any) -> Any:
        launches[-1].loaded_bytes += _checked(pointers, mask, "loads")[1]
        dtype = pointers.get_element_ty()
        if other is None and dtype.is_floating():
            nan = np.full(pointers.data.shape, np.nan, dtype=np.float32)
            other = self.cast_impl(TensorHandle(nan, tl.float32), dtype)
        return load(self, pointers, mask, other, *a, **k)

    def masked_store(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> None:
        addresses, size = _checked(pointers, mask, "stores")
        launches[-1].stored_bytes += size
        _stores.setdefault(self.grid_idx, []).append(addresses)
        store(self, pointers, value, mask, *rest)

    def atomic_rmw(self: Any, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        launches[-1].stored_bytes += _checked(pointers, mask, "updates")[1]
        return atomic(self, op, pointers, value, mask, *rest)

    GridExecutor.__call__ = launch
    InterpreterBuilder.create_atomic_rmw = atomic_rmw
    InterpreterBuilder.create_masked_load = masked_load
    InterpreterBuilder.create_masked_store = masked_store
