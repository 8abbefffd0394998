"""What one call of a stack brings along. It is passed, and never stored on a module."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

from ..ops.attention import Visibility
from .layout import Layout
from .plan import Attend

if TYPE_CHECKING:
    from .stack import Stack

# Q, K and V as `ops.attention` takes them. One that is None lies beside the one before it.
Projected = tuple[Tensor, Tensor | None, Tensor | None]


class Request(NamedTuple):
    """What the caller wants of a stack."""

    rows: Tensor | None = None  # the only rows of the output that it is given, each at most once
    states: list[Tensor] | None = None  # receives the input and each layer's output, unpacked
    maps: list[Tensor] | None = None  # receives each attention's weights; needs a padded layout

    def obstacle(self) -> str | None:
        """Why this request rules out packing, if it does."""
        return None if self.maps is None else "the attention weights were asked for"


class Memory(NamedTuple):
    """What cross-attention attends to."""

    x: Tensor
    layout: Layout
    encoder: "Stack | None" = None  # still to be run on `x`, so that one graph can hold both


class Cache(Protocol):
    def attend(self, op: Attend, projected: Projected) -> Tensor:
        """One decoding step. Cross-attention is given its queries alone."""


class Context:
    """What every layer of a call shares. It is no tuple, since FSDP would rebuild one."""

    def __init__(
        self,
        layout: Layout,
        memory: Memory | None = None,
        request: Request | None = None,
        cache: Cache | None = None,
        arguments: tuple[object, ...] = (),
    ) -> None:
        self.layout, self.memory, self.cache = layout, memory, cache
        self.request = Request() if request is None else request
        self.arguments = arguments  # the caller's own masks, for layers that have to be called
        self.distances: Tensor | None = None  # the stack's position bias, as `Visibility` has it

    def with_tensors(self, memory: Tensor | None, distances: Tensor | None) -> "Context":
        """The same, with others in place of the two tensors that may have a gradient."""
        source = self.memory
        if source is not None and memory is not None:
            source = Memory(memory, source.layout)
        other = Context(self.layout, source, self.request, self.cache, self.arguments)
        other.distances = distances
        return other

    def key_layout(self, cross: bool) -> Layout:
        return self.memory.layout if cross and self.memory is not None else self.layout

    def keys(self, op: Attend) -> Visibility:
        keys = self.key_layout(op.cross).visibility(self.layout)
        if op.position_bias or op.window is not None:
            distances = self.distances if op.position_bias else None
            keys = keys._replace(distances=distances, window=op.window)
        return keys

    def source(self, x: Tensor, cross: bool) -> Tensor:
        """What an attention with the input `x` takes its keys and values from."""
        return self.memory.x if cross and self.memory is not None else x
