"""A packed stack at fixed sizes: its static buffers, and its forward and backward graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import unflatten_like
from ..engine.context import Memory
from ..engine.layout import Layout
from ..engine.run import run_eagerly
from ..engine.spec import StackSpec
from .capture import Pool
from .fingerprint import Fingerprint, with_tensors


class Arena:
    """What the graphs of one stack share. Only one of them holds live activations at a time."""

    def __init__(self) -> None:
        self.pool = Pool()
        self.gradients: dict[tuple[int, torch.dtype], Tensor] = {}
        self.replays = 0
        self.awaiting_backward: Callable[[], object] = lambda: None

    def gradient_buffer(self, tensors: list[Tensor]) -> Tensor:
        key = (sum(tensor.numel() for tensor in tensors), tensors[0].dtype)
        if key not in self.gradients:
            self.gradients[key] = tensors[0].new_empty(key[0])
        return self.gradients[key]


class _CalledParts(nn.ModuleList):
    """Lets `functional_call` reach the parameters that a spec does not hold."""

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


def _run(specs: Sequence[StackSpec], inputs: Sequence[Tensor], layouts: Sequence[Layout]) -> Tensor:
    memory = Memory(inputs[1], layouts[1], *specs[1:]) if len(inputs) > 1 else None
    return run_eagerly(specs[0], inputs[0], layouts[0], memory=memory)


def _static(layout: Any, size: int, capacity: tuple[int, int]) -> Layout:
    """The same kind of layout in buffers of its own, which `Program.load` fills."""
    (sentences, longest), padding = capacity, layout.keys.padding
    keys = layout.keys._replace(padding=None if padding is None else padding.new_zeros(1, size))
    starts, longest = layout.starts.new_zeros(sentences + 1), min(longest, size)
    return Layout(sentences, longest, keys=keys, starts=starts, longest=longest, static=True)


def _fill(buffer: Tensor, rows: Tensor) -> None:
    """Filler rows are zeros. Stale ones could be NaN, which a zero gradient would not cancel."""
    buffer[: len(rows)].copy_(rows)
    if len(rows) < len(buffer):
        buffer[len(rows) :].zero_()


class Program:
    """Rows past the last sentence belong to none, so they change no real row and no gradient."""

    def __init__(
        self,
        arena: Arena,
        inputs: Sequence[Tensor],
        layouts: Sequence[Layout],
        buckets: Sequence[int],
        capacity: tuple[int, int],
    ) -> None:
        self.arena, self.capacity = arena, capacity
        self.inputs = [x.new_zeros(size, *x.shape[1:]) for x, size in zip(inputs, buckets)]
        self.layouts = [_static(layout, size, capacity) for layout, size in zip(layouts, buckets)]
        self.used: list[int] = []  # the parameters that get a gradient
        self.d_weights: list[tuple[Tensor, list[Tensor]]] = []  # flat, and what it is shaped like

    def load(self, inputs: Sequence[Tensor], layouts: Sequence[Layout]) -> None:
        pairs: Any = zip(self.layouts, layouts)
        for buffer, x, (static, layout) in zip(self.inputs, inputs, pairs):
            _fill(buffer, x.detach())
            static.starts.fill_(len(x))[: len(layout.starts)].copy_(layout.starts)
            if layout.keys.padding is not None:
                _fill(static.keys.padding[0], layout.keys.padding[0])

    def build(
        self, specs: Sequence[StackSpec], state: Fingerprint, input_grads: Sequence[bool] | None
    ) -> None:
        """Run once on the loaded batch, and on a GPU capture. `input_grads=None` is inference."""
        parameters, called, device = (
            state.parameters,
            _CalledParts(state.called),
            self.inputs[0].device,
        )
        kind, training = device.type, input_grads is not None
        autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)

        def forward() -> None:
            # Fresh leaves. The real parameters' accumulators are tied to the caller's stream, which
            # would break the capture, and their hooks belong to the real backward pass.
            weights = [p.detach().requires_grad_(training and p.requires_grad) for p in parameters]
            wanted = input_grads or [False] * len(self.inputs)
            leaves = [x.detach().requires_grad_(needed) for x, needed in zip(self.inputs, wanted)]
            self.leaves = leaves + weights
            fresh = {id(real): leaf for real, leaf in zip(parameters, weights)}
            swapped = {name: fresh[id(real)] for name, real in called.named_parameters()}
            work = partial(_run, with_tensors(tuple(specs), fresh), leaves, self.layouts)
            with torch.set_grad_enabled(training), torch.autocast(*autocast):
                self.out = torch.func.functional_call(called, swapped, (work,))

        def backward() -> None:
            wanted = [leaf for leaf in self.leaves if leaf.requires_grad]
            with torch.autocast(kind, enabled=False):
                found = iter(
                    torch.autograd.grad(
                        self.out, wanted, self.d_out, retain_graph=True, allow_unused=True
                    )
                )
            grads: list[Any] = [next(found) if leaf.requires_grad else None for leaf in self.leaves]
            self.d_inputs, d_weights = grads[: len(self.inputs)], grads[len(self.inputs) :]
            groups: dict[torch.dtype, list[int]] = {}
            for index, grad in enumerate(d_weights):
                if grad is not None:
                    groups.setdefault(grad.dtype, []).append(index)
            # One buffer serves every graph of the stack, and is handed out with one copy.
            self.used, self.d_weights = [], []
            for indices in groups.values():
                like = [parameters[index] for index in indices]
                flat = self.arena.gradient_buffer(like)
                torch.cat([d_weights[index].flatten() for index in indices], out=flat)
                self.used += indices
                self.d_weights.append((flat, like))

        self.forward: Callable[[], None] = forward
        forward()
        if training:
            self.backward: Callable[[], None] = backward
            self.d_out = torch.zeros_like(self.out)
            backward()
        self.out = self.out.detach()
        if kind == "cuda":
            torch.cuda.empty_cache()  # the pool cannot reuse what that first run left cached
            self.forward = self.arena.pool.capture(forward, device)
            if training:
                self.backward = self.arena.pool.capture(backward, device)
            # Dropping the autograd graph returns its activations to the pool, for the next capture.
            self.out = self.out.detach()

    def run(self, inputs: Sequence[Tensor], layouts: Sequence[Layout]) -> Tensor:
        self.arena.replays += 1
        self.load(inputs, layouts)
        self.forward()
        return self.out.detach()[: len(inputs[0])].clone()

    def gradients(self, d_out: Tensor, rows: Sequence[int]) -> list[Tensor | None]:
        """Of the inputs, and then of the parameters in the order of `used`."""
        _fill(self.d_out, d_out)
        self.backward()
        grads = [d if d is None else d[:count].clone() for d, count in zip(self.d_inputs, rows)]
        for flat, like in self.d_weights:
            grads += unflatten_like(flat.clone(), like)
        return grads
