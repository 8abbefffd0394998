"""What a program and a decoder share: the compiled steps, and the arguments that both take."""

import threading
from collections.abc import Hashable, Sequence
from operator import is_
from typing import NamedTuple, cast

import torch
from torch import Tensor

from . import extension
from .addresses import Addresses, checked, identity
from .assembler import Assembler
from .schedule import schedule
from .steps import Address, Call

Weights = Sequence[Tensor | None]  # by slot. Those of Projects are not looked at.


class _Vectors(NamedTuple):
    """The weights that are read where they lie, such as those of the norms."""

    tensors: list[Tensor]
    identity: Hashable
    addresses: list[Address]
    owner: Addresses  # keeps that memory alive, even if a tensor's `data` is replaced


class Executable:
    def __init__(self, assembled: Assembler, given: Sequence[int]) -> None:
        sets = assembled.instruction_sets or {extension.instruction_set()}
        if len(sets) > 1:
            raise ValueError(f"the matrices were packed for {sorted(sets)}, expected one set")
        (self.instruction_set,) = sets
        buffers, stages = schedule(assembled.steps, assembled.results, given)
        self._compiled = extension.loaded().Program(self.instruction_set, buffers, stages)
        self._vectors = assembled.vectors
        self._last_vectors: _Vectors | None = None
        self._biased_heads = {op.heads for op in assembled.attends if op.position_bias}
        self._rotated_dims = {op.head_dim for op in assembled.rotates}
        self._tables = max((op.table + 1 for op in assembled.rotates), default=0)

    def run(self, call: Call) -> None:
        self._compiled.run(call)

    def call(
        self, addresses: Addresses, given: list[Address], weights: Weights, tokens: int
    ) -> Call:
        vectors = self._checked_vectors(weights)
        addresses.keep(vectors.owner)
        # Python handles signals on its main thread alone.
        interruptible = threading.current_thread() is threading.main_thread()
        return Call(extension.threads(), interruptible, given, [*vectors.addresses], tokens)

    def _checked_vectors(self, weights: Weights) -> _Vectors:
        """The last call's, if they are the same tensors, and the same memory read in one way."""
        tensors = cast(list[Tensor], [weights[slot] for _, slot, _ in self._vectors])
        last = self._last_vectors
        if last and all(map(is_, tensors, last.tensors)) and identity(tensors) == last.identity:
            return last
        owner = Addresses()
        addresses = [
            owner.of(name, weights[slot], torch.float32, (width,))
            for name, slot, width in self._vectors
        ]
        vectors = _Vectors(tensors, identity(tensors), addresses, owner)
        if addresses == [x.data_ptr() for x in tensors]:  # a strided one's copy would go stale
            self._last_vectors = vectors
        return vectors

    def with_positions(
        self, call: Call, addresses: Addresses, distances: Tensor | None, rotary: Tensor | None
    ) -> Call:
        """Adds the tables that the ops read. Those that no op reads are not looked at."""
        for heads in self._biased_heads:
            table = checked("distances", distances, torch.float32, (heads, None))
            if table.shape[1] % 2 == 0:
                raise ValueError(f"distances has {table.shape[1]} columns, expected an odd number")
            address = addresses.of("distances", table, torch.float32, table.shape)
            call = call._replace(distances=address, distances_stride=table.shape[1])
        for head_dim in self._rotated_dims:
            table = checked("rotary", rotary, torch.float32, (call.tokens, None, head_dim))
            if table.shape[1] < self._tables:
                raise ValueError(f"rotary has {table.shape[1]} tables, expected {self._tables}")
            address = addresses.of("rotary", table, torch.float32, table.shape)
            call = call._replace(rotary=address, rotary_stride=table.shape[1] * head_dim)
        return call


def checked_input(name: str, x: object, rows: int | None, width: int) -> Tensor:
    x = checked(name, x, torch.float32, (rows, width))
    if x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{name} requires a gradient, and the native CPU engine computes none")
    return x


def new_output(rows: int, width: int) -> Tensor:
    return torch.empty(rows, width, dtype=torch.float32, device="cpu")
