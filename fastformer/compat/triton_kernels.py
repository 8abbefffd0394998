"""What Triton knows of a kernel, and launching a compiled one without Triton's own runner."""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from .probes import first_missing, step_aside
from .torch_shortcuts import current_stream

Launcher = Callable[[tuple[int, int], Sequence[object]], None]


class KernelParameter(NamedTuple):
    name: str
    is_constant: bool
    is_free: bool  # whether one binary is known to serve all its values


class _TritonParameter(Protocol):
    name: str
    is_constexpr: bool
    do_not_specialize: bool


class _Kernel(Protocol):
    fn: Callable[..., None]
    params: Sequence[_TritonParameter]


class _Compiled(Protocol):
    function: int
    packed_metadata: object
    run: Callable[..., None]

    def __getitem__(self, grid: tuple[int, int, int]) -> Callable[..., None]: ...


def triton_parameters(kernel: _Kernel) -> list[KernelParameter]:
    try:
        return [KernelParameter(p.name, p.is_constexpr, p.do_not_specialize) for p in kernel.params]
    except AttributeError:
        if first_missing("is_constexpr", "do_not_specialize") is None:
            step_aside("params")
        written = inspect.signature(kernel.fn).parameters.values()
        return [KernelParameter(p.name, "constexpr" in str(p.annotation), False) for p in written]


def triton_launcher(compiled: _Compiled, device: int) -> Launcher:
    """What launches a compiled kernel, given a grid and all the kernel's arguments."""

    def through_triton(grid: tuple[int, int], args: Sequence[object]) -> None:
        compiled[(*grid, 1)](*args)

    if first_missing("launch_enter_hook", "run"):
        return through_triton
    try:
        function, metadata = compiled.function, compiled.packed_metadata
    except AttributeError:
        step_aside("packed_metadata" if hasattr(compiled, "function") else "function")
        return through_triton

    from triton import knobs

    def launch(grid: tuple[int, int], args: Sequence[object]) -> None:
        try:
            hook, run = knobs.runtime.launch_enter_hook, compiled.run
        except AttributeError:
            first_missing("launch_enter_hook", "run")
            return through_triton(grid, args)
        if getattr(hook, "calls", hook):  # a profiler is listening
            return through_triton(grid, args)
        return run(*grid, 1, current_stream(device), function, metadata, None, None, None, *args)

    return launch
