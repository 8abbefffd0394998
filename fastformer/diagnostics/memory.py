"""Measuring activation memory, for the demo and the benchmarks."""

from collections.abc import Callable

import torch


def saved_bytes(module: torch.nn.Module, forward: Callable[[], object]) -> int:
    """What autograd keeps for backward, other than the weights."""
    saved: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: torch.Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, torch.as_tensor):
        forward()
    weights = {p.untyped_storage().data_ptr() for p in module.parameters()}
    return sum(storage.nbytes() for at, storage in saved.items() if at not in weights)
