"""Ways to save host time around a GPU's work, for most of which a public call can stand in."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import names
from .probes import find, first_missing, step_aside

_guards: Any = find("torch._C._dynamo.guards")


def empty_matrix(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """On the current GPU, as Inductor allocates: in a third of the time that `new_empty` takes."""
    try:
        return _guards._empty_strided_cuda((rows, width), (width, 1), dtype)
    except AttributeError:
        step_aside("_empty_strided_cuda")
        return torch.empty(rows, width, dtype=dtype, device="cuda")


def empty_vector(size: int, dtype: torch.dtype) -> Tensor:
    try:
        return _guards._empty_strided_cuda((size,), (1,), dtype)
    except AttributeError:
        step_aside("_empty_strided_cuda")
        return torch.empty(size, dtype=dtype, device="cuda")


def form_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Dynamo's quick test of whether other tensors have these dtypes, devices, shapes and strides.

    It holds no tensor. It also fails for harmless causes, such as autocast having been switched on.
    """
    try:
        guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError):
        step_aside("TensorGuards")
        return lambda *tensors: False
    return guards.check


@cache
def _above_the_kernels() -> "torch._C.DispatchKeySet":
    first, *others = [getattr(torch._C.DispatchKey, name) for name in names.DISPATCH_KEYS]
    keys = torch._C.DispatchKeySet(first)
    for key in others:
        keys = keys.add(key)
    return keys


def below_autograd() -> AbstractContextManager[object]:
    """A block in which ops skip autograd, autocast and the tracking of views, and cost less.

    Nothing public stops the tracking of views, so ask `below_autograd_obstacle` first.
    """
    return torch._C._ExcludeDispatchKeyGuard(_above_the_kernels())


def below_autograd_obstacle() -> str | None:
    try:
        _ = torch._C._ExcludeDispatchKeyGuard, _above_the_kernels()
    except AttributeError:
        reason = first_missing(*names.DISPATCH_TYPES, *names.DISPATCH_KEYS)
        return reason or step_aside("DispatchKeySet")  # then it has lost a method
    return None


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU, as one multi-tensor kernel."""
    try:
        torch._foreach_copy_(targets, sources)
    except AttributeError:
        step_aside("_foreach_copy_")
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def current_stream(device: int) -> int:
    """Its handle, without the cost of a `Stream` object."""
    try:
        return torch._C._cuda_getCurrentRawStream(device)
    except AttributeError:
        step_aside("_cuda_getCurrentRawStream")
        return torch.cuda.current_stream(device).cuda_stream


def spin_gpu(seconds: float) -> None:
    """For at least that long, on a GPU of up to 3 GHz, so that the host gets ahead of it."""
    if first_missing("_sleep") is None:
        torch.cuda._sleep(int(seconds * 3e9))
