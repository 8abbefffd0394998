"""Registration with torch.library, and a way around the dispatcher when nothing is watching it."""

import inspect
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from .. import compat

_LIBRARY = torch.library.Library("fastformer", "DEF")
Gradients = dict[str, Tensor | None]
Result = TypeVar("Result")
Saved = TypeVar("Saved", covariant=True)
Settings = TypeVar("Settings")


class Context(Protocol[Saved, Settings]):
    """Autograd's `ctx`, with the types of the tensors and of the settings that an op keeps."""

    settings: Settings
    needs_input_grad: tuple[bool, ...]

    @property
    def saved_tensors(self) -> Saved: ...
    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


def needs_dispatcher(x: Tensor) -> bool:
    """Whether a compiler, a tracer or a dispatch mode has to see each op."""
    return (
        torch.compiler.is_compiling()
        or compat.in_dispatch_mode()
        or type(x) not in (Tensor, torch.nn.Parameter)
    )


def define(
    schema: str,
    raw: Callable[..., Result],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Gradients] | None = None,
) -> Callable[..., Result]:
    """Register `fastformer::<name>`, and return the cheapest way to call it.

    `raw(*args, launch=True)` allocates the outputs and fills them. With `launch=False` it serves
    fake tensors, so their strides cannot disagree. Its first argument is a tensor.
    `save(ctx, outputs, *args)` keeps what `backward(ctx, *grads)` needs, and that returns gradients
    under the names of `raw`'s arguments. Exported programs hold the schema, so it may
    only gain arguments with defaults.
    """
    name = schema.partition("(")[0]
    parameters = [*inspect.signature(raw).parameters]
    arguments = parameters[: parameters.index("launch")]

    def run(x: Tensor, *args: object) -> Result:
        device = x.get_device()
        if device < 0 or device == torch.cuda.current_device():
            return raw(x, *args)
        with torch.cuda.device(device):
            return raw(x, *args)

    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fastformer, name).default
    torch.library.register_fake(op, lambda *args: raw(*args, launch=False), lib=_LIBRARY)
    differentiable: Callable[..., Result] = run
    if save is not None and backward is not None:

        def set_up(ctx: object, inputs: tuple[object, ...], output: Result) -> None:
            save(ctx, output, *inputs)

        # A Function with its own setup_context would bind the signature on every call.
        def forward(ctx: object, x: Tensor, *args: object) -> Result:
            outputs = run(x, *args)
            save(ctx, outputs, x, *args)
            return outputs

        @first_order
        def in_order(ctx: object, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            return tuple(map(backward(ctx, *grads).get, arguments))

        torch.library.register_autograd(op, in_order, setup_context=set_up, lib=_LIBRARY)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(in_order)}
        node: type[torch.autograd.Function] = type(
            name.title().replace("_", ""), (torch.autograd.Function,), methods
        )
        differentiable = node.apply

    def call(x: Tensor, *args: object) -> Result:
        if needs_dispatcher(x):
            return op(x, *args)
        return differentiable(x, *args) if torch.is_grad_enabled() else run(x, *args)

    return call


def trains(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def first_order(backward: Callable[..., Result]) -> Callable[..., Result]:
    """Refuse `create_graph=True`. Torch's `once_differentiable` lets some wrong results through."""

    def checked(ctx: object, *grads: Tensor | None) -> Result:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "fastformer's kernels have no double backward (create_graph=True). "
                "Run the forward pass under fastformer.backend('reference')."
            )
        return backward(ctx, *grads)

    return checked
