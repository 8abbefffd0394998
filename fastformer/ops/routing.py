"""Whether an op runs its kernel or its reference, and why."""

import importlib.util
import os
import shutil
import sysconfig
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..kernels import extension
from . import turing
from .arguments import autocast_dtype

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def _checked(name: str, source: str) -> str:
    if name not in ("auto", "fused", "reference"):
        raise ValueError(f"{source} must be 'auto', 'fused' or 'reference', got {name!r}")
    return name


# A plain global, because a ContextVar breaks fullgraph compilation on torch 2.11.
_backend = _checked(os.environ.get("FASTFORMER_BACKEND") or "auto", "FASTFORMER_BACKEND")

# For each thread inside `explain`, what receives (op, path, reason).
observers: dict[int, Callable[[str, str, str], None]] = {}


@contextmanager
def backend(name: Literal["auto", "fused", "reference"]) -> Iterator[None]:
    """Choose the back end for the whole process while the block runs.

    A backward pass follows its forward pass. Activation checkpointing runs the forward again, so a
    checkpointed backward belongs inside the same block.

    Args:
        name: "auto" uses the kernels where they apply and torch's are not known to be faster.
            "fused" always uses them, and raises where none applies. "reference" uses torch's ops.

    Example:
        >>> with fastformer.backend("reference"):
        ...     y = fastformer.nn.LayerNorm(8)(torch.randn(2, 8))
    """
    global _backend
    previous, _backend = _backend, _checked(name, "backend")
    try:
        yield
    finally:
        _backend = previous


def current_backend() -> str:
    return _backend


class Location(NamedTuple):
    """Where a note comes from: a module, or the path of one below it."""

    module: torch.nn.Module | None = None
    path: str = ""


_locations: dict[int, Location] = {}  # of the threads in `observers`


def location() -> Location:
    return _locations.get(threading.get_ident(), Location())


@contextmanager
def _located(place: Location) -> Iterator[None]:
    thread, previous = threading.get_ident(), location()
    _locations[thread] = place
    try:
        yield
    finally:
        _locations[thread] = previous


def inside(module: torch.nn.Module | None, path: str = "") -> AbstractContextManager[None]:
    """A block whose notes are about this module."""
    if observers and threading.get_ident() in observers:
        return _located(Location(module, path))
    return nullcontext()


def as_from_here(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a function that is called later, and whose notes belong to the present module."""
    return _located(location())(function) if observers else function


def note(op: str, path: str, reason: str = "", module: torch.nn.Module | None = None) -> None:
    if observers and (observer := observers.get(threading.get_ident())) is not None:
        with nullcontext() if module is None else inside(module):
            observer(op, path, reason)


@contextmanager
def observing(observer: Callable[[str, str, str], None]) -> Iterator[None]:
    thread = threading.get_ident()
    previous, observers[thread] = observers.get(thread), observer
    try:
        yield
    finally:
        if previous is None:
            del observers[thread]
            _locations.pop(thread, None)
        else:
            observers[thread] = previous


@cache
def _gpu_error(index: int) -> str | None:
    if torch.version.hip:
        return "the kernels are for NVIDIA GPUs"
    major, minor = torch.cuda.get_device_capability(index)
    return (
        f"the GPU is sm_{major}{minor}, and the kernels need sm_75"
        if (major, minor) < (7, 5)
        else None
    )


@cache
def _triton_error() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    headers = Path(sysconfig.get_path("include"), "Python.h")
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        missing = "a C compiler"
    elif not headers.exists():
        missing = "the Python headers"
    else:
        return None
    reason = f"Triton cannot build its launcher without {missing}"
    warnings.warn(f"fastformer falls back to torch's own ops: {reason}", stacklevel=1)
    return reason


@compat.constant_when_compiled
def _platform_obstacle(kind: str, index: int, cuda_cpp: bool) -> str | None:
    if kind != "cuda":
        return f"the tensors are on {kind}, and the kernels need an NVIDIA GPU"
    reason = _gpu_error(index) or (extension.device_error(index) if cuda_cpp else _triton_error())
    return reason or (turing.obstacle(index, "layers") if turing.is_turing(index) else None)


def triton_obstacle(x: Tensor) -> str | None:
    """Why Triton cannot run on the device of `x`, whatever the back end."""
    return _platform_obstacle(x.device.type, x.device.index, False)


def is_ordinary(tensor: Tensor) -> bool:
    """False for a subclass such as DTensor, whose memory a kernel cannot simply read."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        or torch.compiler.is_compiling()
        or compat.is_tracer_tensor(tensor)
    )


def obstacle(x: Tensor, cuda_cpp: bool = False) -> str | None:
    """Why no Triton kernel, or with `cuda_cpp` no extension kernel, can take `x`."""
    if _backend == "reference":
        return "the back end is 'reference'"
    device = x.device
    if reason := _platform_obstacle(device.type, device.index, cuda_cpp):
        return reason
    if x.dtype not in KERNEL_DTYPES:
        return f"the kernels do not take {x.dtype}"
    if turing.is_turing(device.index) and torch.bfloat16 in (x.dtype, autocast_dtype(x)):
        return "sm_75 has no bfloat16"
    if x.is_nested or not is_ordinary(x):
        return "the kernels take plain dense tensors"
    return transform_obstacle()


def has_all_kernels(x: Tensor) -> bool:
    return obstacle(x) is None and obstacle(x, cuda_cpp=True) is None


def transform_obstacle() -> str | None:
    """What is active that understands torch's own ops only."""
    if torch.compiler.is_dynamo_compiling():
        return None
    if compat.in_func_transform() or compat.in_forward_mode():
        reason = "the kernels do not support torch.func or forward-mode differentiation"
        return compat.unseen_transforms() or reason
    if torch.jit.is_tracing() or (torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()):
        return "a TorchScript trace or an ONNX export is under way"
    return None


def use_kernel(op: str, x: Tensor, limit: str | None = None, cuda_cpp: bool = False) -> bool:
    """Decide for one call. `limit` is whatever in this case lies beyond the op's kernel."""
    reason = obstacle(x, cuda_cpp) or limit
    if reason is None and turing.is_turing(x.device.index):
        reason = turing.obstacle(x.device.index, turing.group_of(op))
    if reason is None:
        note(op, "cuda" if cuda_cpp else "triton")
        return True
    if _backend == "fused":
        raise RuntimeError(f"the back end is 'fused', but no {op} kernel covers this: {reason}")
    note(op, "reference", reason)
    return False
