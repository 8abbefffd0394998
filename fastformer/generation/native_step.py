"""A frozen decoder's step on the CPU as one call: its layers, its cache and its output layer."""

import torch
from torch import Tensor

from .. import native
from ..engine.backends import native as backend
from ..engine.backends.table import Bound
from ..engine.frozen import PackedOutput
from ..ops import routing
from .cache import KeyValueCache


class NativeStep:
    def __init__(self, decoder: native.Decoder, bound: Bound, output: PackedOutput) -> None:
        self.decoder, self.bound = decoder, bound
        self.exact_weight = backend.exact_weight(output.original)

    @staticmethod
    def of(bound: Bound, output: object, scale: float, memory: Tensor) -> "NativeStep | None":
        """None unless the native engine has taken every layer, and the output layer."""
        if memory.dtype is not torch.float32 or not isinstance(output, PackedOutput):
            return None
        if not isinstance(output.packed, backend.NativeMatmul) or not bound.sections:
            return None
        if any(section.backend is not backend.BACKEND for section in bound.sections):
            return None
        layer, key = native.OutputLayer(output.packed.matrix, scale), ("step", bound.plan)
        kept = bound.packed.programs.get(key)
        if not isinstance(kept, native.Decoder) or kept.output != layer:
            matrices = backend.matrices_of(bound.packed)
            kept = native.Decoder(bound.plan.ops, matrices, layer.matrix.inputs, layer)
            bound.packed.programs[key] = kept
        return NativeStep(kept, bound, output)

    def __call__(self, x: Tensor, cache: KeyValueCache, bias: Tensor | None) -> Tensor:
        """The logits that follow `x`, whose position is the cache's `step`."""
        if routing.observers:
            backend.note_ops(self.bound.plan.blocks, self.bound)
        past = {op.number: cache.past_of(op, x) for op in cache.attentions if not op.cross}
        queries = {op.number: cache.queries_of(op, x) for op in cache.watched_attentions.values()}
        tables = (cache.origins, past, cache.source, cache.padding, cache.distances)
        state = native.DecodingState(int(cache.step), *tables, queries=queries)
        bias = None if bias is None else bias.flatten()
        return self.decoder(x, self.bound.weights, state, self.exact_weight, bias)
