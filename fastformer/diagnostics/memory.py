"""Measuring the memory of a call, for `compare`, the demo and the benchmarks."""

import re
from collections.abc import Callable
from pathlib import Path

import torch

from ..freeing import return_free_memory


def _resident_bytes(name: str) -> int:
    (kib,) = re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text("utf-8"))
    return 1024 * int(kib)


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """The most that `work` holds at once, beyond what was held before. None if that is unknown.

    On the CPU it is the resident memory of the process, as Linux reports it. Torch's own accounts
    would leave out the scratch memory of the native engine.
    """
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    return_free_memory()  # which the work could otherwise reuse unseen
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return None
    before = _resident_bytes("VmRSS")
    work()
    return max(_resident_bytes("VmHWM") - before, 0)


def saved_bytes(module: torch.nn.Module, forward: Callable[[], object]) -> int:
    """What autograd keeps for backward, other than the weights."""
    saved: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: torch.Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, torch.as_tensor):
        forward()
    weights = {p.untyped_storage().data_ptr() for p in module.parameters()}
    return sum(storage.nbytes() for at, storage in saved.items() if at not in weights)
