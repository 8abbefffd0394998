"""Weights that are packed once, in the order in which the matmul reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import extension
from .addresses import Addresses, checked
from .steps import MatrixSource, PackedMatrix


class Linear(NamedTuple):
    """A float32 weight of (outputs, inputs) and its bias. A Project's Linears are concatenated."""

    weight: Tensor
    bias: Tensor | None = None


class Matrix(NamedTuple):
    """A copy of a `Linear`, which keeps no reference to it."""

    outputs: int  # of a gated matrix, half of the weight's rows
    inputs: int
    dtype: torch.dtype
    gated: bool  # the matmul multiplies the activated first half of its result by the second
    instruction_set: str
    packed: PackedMatrix

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes()


def _source(linear: Linear, gated: bool, dtype: torch.dtype, addresses: Addresses) -> MatrixSource:
    rows, inputs = shape = checked("weight", linear.weight, torch.float32, (None, None)).shape
    if not rows or not inputs:
        raise ValueError(f"weight has shape {tuple(shape)}, expected it not to be empty")
    if gated and rows % 2:
        raise ValueError(f"a gated weight has {rows} rows, expected an even number")
    return MatrixSource(
        outputs=rows // 2 if gated else rows,
        inputs=inputs,
        int8=dtype == torch.int8,
        gated=gated,
        weight=addresses.of("weight", linear.weight, torch.float32, shape),
        bias=addresses.optional("bias", linear.bias, torch.float32, (rows,)),
    )


def pack_together(linears: Sequence[tuple[Linear, bool]], dtype: torch.dtype) -> list[Matrix]:
    """Each Linear comes with whether it is gated. Their memory is freed with the last of them."""
    if dtype not in (torch.float32, torch.int8):
        raise ValueError(f"dtype is {dtype}, expected torch.float32 or torch.int8")
    addresses, instruction_set = Addresses(), extension.instruction_set()
    sources = [_source(linear, gated, dtype, addresses) for linear, gated in linears]
    packed = extension.loaded().pack(instruction_set, sources, extension.threads())
    return [
        Matrix(source.outputs, source.inputs, dtype, source.gated, instruction_set, one)
        for source, one in zip(sources, packed)
    ]


def pack_one(linear: Linear, dtype: torch.dtype = torch.float32) -> Matrix:
    """For a Linear outside any plan."""
    return pack_together([(linear, False)], dtype)[0]
