"""Getting gradients out of a graph, with no copy of them kept in its memory.

The graph sends each large one off as it comes, and the small ones together, to memory that is new
for each replay.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ..compat import empty_matrix, empty_vector

_LARGE = 2**18  # elements from which a gradient is worth a launch of its own


class _Parcel(NamedTuple):
    """Gradients end to end, each padded to the kernel's alignment."""

    dtype: torch.dtype
    indices: list[int]  # of their leaves
    shapes: list[tuple[int, ...]]
    sizes: list[int]  # with the padding

    def allocate(self) -> Sequence[Tensor]:
        """A tensor for each gradient. The first one's address is the parcel's."""
        dtype, _, shapes, sizes = self
        if len(shapes) == 1 and len(shapes[0]) == 2 and shapes[0][0] * shapes[0][1] == sizes[0]:
            return [empty_matrix(shapes[0][0], shapes[0][1], dtype)]
        pieces = empty_vector(sum(sizes), dtype).unsafe_split_with_sizes(sizes)
        return [
            piece if shape == (size,) else piece.resize_(shape)
            for piece, shape, size in zip(pieces, shapes, sizes)
        ]


class Received:
    """Memory for the gradients of some parcels. Later backward passes may add theirs to it."""

    def __init__(self, parcels: Sequence[_Parcel], leaves: int) -> None:
        self.parcels = parcels
        self.addresses: list[int] = []
        self.grads: list[Tensor | None] = [None] * leaves
        for parcel in parcels:
            targets = parcel.allocate()
            self.addresses.append(targets[0].data_ptr())
            for index, target in zip(parcel.indices, targets):
                self.grads[index] = target


class Leaves(NamedTuple):
    inputs: Sequence[Tensor]
    parameters: Sequence[Tensor]


class Delivery:
    def __init__(self, leaves: Leaves, device: torch.device) -> None:
        self.counts = len(leaves.inputs), len(leaves.parameters)
        self.parcels: tuple[list[_Parcel], list[_Parcel]] = [], []  # of inputs, and of parameters
        # Where each parcel goes. Those of the parameters begin after a cell for each input.
        self.addresses = torch.zeros(sum(self.counts), dtype=torch.int64, device=device)

    def differentiate(
        self, out: Tensor, d_out: Tensor, leaves: Leaves, retain: bool, rehearsing: bool
    ) -> None:
        waiting: dict[tuple[int, torch.dtype], dict[int, Tensor]] = {}
        self.parcels = [], []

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

    def _send(self, group: int, grads: dict[int, Tensor], rehearsing: bool) -> None:
        pieces, parcels = [], self.parcels[group]
        for grad in grads.values():
            spare = -grad.numel() % kernels.delivery.ALIGNMENT
            pieces.append(F.pad(grad.flatten(), (0, spare)) if spare else grad.flatten())
        whole = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        if rehearsing:  # there is no target yet, and the kernel has to be compiled
            self.addresses.fill_(whole.data_ptr())
        kernels.delivery.deliver(self.addresses, group * self.counts[0] + len(parcels), whole)
        shapes = [tuple(grad.shape) for grad in grads.values()]
        parcels.append(_Parcel(whole.dtype, [*grads], shapes, [*map(len, pieces)]))

    def receive(self, earlier: Received | None) -> tuple[Received, Received]:
        """Point the next replay at memory for the inputs' gradients, and for the parameters'.

        The second is `earlier`, if its gradients lie as ours do, and the replay then adds to them.
        """
        with torch.cuda.device(self.addresses.device):
            inputs = Received(self.parcels[0], self.counts[0])
            if earlier is not None and earlier.parcels == self.parcels[1]:
                parameters, addresses = earlier, [-address for address in earlier.addresses]
            else:
                parameters = Received(self.parcels[1], self.counts[1])
                addresses = parameters.addresses
        unused = [0] * (self.counts[0] - len(inputs.addresses))
        table = torch.tensor(inputs.addresses + unused + addresses, dtype=torch.int64, device="cpu")
        self.addresses[: len(table)].copy_(table.pin_memory(), non_blocking=True)
        return inputs, parameters
