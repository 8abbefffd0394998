"""Getting gradients out of a graph, with no copy of them kept in its memory.

The graph sends each large one off as it comes, and the small ones together, to memory that is new
for each replay.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels

_LARGE = 2**18  # elements from which a gradient is worth a launch of its own


class _Bucket(NamedTuple):
    """Gradients end to end, each padded to the kernel's alignment."""

    dtype: torch.dtype
    indices: list[int]  # of their leaves
    shapes: list[tuple[int, ...]]
    sizes: list[int]  # with the padding


class _FlatBuffer(NamedTuple):
    """Buckets that share one allocation, since each allocation costs the host some microseconds."""

    dtype: torch.dtype
    width: tuple[int, ...]  # that of matrices, which are stacked, or else empty
    indices: list[int]  # of the gradients' leaves
    rows: list[int]  # that each gradient takes
    shapes: dict[int, tuple[int, ...]]  # by leaf, of those that are not simply their rows
    offsets: dict[int, int]  # in bytes, by the bucket's number


def _flat_buffers(buckets: Sequence[_Bucket]) -> list[_FlatBuffer]:
    flat_buffers: dict[tuple[torch.dtype, tuple[int, ...]], _FlatBuffer] = {}
    for number, (dtype, indices, shapes, sizes) in enumerate(buckets):
        is_whole = len(shapes) == 1 and math.prod(shapes[0]) == sizes[0]
        width = shapes[0][1:] if is_whole else ()
        flat = flat_buffers.setdefault((dtype, width), _FlatBuffer(dtype, width, [], [], {}, {}))
        flat.offsets[number] = sum(flat.rows) * math.prod(width) * dtype.itemsize
        for index, shape, size in zip(indices, shapes, sizes):
            flat.indices.append(index)
            flat.rows.append(size // math.prod(width))
            if shape != (flat.rows[-1], *width):
                flat.shapes[index] = shape
    return [*flat_buffers.values()]


class GradientBuffers:
    """Memory for the gradients of some buckets. Later backward passes may add theirs to it."""

    def __init__(
        self, flat_buffers: Sequence[_FlatBuffer], leaves: int, device: torch.device
    ) -> None:
        self.flat_buffers, self.addresses = flat_buffers, [0] * leaves  # by the bucket's number
        self.grads: list[Tensor | None] = [None] * leaves
        for dtype, width, indices, rows, shapes, offsets in flat_buffers:
            memory = torch.empty(sum(rows), *width, dtype=dtype, device=device)
            address = memory.data_ptr()
            for number, offset in offsets.items():
                self.addresses[number] = address + offset
            for index, grad in zip(indices, memory.unsafe_split_with_sizes(rows)):
                self.grads[index] = grad.resize_(shapes[index]) if index in shapes else grad


class Leaves(NamedTuple):
    inputs: Sequence[Tensor]
    parameters: Sequence[Tensor]


class Delivery:
    def __init__(self, leaves: Leaves, device: torch.device) -> None:
        self.counts = len(leaves.inputs), len(leaves.parameters)
        self.buckets: tuple[list[_Bucket], list[_Bucket]] = [], []  # of inputs, and of parameters
        # Where each bucket goes. Those of the parameters begin after a cell for each input.
        self.addresses = torch.zeros(sum(self.counts), dtype=torch.int64, device=device)

    def differentiate(
        self, out: Tensor, d_out: Tensor, leaves: Leaves, retain: bool, rehearsing: bool
    ) -> None:
        waiting: dict[tuple[int, torch.dtype], dict[int, Tensor]] = {}
        self.buckets = [], []

        def collect(group: int, index: int, leaf: Tensor) -> None:
            if (grad := leaf.grad) is not None:
                leaf.grad = None
                if grad.numel() >= _LARGE:
                    self._send(group, {index: grad}, rehearsing)
                else:
                    waiting.setdefault((group, grad.dtype), {})[index] = grad

        for group, members in enumerate(leaves):
            for index, leaf in enumerate(members):
                leaf.register_post_accumulate_grad_hook(partial(collect, group, index))
        out.backward(d_out, retain_graph=retain, inputs=[*leaves.inputs, *leaves.parameters])
        while waiting:
            (group, _), grads = waiting.popitem()
            self._send(group, grads, rehearsing)
        self.flat_buffers = [*map(_flat_buffers, self.buckets)]

    def _send(self, group: int, grads: dict[int, Tensor], rehearsing: bool) -> None:
        pieces, buckets = [], self.buckets[group]
        for grad in grads.values():
            spare = -grad.numel() % kernels.delivery.ALIGNMENT
            pieces.append(F.pad(grad.flatten(), (0, spare)) if spare else grad.flatten())
        whole = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        if rehearsing:  # there is no target yet, and the kernel has to be compiled
            self.addresses.fill_(whole.data_ptr())
        kernels.delivery.deliver(self.addresses, group * self.counts[0] + len(buckets), whole)
        shapes = [tuple(grad.shape) for grad in grads.values()]
        buckets.append(_Bucket(whole.dtype, [*grads], shapes, [*map(len, pieces)]))

    def receive(self, earlier: GradientBuffers | None) -> tuple[GradientBuffers, GradientBuffers]:
        """Point the next replay at memory for the inputs' gradients, and for the parameters'.

        The second is `earlier`, if its gradients lie as ours do, and the replay then adds to them.
        """
        device = self.addresses.device
        inputs = GradientBuffers(self.flat_buffers[0], self.counts[0], device)
        if earlier is not None and earlier.flat_buffers == self.flat_buffers[1]:
            # A negated address tells the kernel to add, and not to overwrite.
            parameters, addresses = earlier, [-address for address in earlier.addresses]
        else:
            parameters = GradientBuffers(self.flat_buffers[1], self.counts[1], device)
            addresses = parameters.addresses
        table = torch.from_numpy(np.array(inputs.addresses + addresses, np.int64))
        self.addresses.copy_(table.pin_memory(), non_blocking=True)
        return inputs, parameters
