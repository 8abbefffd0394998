"""A frozen model's layers on the CPU, in one call into the native engine.

What the engine lacks, such as a dense mask, runs op by op on the same packed weights.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ... import native
from ...ops import routing
from ..layout import Layout
from ..plan import HIDDEN, MEMORY, RESIDUAL, Activate, Attend, Block, Op, Project
from ..weights import Matrix
from . import packed_ops
from .table import Backend, Bound, Frame, PackedMatrix, PackedWeights


class NativeMatmul:
    """One of the engine's matrices, as `packed_ops` and a search call it."""

    def __init__(self, matrix: native.Matrix) -> None:
        self.matrix, self.gated = matrix, matrix.gated
        precision = str(matrix.dtype).removeprefix("torch.")
        self.library = f"the native engine, in {precision} with {matrix.instruction_set}"
        self.by_activation: dict[str | None, native.Matmul] = {}

    def __call__(
        self, x: Tensor, activation: str | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if activation not in self.by_activation:
            self.by_activation[activation] = native.Matmul(self.matrix, activation)
        y = self.by_activation[activation](x.float()).to(x.dtype)
        return y if residual is None else residual + y

    @cached_property
    def output_layer(self) -> native.Decoder:
        return native.Decoder((), {}, self.matrix.inputs, native.OutputLayer(self.matrix))

    def logits(self, x: Tensor, original: Tensor) -> Tensor:
        return self.output_layer(x.float(), (), None, exact_weight(original)).to(x.dtype)


def exact_weight(original: Tensor) -> Tensor | None:
    """An output layer's weight, if the engine can score the best candidates from it in place."""
    return original if original.dtype is torch.float32 and original.is_contiguous() else None


def matrices_of(packed: PackedWeights) -> dict[int, native.Matrix]:
    return {number: one.matrix for number, one in packed.items() if isinstance(one, NativeMatmul)}


def pack(
    ops: Sequence[Op], matrices: Mapping[int, Matrix], dtype: torch.dtype | None
) -> Mapping[int, PackedMatrix]:
    widened = {
        id(one): native.Linear(one.weight.float(), None if one.bias is None else one.bias.float())
        for one in matrices.values()
    }
    linears = {number: widened[id(one)] for number, one in matrices.items()}
    packed = native.pack(ops, linears, dtype or torch.float32)
    return {number: NativeMatmul(matrix) for number, matrix in packed.items()}


def _rows(x: Tensor | None) -> Tensor | None:
    """As the engine takes every tensor: a float32 row for each token."""
    return None if x is None else x.flatten(0, -2).float()


def _sequences(layout: Layout) -> tuple[Tensor, Tensor | None]:
    """Their starts, and the keys that are hidden. A padded batch has sequences of one length."""
    starts, padding, count = layout.starts, layout.keys.padding, layout.sequences
    if starts is None:
        firsts = [layout.length * i for i in range(count + 1)]
        starts = torch.tensor(firsts, dtype=torch.int32, device="cpu")
    return starts, None if padding is None else padding.flatten()


def _batch(frame: Frame) -> native.Batch:
    context, memory = frame.context, frame.context.memory
    layout, rotary = context.layout, context.layout.rotary
    batch = native.Batch(
        *_sequences(layout),
        causal=layout.keys.causal,
        distances=context.distances,
        rotary=None if rotary is None else rotary.flatten(0, -3).float(),
        rows=context.request.rows,
    )
    if memory is None:
        return batch
    starts, padding = _sequences(memory.layout)
    batch = batch._replace(buckets=memory.layout.buckets)
    return batch._replace(memory=_rows(frame[MEMORY]), memory_starts=starts, memory_padding=padding)


def note_ops(blocks: Sequence[Block], bound: Bound) -> None:
    for op in (op for block in blocks for op in block.ops):
        if isinstance(op, Attend | Activate):
            with routing.inside(bound.module, op.name):
                packed_ops.note("attention" if isinstance(op, Attend) else "feed_forward", bound)


def run(blocks: Sequence[Block], frame: Frame) -> None:
    packed, weights, x = frame.bound.packed, frame.bound.weights, frame[RESIDUAL]
    if (program := packed.programs.get(blocks)) is None:
        ops = [op for block in blocks for op in block.ops]
        program = packed.programs[blocks] = native.Program(ops, matrices_of(packed), x.shape[-1])
    assert isinstance(program, native.Program)
    if routing.observers:
        note_ops(blocks, frame.bound)
    if x.dtype is not torch.float32:  # a half-precision model in int8
        weights = [weight.float() if _is_plain_vector(weight) else weight for weight in weights]
    hidden = _rows(frame.values[HIDDEN]) if program.reads_hidden else None
    results = program(x.flatten(0, -2).float(), weights, _batch(frame), hidden)
    shape = (-1, x.shape[-1]) if program.selects else x.shape
    for value, result in zip((RESIDUAL, HIDDEN), results):
        frame.values[value] = None if result is None else result.to(x.dtype).view(shape)


def _is_plain_vector(weight: Tensor) -> bool:
    """The engine reads those of the norms where they lie. A matmul's weight has a packed copy."""
    return weight.dim() == 1 and weight.is_floating_point() and routing.is_ordinary(weight)


def misfit(block: Block, weights: Sequence[Tensor]) -> str | None:
    if reason := packed_ops.misfit(block, weights):
        return reason
    if reason := next(filter(None, map(native.declined, block.ops)), None):
        return reason
    packed = {slot for op in block.ops if isinstance(op, Project) for slot in op.slots}
    vectors = [weights[slot] for slot in block.slots if slot not in packed]
    if not all(map(_is_plain_vector, vectors)):
        return "a norm's weight is a subclass of Tensor, or no vector"
    if len({weights[slot].dtype for slot in block.base_slots}) > 1:
        return "its weights differ in dtype"
    return None


def obstacle(blocks: Sequence[Block], frame: Frame) -> str | None:
    context, x = frame.context, frame[RESIDUAL]
    if context.request.maps is not None:
        return "the attention weights were asked for"
    if context.cache is not None:
        return "a cache is in use"
    like, source = frame.bound.weights[blocks[0].slots.start], context.source(x, cross=True)
    if not x.dtype is source.dtype is like.dtype or x.shape[-1] != like.shape[-1]:
        return "the input and the weights differ in dtype or width"
    for layout in (context.layout, context.key_layout(cross=True)):
        if layout.keys.mask is not None or (layout.keys.causal and layout is not context.layout):
            return "an attention mask says more than padding and causality"
        if layout.starts is None and not layout.batch_first and layout.sequences > 1:
            return "the batch is neither packed nor batch-first"
    return None


BACKEND = Backend(
    "the native engine", native.TABLE, run, misfit, obstacle, pack, fallback=packed_ops.BACKEND
)
