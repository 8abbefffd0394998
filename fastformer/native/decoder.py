"""One decoding step in one call: the stack, its caches and the output layer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine import plan
from ..engine.plan import HIDDEN, RESIDUAL, Op
from . import extension
from .addresses import Addresses, check_indices, checked
from .assembler import Assembler
from .executable import Executable, Weights, checked_input, new_output
from .matrices import Matrix
from .steps import AddNormStep, Address, Cache, Call, FinishLogitsStep, Operand


class OutputLayer(NamedTuple):
    """`logits = matrix(RESIDUAL * factor)`. A step may be given a further bias."""

    matrix: Matrix
    factor: float = 1.0
    candidates: int = 32  # in int8, how many of a row's best logits are computed again in float32


class DecodingState(NamedTuple):
    """What a step reads beside its input. The caches go by the numbers of their Attends.

    A sequence's beams are consecutive rows.
    """

    step: int  # the position of this step's tokens
    origins: Tensor  # int32 (rows, positions): the row of `past` for each earlier one; -1 hides it
    past: Mapping[int, Tensor]  # (rows, positions, 2, kv_heads, head_dim), written at `step`
    sources: Mapping[int, Tensor]  # (sequences, length, 2 * kv_heads * head_dim)
    memory_padding: Tensor | None = None  # bool (sequences, length): True hides
    distances: Tensor | None = None  # (heads, 2 * reach + 1)
    rotary: Tensor | None = None  # (rows, tables, head_dim), for position `step`
    # For some cross-attentions, (rows, positions, heads * head_dim) queries, written at `step`.
    queries: Mapping[int, Tensor] | None = None


class Decoder:
    """For a decoder's whole plan, as a `Program` would run it. The two can share `matrices`."""

    def __init__(
        self,
        ops: Sequence[Op],
        matrices: Mapping[int, Matrix],
        width: int,
        output: OutputLayer | None = None,
    ) -> None:
        assembled = Assembler(ops, matrices, width, cached=True)
        if HIDDEN in assembled.inputs:
            raise ValueError("a decoder's ops read HIDDEN before they write it")
        x, out = assembled.inputs[RESIDUAL], assembled.values[RESIDUAL]
        if output is not None:
            self._factors = torch.full((width,), output.factor, dtype=torch.float32, device="cpu")
            out = _add_output_layer(assembled, output)
        if out == x:
            raise ValueError("a decoder's ops never write RESIDUAL")
        self._executable = Executable(assembled, [x, out])
        self._width, self._out_width, self.output = width, assembled.results[out].width, output
        self._attends = assembled.attends
        self._crossing = [op.number for op in assembled.attends if op.cross]

    def __call__(
        self,
        x: Tensor,
        weights: Weights,
        state: DecodingState | None,
        output_weight: Tensor | None = None,
        output_bias: Tensor | None = None,
    ) -> Tensor:
        """The logits for `x` of (rows, width), or RESIDUAL if there is no output layer.

        `output_weight` is the float32 weight that the output layer was packed from. With it, an
        int8 layer's best candidates are exact. `output_bias` is added to the logits.
        """
        rows = len(checked_input("x", x, None, self._width))
        addresses, out = Addresses(), new_output(rows, self._out_width)
        given = [addresses.of("x", one, torch.float32, one.shape) for one in (x, out)]
        call = self._executable.call(addresses, given, weights, rows)
        call.vectors.extend(self._output_vectors(addresses, output_weight, output_bias))
        if self._attends:
            if state is None:
                raise ValueError("this decoder attends, so it needs a state")
            call = self._executable.with_positions(call, addresses, state.distances, state.rotary)
            call = self._with_caches(call, addresses, state)
        self._executable.run(call)
        return out

    def _output_vectors(
        self, addresses: Addresses, weight: Tensor | None, bias: Tensor | None
    ) -> list[Address]:
        """In the order in which `_add_output_layer` numbers them."""
        if self.output is None:
            if weight is not None or bias is not None:
                raise ValueError("this decoder has no output layer to take a weight or a bias")
            return []
        matrix = self.output.matrix
        rescores = weight is not None and matrix.dtype == torch.int8
        shape = (matrix.outputs, matrix.inputs)
        return [
            addresses.of("factor", self._factors, torch.float32, (matrix.inputs,)),
            addresses.optional("output_bias", bias, torch.float32, (matrix.outputs,)),
            addresses.in_place("output_weight", weight, shape) if rescores else 0,
        ]

    def _with_caches(self, call: Call, addresses: Addresses, state: DecodingState) -> Call:
        rows, step = call.tokens, state.step
        origins = checked("origins", state.origins, torch.int32, (rows, None))
        positions = origins.shape[1]
        if not 0 <= step < positions:
            raise IndexError(f"step is {step}, expected 0 to {positions - 1}")
        check_indices("origins", origins[:, :step], rows, first=-1)
        sequences, length = self._source_shape(state, rows)

        def cache_of(op: plan.Attend) -> Cache:
            if op.cross:
                shape = (sequences, length, 2 * op.kv_heads * op.head_dim)
                source = addresses.in_place("a source", state.sources[op.number], shape)
                if (kept := (state.queries or {}).get(op.number)) is None:
                    return Cache(source, length)
                shape = (rows, positions, op.heads * op.head_dim)
                return Cache(source, length, addresses.in_place("the queries", kept, shape))
            layout = (rows, positions, 2, op.kv_heads, op.head_dim)
            return Cache(addresses.in_place("a past", state.past[op.number], layout), positions)

        padding = state.memory_padding if self._crossing else None
        return call._replace(
            sequences=sequences,
            memory_padding=addresses.optional(
                "memory_padding", padding, torch.bool, (sequences, length)
            ),
            causal=True,
            caches=tuple(map(cache_of, self._attends)),
            origins=addresses.of("origins", origins, torch.int32, origins.shape),
            origins_stride=positions,
            step=step,
        )

    def _source_shape(self, state: DecodingState, rows: int) -> tuple[int, int]:
        if not self._crossing:
            return rows, 0
        first = state.sources[self._crossing[0]]
        sequences, length, _ = checked("a source", first, torch.float32, (None, None, None)).shape
        if rows and (not sequences or rows % sequences):
            raise ValueError(f"x has {rows} rows, expected a multiple of the {sequences} sequences")
        return sequences, length


def _add_output_layer(assembled: Assembler, output: OutputLayer) -> int:
    """Returns the result that holds the logits."""
    matrix, most = output.matrix, extension.loaded().MOST_CANDIDATES
    x = assembled.values[RESIDUAL]
    width, axis, _ = assembled.results[x]
    if matrix.gated or not matrix.inputs == width == assembled.width:
        raise ValueError(f"the output layer takes a width of {matrix.inputs}, expected {width}")
    if not 1 <= output.candidates <= most:
        raise ValueError(f"candidates is {output.candidates}, expected 1 to {most}")
    factor, bias, weight = range(len(assembled.vectors), len(assembled.vectors) + 3)
    if output.factor != 1:
        unscaled, x = x, assembled.new(width, axis)
        assembled.steps.append(AddNormStep(Operand(unscaled), Operand(x), scale=factor))
    logits = assembled.multiply(x, matrix)
    assembled.steps.append(
        FinishLogitsStep(
            matrix.packed, bias, weight, output.candidates, Operand(x), Operand(logits)
        )
    )
    return logits
