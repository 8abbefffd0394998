"""What one call of a stack brings along. It is passed, and never stored on a module."""

from typing import NamedTuple, Protocol

from torch import Tensor

from ..ops.attention import Visibility
from .layout import Layout
from .spec import Attention, StackSpec


class Request(NamedTuple):
    """What the caller wants of a stack."""

    rows: Tensor | None = None  # the only rows of the output that it reads, and is then given
    states: list[Tensor] | None = None  # receives the input and each layer's output, unpacked
    maps: list[Tensor] | None = None  # receives each attention's weights; needs a padded layout

    def obstacle(self) -> str | None:
        """Why this request rules out packing, if it does."""
        return None if self.maps is None else "the attention weights were asked for"


class Memory(NamedTuple):
    """What cross-attention attends to."""

    x: Tensor
    layout: Layout
    encoder: StackSpec | None = None  # still to be run on `x`, so that one graph can hold both


class Cache(Protocol):
    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        """One decoding step of an attention, up to its output projection."""


class Context:
    """What every layer of a call shares. It is no tuple, since FSDP would rebuild one."""

    def __init__(
        self,
        layout: Layout,
        memory: Memory | None = None,
        maps: list[Tensor] | None = None,
        cache: Cache | None = None,
        distances: Tensor | None = None,
    ) -> None:
        self.layout, self.memory, self.maps, self.cache = layout, memory, maps, cache
        self.distances = distances  # the stack's position bias

    def with_tensors(self, memory: Tensor | None, distances: Tensor | None) -> "Context":
        """The same, with others in place of the two tensors that may have a gradient."""
        source = self.memory
        if source is not None and memory is not None:
            source = Memory(memory, source.layout)
        return Context(self.layout, source, self.maps, self.cache, distances)

    def keys(self, cross: bool) -> Visibility:
        source = self.memory.layout if cross and self.memory is not None else self.layout
        keys = source.visibility(self.layout)
        return keys if cross or self.distances is None else keys._replace(distances=self.distances)

    def source(self, x: Tensor, cross: bool) -> Tensor:
        """What an attention with the input `x` takes its keys and values from."""
        return self.memory.x if cross and self.memory is not None else x
