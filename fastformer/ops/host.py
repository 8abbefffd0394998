"""Reading values on the host, which belongs at a model's edge and is sometimes impossible."""

from typing import Any

import torch
from torch import Tensor

from .. import compat


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def read_obstacle(x: Tensor) -> str | None:
    """Why work on `x` cannot depend on any tensor's values now."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return "the model is being compiled or traced, where shapes cannot depend on values"
    if reason := compat.values_obstacle(x):
        return reason
    if compat.in_func_transform():
        return compat.unseen_transforms() or "a torch.func transform is active"
    if is_capturing():
        return "a CUDA graph is being captured"
    return None


def download(*tensors: Tensor | None) -> list[Any]:
    """Bring tensors to the CPU with one wait for the device, or none if they are there already."""
    copies = [x if x is None else x.to("cpu", non_blocking=x.is_cuda) for x in tensors]
    for device in {x.device for x in tensors if x is not None and x.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return copies


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a small tensor to the device without waiting for it."""
    if device.type == "cuda" and tensor.device.type == "cpu" and not torch.compiler.is_compiling():
        if is_capturing():  # each replay copies it again, from where it stands now
            if not (tensor.is_pinned() and tensor.is_contiguous()):
                raise RuntimeError(
                    "a CUDA graph is being captured, and its replays could not follow a mask, "
                    "ids or labels that are on the CPU: move them to the GPU before the capture"
                )
            return tensor.to(device, non_blocking=True)
        # A fresh pinned copy, so that the caller may change its own at once.
        pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return pinned.to(device, non_blocking=True)
    return tensor.to(device)


def check_ids(name: str, ids: Tensor, count: int, what: str, ignore: int | None = None) -> None:
    """Name the first id that is not in `range(count)`. `ids` is on the CPU."""
    bad = (ids < 0) | (ids >= count)
    if ignore is not None:
        bad &= ids != ignore
    if bad.any():
        where = tuple(bad.nonzero()[0].tolist())
        raise ValueError(f"{name}{[*where]} is {int(ids[where])}, but there are {count} {what}")
