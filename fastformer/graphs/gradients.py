"""Getting the weights' gradients out of a graph, with no copy of them kept in its memory.

The graph sends each large one off as it comes, and the small ones together, to memory that is new
for each replay.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ..ops.host import upload

_LARGE = 2**18  # elements from which a gradient is worth a launch of its own


class _Parcel(NamedTuple):
    dtype: torch.dtype
    size: int
    # For each gradient, its parameter's index, and its shape, strides and offset in the parcel.
    contents: list[tuple[int, tuple[tuple[int, ...], tuple[int, ...], int]]]


class Delivery:
    def __init__(self, count: int, device: torch.device) -> None:
        self.parcels: list[_Parcel] = []
        self.addresses = torch.zeros(count, dtype=torch.int64, device=device)

    def differentiate(
        self,
        out: Tensor,
        d_out: Tensor,
        inputs: list[Tensor],
        weights: list[Tensor],
        rehearsing: bool,
    ) -> None:
        """`weights` are leaves that stand for the parameters. `inputs` get their `.grad`."""
        indices = {id(leaf): index for index, leaf in enumerate(weights)}
        waiting: dict[torch.dtype, dict[int, Tensor]] = {}
        self.parcels = []

        def collect(leaf: Tensor) -> None:
            if (grad := leaf.grad) is not None:
                index, leaf.grad = indices[id(leaf)], None
                if grad.numel() >= _LARGE:
                    self._send({index: grad}, rehearsing)
                else:
                    waiting.setdefault(grad.dtype, {})[index] = grad

        for leaf in weights:
            if leaf.requires_grad:
                leaf.register_post_accumulate_grad_hook(collect)
        wanted = [leaf for leaf in inputs + weights if leaf.requires_grad]
        # Kept whole, the activations are not overwritten, and backward can be replayed again.
        out.backward(d_out, retain_graph=True, inputs=wanted)
        while waiting:
            self._send(waiting.popitem()[1], rehearsing)

    def _send(self, grads: dict[int, Tensor], rehearsing: bool) -> None:
        pieces, contents, size = [], [], 0
        for index, grad in grads.items():
            spare = -grad.numel() % kernels.delivery.ALIGNMENT
            pieces.append(F.pad(grad.flatten(), (0, spare)) if spare else grad.flatten())
            strides = torch.empty(grad.shape, device="meta").stride()
            contents.append((index, (tuple(grad.shape), strides, size)))
            size += len(pieces[-1])
        whole, slot = torch.cat(pieces) if len(pieces) > 1 else pieces[0], len(self.parcels)
        if rehearsing:  # there is no target yet, and the kernel has to be compiled
            self.addresses.fill_(whole.data_ptr())
        kernels.delivery.deliver(self.addresses, slot, whole)
        self.parcels.append(_Parcel(whole.dtype, size, contents))

    def receive(self) -> list[Tensor | None]:
        """Point the next replay at new memory. Returns each parameter's share of it."""
        grads: list[Tensor | None] = [None] * len(self.addresses)
        addresses = []
        for dtype, size, contents in self.parcels:
            target = self.addresses.new_empty(size, dtype=dtype)
            addresses.append(target.data_ptr())
            for index, place in contents:
                grads[index] = target.as_strided(*place)
        table = torch.tensor(addresses, dtype=torch.int64, device="cpu")
        self.addresses[: len(table)] = upload(table, self.addresses.device)
        return grads
