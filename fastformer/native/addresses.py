"""The one place where a tensor becomes an address, after a check of all that C++ will assume."""

from collections.abc import Hashable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, UntypedStorage, nn

from .steps import Address

Shape = tuple[int | None, ...]  # None stands for any size


def checked(name: str, tensor: object, dtype: torch.dtype, shape: Shape) -> Tensor:
    # A subclass may keep its values elsewhere, or mean something else by them.
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter):
        raise TypeError(f"{name} must be a plain tensor, got {type(tensor).__name__}")
    if tensor.dtype != dtype:
        raise TypeError(f"{name} is {tensor.dtype}, expected {dtype}")
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        got = f"{'nested' if tensor.is_nested else tensor.layout} on {tensor.device}"
        raise ValueError(f"{name} is {got}, expected a dense tensor on the CPU")
    sizes = tensor.shape
    if sizes != shape and not (
        len(sizes) == len(shape) and all(want in (None, size) for size, want in zip(sizes, shape))
    ):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {tuple(sizes)}, expected ({expected})")
    if not tensor.untyped_storage().nbytes() and tensor.numel():  # as FSDP leaves a weight
        raise ValueError(f"the memory of {name} was freed")
    return tensor


def identity(tensors: Sequence[Tensor]) -> Hashable:
    """Equal while they are the same memory, read in the same way."""
    return tuple([(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in tensors])


def check_indices(name: str, indices: Tensor, count: int, first: int = 0) -> None:
    if indices.numel():
        least, most = map(int, torch.aminmax(indices))
        if least < first or most >= count:
            raise IndexError(f"{name} holds {least} to {most}, expected {first} to {count - 1}")


class Addresses:
    """Gives out the addresses for one call, and keeps their memory alive for as long as it lives.

    It holds storages and not tensors, since another thread may replace a parameter's `data`.
    """

    def __init__(self) -> None:
        self._storages: list[UntypedStorage] = []

    def keep(self, other: "Addresses") -> None:
        """For addresses that it gave out to an earlier call."""
        self._storages += other._storages

    def of(self, name: str, tensor: object, dtype: torch.dtype, shape: Shape) -> Address:
        """For reading. A tensor with other strides is copied."""
        tensor = checked(name, tensor, dtype, shape)
        if not tensor.is_contiguous() or tensor.is_neg():
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        return self._keep(tensor)

    def optional(self, name: str, tensor: object, dtype: torch.dtype, shape: Shape) -> Address:
        return 0 if tensor is None else self.of(name, tensor, dtype, shape)

    def in_place(self, name: str, tensor: object, shape: Shape) -> Address:
        """For a float32 tensor that is written to, or is too large to copy on every call."""
        tensor = checked(name, tensor, torch.float32, shape)
        if not tensor.is_contiguous() or tensor.is_neg():
            raise ValueError(f"{name} has strides {tensor.stride()}, expected it to be contiguous")
        return self._keep(tensor)

    def starts(self, name: str, starts: object, tokens: int, count: int | None = None) -> Address:
        """Of `count` packed sequences, which together must have exactly `tokens` tokens."""
        starts = checked(name, starts, torch.int32, (None if count is None else count + 1,))
        values = starts.tolist()
        if (
            not values
            or values[0]
            or values[-1] != tokens
            or any(a > b for a, b in pairwise(values))
        ):
            raise ValueError(f"{name} is {starts}, expected it to rise from 0 to {tokens}")
        return self._keep(starts.contiguous())

    def _keep(self, tensor: Tensor) -> Address:
        self._storages.append(tensor.untyped_storage())
        return tensor.data_ptr()
