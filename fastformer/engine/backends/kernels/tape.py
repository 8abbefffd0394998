"""A layer's forward pass on the kernels, and the tape from which its backward pass runs.

Every microsecond here is paid once per layer. So values are contiguous (rows, width) matrices
whatever the layout, a launch is worked out once per section, and nothing is checked again that
`checks` has vouched for.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from ....compat import empty_matrix
from ....ops.library import trains
from ...plan import HIDDEN, RESIDUAL, VALUE_COUNT, Slot, Value
from ...weights import Matrix
from ..table import Frame

if TYPE_CHECKING:
    from .attention import Keys

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Run:
    """What a section's layers share, forward and backward. It holds no tensor."""

    def __init__(self, device: torch.device, dtype: torch.dtype, stored: torch.dtype) -> None:
        self.device, self.dtype, self.stored = device, dtype, stored  # of matmuls, of parameters
        # CUDA's autocast gives a LayerNorm's output in float32.
        self.normed = torch.float32 if torch.is_autocast_enabled("cuda") else dtype
        self._results = cache(lambda function, *args: function(*args))

    def once(
        self,
        function: Callable[_Arguments, _Result],
        *args: _Arguments.args,
        **_: _Arguments.kwargs,
    ) -> _Result:
        """`function(*args)`, which the section's other layers then reuse."""
        return self._results(function, *args)

    def gradient(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """`a @ b`, which under autocast leaves the accumulators as float32, with no cast."""
        if self.dtype is self.stored:
            return torch.mm(a, b) if out is None else torch.mm(a, b, out=out)
        return torch.mm(a, b, self.stored) if out is None else torch.mm(a, b, self.stored, out=out)


class Gradients:
    """The state of a layer's backward pass."""

    def __init__(self) -> None:
        self.values: list[Tensor | None] = [None] * VALUE_COUNT
        # By slot. What is written under None, for a bias that is not there, is never read.
        self.weights: dict[Slot | None, Tensor | None] = {}
        self.distances: Tensor | None = None
        self.heads: Sequence[Tensor] = ()  # of Q, K and V, from an attention that is torch's
        # Steps whose input was not saved wait here for the Activate that recomputes it.
        self.awaiting_input: list[Callable[[Tensor], None]] = []

    def take(self, value: Value) -> Tensor | None:
        """For the op that wrote the value. Ops before it knew another tensor by that number."""
        gradient, self.values[value] = self.values[value], None
        return gradient

    def need(self, value: Value) -> Tensor:
        gradient = self.take(value)
        assert gradient is not None
        return gradient

    def add(self, value: Value, gradient: Tensor) -> None:
        earlier = self.values[value]
        self.values[value] = gradient if earlier is None else earlier + gradient


class Step(Protocol):
    """What an op's backward needs, but for tensors. A closure would cost the host far more."""

    @property
    def backward(self) -> Callable[..., None]:
        """Takes the `Gradients`, and then the tensors that were recorded with the step."""


class NodeContext(Protocol):
    """What the forward of one of our autograd nodes leaves for its backward."""

    steps: list[tuple[Step, int]]
    slots: Sequence[Slot]
    saved_tensors: tuple[Tensor | None, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


class Tape:
    """The values of a section, and in training what the present layer's backward needs.

    A `Step` must hold no tensor, and get each through `record`. Only those go through autograd's
    hooks, on which checkpointing and offloading rely.
    """

    def __init__(
        self,
        run: Run,
        frame: Frame,
        slots: range,
        matrices: Mapping[int, Matrix],
        adapters: Mapping[int, Sequence[Tensor]],
        may_hand_off: bool,
    ) -> None:
        self.run, self.frame, self.matrices, self.may_hand_off = run, frame, matrices, may_hand_off
        self.adapters = adapters  # by `LowRank.number`: the joined `down`, and then each `up`
        self.training = torch.is_grad_enabled()
        own = frame.bound.weights[slots.start : slots.stop]
        self.weights: dict[Slot | None, Tensor] = dict(zip(slots, own))
        self.trained: set[Slot | None] = set()
        if self.training:
            self.trained = {slot for slot, weight in self.weights.items() if weight.requires_grad}
        self.keys: dict[object, Keys] = {}  # for each kind of attention in the section
        self.values: dict[Value, Tensor] = {}
        self.wanted = [False] * VALUE_COUNT  # whether a value's gradient leads anywhere
        self.waiting_bias: Slot | None = None  # which the last Project left to the next op
        self.is_recomputed = False  # whether backward makes BRANCH again, so that it is not saved
        self.input_is_recomputed = False  # the same for INPUT
        self.widths: list[int] = []  # of the results of the Project that left INPUT
        self.steps: list[tuple[Step, int]] = []
        self.saved: list[Tensor | None] = []
        self.unread: dict[tuple[int, int], Tensor] = {}  # statistics in inference, by their shape

    def start_layer(self, hidden: Tensor | None, residual: Tensor) -> None:
        self.values[RESIDUAL] = residual
        if hidden is not None:
            self.values[HIDDEN] = hidden

    def start_node(self, values: Sequence[Value], inputs: Sequence[Tensor | None]) -> None:
        """The node's first `inputs` are these values."""
        self.wanted, self.steps, self.saved = [False] * VALUE_COUNT, [], []
        for value, given in zip(values, inputs):
            self.wanted[value] = trains(given)

    def finish_node(self, ctx: NodeContext, slots: Sequence[Slot]) -> None:
        ctx.steps, ctx.slots = self.steps, slots
        ctx.save_for_backward(*self.saved)
        self.saved = []

    def statistics(self, rows: int, width: int) -> Tensor:
        """For what a kernel leaves to its backward. In inference, the layers share one."""
        if self.training:
            return empty_matrix(rows, width, torch.float32)
        if (rows, width) not in self.unread:
            self.unread[rows, width] = empty_matrix(rows, width, torch.float32)
        return self.unread[rows, width]

    def record(self, step: Step, *tensors: Tensor | None) -> None:
        self.steps.append((step, len(tensors)))
        self.saved += tensors


def play_back(
    steps: Sequence[tuple[Step, int]], saved: list[Tensor | None], grads: Gradients
) -> None:
    """Each step's tensors leave `saved`, so that recomputed ones are freed as backward goes."""
    for step, count in reversed(steps):
        first = len(saved) - count
        tensors, saved[first:] = saved[first:], ()
        step.backward(grads, *tensors)
