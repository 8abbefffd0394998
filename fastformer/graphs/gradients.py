"""Getting the weights' gradients out of a graph, with no copy of them kept in its memory.

The graph gathers them a few at a time and sends each batch on, to a tensor that is new each replay.
"""

import torch
from torch import Tensor

from .. import kernels
from .._compat import unflatten_like

_BATCH = 2**22  # elements; about a layer's, so that this costs two launches a layer


class _Channel:
    """The gradients of one dtype, in the order in which backward gives them."""

    def __init__(self, like: Tensor) -> None:
        self.address = like.new_zeros(1, dtype=torch.int64)
        self.filler = like.new_zeros(kernels.delivery.ALIGNMENT)
        self.slots: list[tuple[int | None, Tensor]] = []  # a parameter's index, and its shape
        self.waiting: list[Tensor] = []
        self.sent = 0

    def add(self, index: int | None, like: Tensor, grad: Tensor) -> None:
        self.slots.append((index, like))
        self.waiting.append(grad.flatten())
        if spare := -like.numel() % len(self.filler):  # keeps every gradient aligned
            self.slots.append((None, self.filler[:spare]))
            self.waiting.append(self.filler[:spare])

    def send(self, least: int, rehearsing: bool) -> None:
        if sum(map(len, self.waiting)) >= max(least, 1):
            batch, self.waiting = torch.cat(self.waiting), []
            if rehearsing:  # there is no target yet, and the kernel has to be compiled
                self.address.fill_(batch.data_ptr())
            kernels.delivery.deliver(self.address, 0 if rehearsing else self.sent, batch)
            self.sent += len(batch)


class Delivery:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        kinds = {p.dtype: p for p in parameters if p.requires_grad}
        self.channels = {dtype: _Channel(like) for dtype, like in kinds.items()}

    def differentiate(
        self,
        out: Tensor,
        d_out: Tensor,
        inputs: list[Tensor],
        weights: list[Tensor],
        rehearsing: bool,
    ) -> None:
        """`weights` are leaves that stand for the parameters. `inputs` get their `.grad`."""
        for channel in self.channels.values():
            channel.slots, channel.sent = [], 0
        indices = {id(leaf): index for index, leaf in enumerate(weights)}

        def collect(leaf: Tensor) -> None:
            if (grad := leaf.grad) is not None:
                channel, index, leaf.grad = self.channels[leaf.dtype], indices[id(leaf)], None
                channel.add(index, self.parameters[index], grad)
                channel.send(_BATCH, rehearsing)

        for leaf in weights:
            if leaf.requires_grad:
                leaf.register_post_accumulate_grad_hook(collect)
        wanted = [leaf for leaf in inputs + weights if leaf.requires_grad]
        # Kept whole, the activations are not overwritten, and backward can be replayed again.
        out.backward(d_out, retain_graph=True, inputs=wanted)
        for channel in self.channels.values():
            channel.send(0, rehearsing)

    def receive(self) -> list[Tensor | None]:
        """Point the next replay at new memory. Returns each parameter's share of it."""
        grads: list[Tensor | None] = [None] * len(self.parameters)
        for channel in self.channels.values():
            if channel.sent:
                flat = channel.filler.new_empty(channel.sent)
                channel.address.fill_(flat.data_ptr())
                indices, shapes = zip(*channel.slots)
                for index, grad in zip(indices, unflatten_like(flat, shapes)):
                    if index is not None:
                        grads[index] = grad
        return grads
