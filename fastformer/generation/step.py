"""What a search step asks of the model: the next logits, from a cache where the layers allow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import has_hooks
from ..engine.layout import Layout
from ..engine.run import run_stack
from ..engine.spec import StackSpec, called_parts
from .cache import KeyValueCache
from .search import Options

Head = Callable[[Tensor], Tensor]


class StepEmbedding(NamedTuple):
    """`embed(prefix, step)` gives the vectors of the prefix's last position, which is `step`."""

    embed: Callable[[Tensor, Tensor], Tensor]
    known: bool  # the user's own may have no position beyond a sentence's end


def _capturable(root: object) -> bool:
    """A hook would fire only at the capture, and code of the user's may read the device."""
    return isinstance(root, nn.Module) and all(
        type(module).__module__.startswith(("torch.nn.", "fastformer.")) and not has_hooks(module)
        for module in root.modules()
    )


class CachedDecoder:
    def __init__(
        self,
        spec: StackSpec,
        embedding: StepEmbedding,
        head: Head,
        memory: Tensor,
        padding: Tensor,
        options: Options,
    ) -> None:
        self.spec, self.embed, self.head = spec, embedding.embed, head
        self.may_overrun, self.length = embedding.known, 0
        self.capturable = all(map(_capturable, [head, *called_parts(spec)]))
        self.cache = KeyValueCache(spec, memory, padding, options.beams)
        self.x: Any = None

    def reserve(self, positions: int) -> None:
        self.cache.reserve(positions)

    def feed(self, tokens: Tensor, step: Tensor) -> None:
        self.length += 1
        x, self.cache.step = self.embed(tokens[:, : self.length], step), step
        self.x = x if self.x is None else self.x.copy_(x)  # a graph reads it at a fixed address

    def logits(self) -> Tensor:
        return self.head(run_stack(self.spec, self.x, Layout(len(self.x), 1), cache=self.cache))

    def reorder(self, parents: Tensor, step: Tensor) -> None:
        self.cache.reorder(parents, step)


class UncachedDecoder:
    """For a decoder that can only be called whole: each step runs it on the prefix so far."""

    capturable = may_overrun = False

    def __init__(
        self,
        decode: Callable[..., Tensor],
        head: Head,
        memory: Tensor,
        padding: Tensor,
        options: Options,
    ) -> None:
        self.decode, self.head, self.length = decode, head, 0
        self.memory = memory.repeat_interleave(options.beams, 0)
        self.src_mask = ~padding.repeat_interleave(options.beams, 0)[:, None]

    def reserve(self, positions: int) -> None:
        """Nothing is kept between steps."""

    def feed(self, tokens: Tensor, step: Tensor) -> None:
        self.length += 1
        self.prefix = tokens[:, : self.length]

    def logits(self) -> Tensor:
        past = torch.ones(1, self.length, self.length, dtype=torch.bool, device="cpu").tril()
        return self.head(self.decode(self.memory, self.src_mask, self.prefix, past)[:, -1])

    def reorder(self, parents: Tensor, step: Tensor) -> None:
        """The tokens are all the state there is."""
