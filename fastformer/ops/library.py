"""Registration with torch.library, and a way around the dispatcher when nothing is watching it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("fastformer", "DEF")


def watched(x: Tensor) -> bool:
    """Whether a compiler, a tracer or a dispatch mode needs to see the op."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or type(x) not in (Tensor, torch.nn.Parameter)
        or x.is_meta
    )


def define(
    schema: str,
    allocate: Callable[..., Any],
    launch: Callable[..., None],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register `fastformer::<name>`, and return the cheapest way to call it.

    `allocate(*args)` makes the outputs, for real and fake tensors alike, so that their strides
    cannot disagree. `launch(outputs, *args)` fills them. `save` and `backward` are those of
    `torch.library.register_autograd`. The first argument must be a tensor.
    """
    name = schema.partition("(")[0]

    def run(*args: Any) -> Any:
        outputs = allocate(*args)
        device = args[0].device
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                launch(outputs, *args)
        else:
            launch(outputs, *args)
        return outputs

    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fastformer, name).default
    torch.library.register_fake(op, allocate, lib=_LIBRARY)
    differentiable = run
    if save is not None and backward is not None:
        backward = first_order(backward)
        torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)

        # A Function with its own setup_context would bind the signature on every call.
        def forward(ctx: Any, *args: Any) -> Any:
            outputs = run(*args)
            save(ctx, args, outputs)
            return outputs

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        node: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        differentiable = node.apply

    def call(*args: Any) -> Any:
        if watched(args[0]):
            return op(*args)
        return differentiable(*args) if torch.is_grad_enabled() else run(*args)

    return call


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse `create_graph=True`. Torch's `once_differentiable` lets some wrong results through."""

    def checked(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "fastformer's kernels have no double backward (create_graph=True). "
                "Run the forward pass under fastformer.backend('reference')."
            )
        return backward(ctx, *grads)

    return checked
