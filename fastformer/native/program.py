"""A plan's ops on packed sequences, in one call."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine import plan
from ..engine.plan import BRANCH, HIDDEN, MEMORY, RESIDUAL, Op, Value
from .addresses import Addresses, check_indices, checked
from .assembler import Assembler
from .executable import Executable, Weights, checked_input, new_output
from .matrices import Matrix
from .steps import Axis, Call


class Batch(NamedTuple):
    """What changes with the batch. A padded batch is a packed one of equal lengths, with `padding`.

    Positions count from the start of each sequence. A query that sees no key attends to nothing.
    """

    starts: Tensor | None = None  # int32, from 0 to the number of tokens
    padding: Tensor | None = None  # bool (tokens,): True hides a key from self-attention
    causal: bool = False  # of self-attention
    distances: Tensor | None = None  # (heads, 2 * reach + 1): the bias by key - query
    rotary: Tensor | None = None  # (tokens, tables, head_dim): cosines and then sines
    memory: Tensor | None = None  # (memory's tokens, memory's width)
    memory_starts: Tensor | None = None  # of as many sequences as `starts` has
    memory_padding: Tensor | None = None  # bool (memory's tokens,)
    rows: Tensor | None = None  # int64: the tokens that a Select keeps, in any order
    buckets: Tensor | None = None  # int32 (2 * reach + 1,): the memory's row by key - query


class Result(NamedTuple):
    residual: Tensor
    hidden: Tensor | None  # if the last op writes HIDDEN. After a post-norm it is `residual`.


def _writes_hidden(op: Op) -> bool:
    if isinstance(op, plan.AddNorm):
        return op.pre_norm or op.for_matmul or op.out == HIDDEN
    if isinstance(op, plan.Project):
        return op.outs[0] == HIDDEN
    return isinstance(op, plan.Select) and HIDDEN in op.values


def _with_buckets(call: Call, addresses: Addresses, given: Tensor | None) -> Call:
    buckets = checked("buckets", given, torch.int32, (None,))
    if len(buckets) % 2 == 0:
        raise ValueError(f"buckets has {len(buckets)} entries, expected an odd number")
    check_indices("buckets", buckets, call.memory_tokens)
    address = addresses.of("buckets", buckets, torch.int32, buckets.shape)
    return call._replace(buckets=address, buckets_reach=len(buckets) // 2)


class Program:
    """`matrices` come from `pack`, `width` is that of RESIDUAL. It returns the value `result`."""

    def __init__(
        self,
        ops: Sequence[Op],
        matrices: Mapping[int, Matrix],
        width: int,
        result: Value = RESIDUAL,
    ) -> None:
        assembled = Assembler(ops, matrices, width)
        self._width, self._inputs, self._results = width, assembled.inputs, assembled.results
        self._residual = assembled.values[result]
        self._hidden = assembled.values[HIDDEN] if ops and _writes_hidden(ops[-1]) else None
        returned = {self._residual, self._hidden} - {*self._inputs.values()}
        self._outputs = [result for result in returned if result is not None]
        self._executable = Executable(assembled, [*self._inputs.values(), *self._outputs])
        self._attends = bool(assembled.attends)
        self._crosses = any(op.cross for op in assembled.attends)
        self._terms = [op.disentangled for op in assembled.attends if op.disentangled]
        self.selects = any(isinstance(op, plan.Select) for op in ops)
        self.instruction_set = self._executable.instruction_set
        self.reads_hidden = HIDDEN in self._inputs

    def __call__(
        self, residual: Tensor, weights: Weights, batch: Batch, hidden: Tensor | None = None
    ) -> Result:
        """`residual` is (tokens, width), and so is `hidden` if `reads_hidden`. Neither changes."""
        tokens = len(checked_input("residual", residual, None, self._width))
        tensors = {self._inputs[RESIDUAL]: residual}
        rows = {Axis.TOKENS: tokens, Axis.MEMORY: 0, Axis.SELECTED: 0}
        if self.reads_hidden:
            tensors[self._inputs[HIDDEN]] = checked_input("hidden", hidden, tokens, self._width)
        if (memory := self._inputs.get(MEMORY)) is not None:
            tensors[memory] = checked_input(
                "memory", batch.memory, None, self._results[memory].width
            )
            rows[Axis.MEMORY] = len(tensors[memory])
        if self.selects:
            selected = checked("rows", batch.rows, torch.int64, (None,))
            check_indices("rows", selected, tokens)
            rows[Axis.SELECTED] = len(selected)
        for result in self._outputs:
            width, axis, _ = self._results[result]
            tensors[result] = new_output(rows[axis], width)

        addresses = Addresses()
        given = [addresses.of("an input", x, torch.float32, x.shape) for x in tensors.values()]
        call = self._executable.call(addresses, given, weights, tokens)._replace(
            memory_tokens=rows[Axis.MEMORY],
            selected_tokens=rows[Axis.SELECTED],
            selected=addresses.of("rows", batch.rows, torch.int64, (None,)) if self.selects else 0,
        )
        call = self._executable.with_positions(call, addresses, batch.distances, batch.rotary)
        self._executable.run(self._with_sequences(call, addresses, batch))
        return Result(
            tensors[self._residual], None if self._hidden is None else tensors[self._hidden]
        )

    def _with_sequences(self, call: Call, addresses: Addresses, batch: Batch) -> Call:
        if not self._attends:
            return call
        call = call._replace(
            starts=addresses.starts("starts", batch.starts, call.tokens),
            sequences=len(checked("starts", batch.starts, torch.int32, (None,))) - 1,
            padding=addresses.optional("padding", batch.padding, torch.bool, (call.tokens,)),
            causal=bool(batch.causal),
        )
        if self._terms and batch.causal:
            raise ValueError("disentangled attention has to see its whole sequence")
        if any(map(any, self._terms)):
            call = _with_buckets(call, addresses, batch.buckets)
        if not self._crosses:
            return call
        tokens, padding = call.memory_tokens, batch.memory_padding
        return call._replace(
            memory_starts=addresses.starts(
                "memory_starts", batch.memory_starts, tokens, call.sequences
            ),
            memory_padding=addresses.optional("memory_padding", padding, torch.bool, (tokens,)),
        )


class Matmul:
    """`F.linear` for `x` of (..., inputs), and then any activation. A gated matrix needs one."""

    def __init__(self, matrix: Matrix, activation: str | None = None) -> None:
        ops: list[Op] = [plan.Project("linear", 0, RESIDUAL, (), (BRANCH,), bias_may_wait=False)]
        if activation is not None:
            ops.append(plan.Activate("linear", activation, matrix.gated))
        self._program = Program(ops, {0: matrix}, matrix.inputs, result=BRANCH)
        self._outputs = matrix.outputs

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
        return self._program(rows, (), Batch()).residual.view(*x.shape[:-1], self._outputs)


def linear(x: Tensor, matrix: Matrix, activation: str | None = None) -> Tensor:
    """For a `Matmul` that is needed only once."""
    return Matmul(matrix, activation)(x)
