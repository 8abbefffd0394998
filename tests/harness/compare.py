"""Running an op three ways, and proving that its kernels ran."""

import copy
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastformer as ff
from fastformer.kernels import extension
from fastformer.reference import tolerance

from .device import DEVICE, ON_GPU

ATTENTION = ("attention_forward", "attention_backward_query", "attention_backward_key_value")
NORM = ("add_norm_forward", "add_norm_backward")
ACTIVATION = ("bias_activation_forward", "bias_activation_backward")
LOSS = ("cross_entropy_rows",)
EVERYTHING = (*ATTENTION, *NORM, *ACTIVATION)
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


@contextmanager
def launches():
    """Count the kernels launched inside the block, by name, at the last step before the device."""
    from triton.compiler import CompiledKernel
    from triton.runtime.interpreter import InterpretedFunction

    counts = Counter()
    # Every launch of a compiled kernel asks for its metadata, whichever way it is made.
    hook = (CompiledKernel, "launch_metadata") if ON_GPU else (InterpretedFunction, "run")
    run = getattr(*hook)

    def counted_run(kernel, *args, **kwargs):
        counts[kernel.name if ON_GPU else kernel.fn.__name__] += 1
        return run(kernel, *args, **kwargs)

    def counted(name, function):
        def call(*args):
            counts[name] += 1
            return function(*args)

        return call

    module = extension._cuda_build() if ON_GPU else extension.host_build
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(*hook, counted_run))
        for name in (name for name in dir(module) if not name.startswith("_")):
            stack.enter_context(
                mock.patch.object(module, name, counted(name, getattr(module, name)))
            )
        yield counts


@contextmanager
def fused(*kernels):
    """Force the kernels, and fail unless each of those named is launched."""
    with ff.backend("fused"), launches() as counts:
        yield counts
    assert not [name for name in kernels if not counts[name]], f"only these ran: {dict(counts)}"


@contextmanager
def on_the_reference():
    """On a GPU it would pick among torch's fused kernels, which are not ours to judge."""
    with ff.backend("reference"), sdpa_kernel(SDPBackend.MATH) if ON_GPU else nullcontext():
        yield


def _named(outputs):
    if isinstance(outputs, dict):
        return {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}
    outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)
    return {f"output {i}": out for i, out in enumerate(outputs) if out is not None}


def differentiate(function, inputs, parameters=()):
    """The outputs, and each floating-point input's gradient, for fixed incoming gradients."""
    leaves = {
        name: x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in inputs.items()
    }
    outputs = _named(function(**leaves))
    wanted = {
        n: x for n, x in {**leaves, **dict(parameters)}.items() if getattr(x, "requires_grad", 0)
    }
    generator = torch.Generator().manual_seed(1)
    # Eighths are exact in every dtype, so all three runs get the same incoming gradient.
    incoming = [
        (torch.randn(out.shape, generator=generator) * 8).round().div(8).to(out)
        for out in outputs.values()
    ]
    with torch.autocast(DEVICE.type, enabled=False):
        grads = torch.autograd.grad(
            [*outputs.values()], [*wanted.values()], incoming, allow_unused=True
        )
    gradients = {
        f"gradient of {name}": torch.zeros_like(x) if grad is None else grad
        for (name, x), grad in zip(wanted.items(), grads)
    }
    return {name: out.detach() for name, out in outputs.items()} | gradients


def widened(inputs):
    return {
        name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in inputs.items()
    }


def assert_within_tolerance(actual, explicit, oracle, factor=tolerance.OP):
    failures = [v for v in tolerance.judge(actual, explicit, oracle, factor) if not v.ok]
    assert not failures, "\n".join(f"{v.name}: {v.error:.3g} > {v.allowed:.3g}" for v in failures)


def check_op(function, explicit, inputs, kernels=None):
    """Hold `function` to the tolerance rule: on the named kernels, or else on the reference."""
    before = copy.deepcopy(inputs)
    with on_the_reference() if kernels is None else fused(*kernels):
        actual = differentiate(function, inputs)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
    oracle = differentiate(explicit, widened(inputs))
    assert_within_tolerance(actual, differentiate(explicit, inputs), oracle)
    return actual


def check_module(ours, stock, inputs, kernels=None, call=None, call_stock=None):
    """The same for a module against torch's, with every parameter's gradient.

    The math back end is as near as a stock module comes to the explicit maths.
    """
    call = call or (lambda module, **inputs: module(**inputs))

    def run(module, inputs, call):
        return differentiate(lambda **x: call(module, **x), inputs, module.named_parameters())

    with on_the_reference() if kernels is None else fused(*kernels):
        actual = run(ours, inputs, call)
    with sdpa_kernel(SDPBackend.MATH):
        explicit = run(stock, inputs, call_stock or call)
        with torch.autocast(DEVICE.type, enabled=False):
            oracle = run(copy.deepcopy(stock).double(), widened(inputs), call_stock or call)
    assert_within_tolerance(actual, explicit, oracle, tolerance.MODEL)
    return actual


def randomized(module):
    """Biases start at 0 and norm weights at 1, which would hide a fault in either."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return module.to(DEVICE)


def padding_mask(lengths, total):
    return (torch.arange(total) >= torch.tensor(lengths)[:, None]).to(DEVICE)
