"""Holding an op or a module, with all its gradients, to the tolerance rule."""

import copy
import os
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastformer.reference import tolerance

from .device import DEVICE, ON_GPU
from .kernels import fused, on_the_reference

ATTENTION = ("attention_forward", "attention_backward_query", "attention_backward_key_value")
NORM = ("add_norm_forward", "add_norm_backward")
ACTIVATION = ("bias_activation_forward", "bias_activation_backward")
GATED = ("gated_activation_forward", "gated_activation_backward")
LOSS = ("cross_entropy_rows",)
EVERYTHING = (*ATTENTION, *NORM, *ACTIVATION)
GATED_LAYER = (*ATTENTION, *NORM, *GATED)
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
SEED = int(os.environ.get("FASTFORMER_SEED", 0))


def reseed(case=0):
    """Seed a test's data. FASTFORMER_SEED gives every test other data."""
    torch.manual_seed(case + 100_003 * SEED)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def forward(module, **inputs):
    return module(**inputs)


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


def assert_within_tolerance(actual, explicit, inputs, factor=tolerance.OP):
    """`explicit(**inputs)` returns the same named results as `actual` holds."""
    failures = [v for v in tolerance.judge(actual, explicit, inputs, factor) if not v.ok]
    assert not failures, "over the limit:\n" + "\n".join(
        f"{v.name}: {v.error:.3g} > {v.allowed:.3g}" for v in failures
    )


def check_op(function, explicit, inputs, kernels=None):
    """Hold `function` to the tolerance rule: on the named kernels, or else on the reference."""
    before = copy.deepcopy(inputs)
    with on_the_reference() if kernels is None else fused(*kernels):
        actual = differentiate(function, inputs)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
    assert_within_tolerance(actual, lambda **x: differentiate(explicit, x), inputs)
    return actual


def check_both_paths(function, explicit, inputs, kernels):
    """`check_op` on the reference, and then on the kernels if there is a GPU for them."""
    actual = check_op(function, explicit, inputs)
    return check_op(function, explicit, inputs, kernels) if ON_GPU else actual


def check_module(ours, stock, inputs, kernels=None, call=None, call_stock=None):
    """The same for a module against torch's, with every parameter's gradient.

    The math back end is as near as a stock module comes to the explicit maths.
    """
    call = call or forward

    def run(call, module, **inputs):
        return differentiate(partial(call, module), inputs, module.named_parameters())

    with on_the_reference() if kernels is None else fused(*kernels):
        actual = run(call, ours, **inputs)
    with sdpa_kernel(SDPBackend.MATH):
        explicit = partial(run, call_stock or call)
        assert_within_tolerance(actual, explicit, {"module": stock} | inputs, tolerance.MODEL)
    return actual


def tensors_in(result, name="result"):
    """Each floating-point tensor of a nest of tuples, lists and dicts, by its path."""
    if torch.is_tensor(result):
        return {name: result.detach()} if result.is_floating_point() else {}
    if isinstance(result, tuple | list):
        result = dict(enumerate(result))
    parts = result.items() if isinstance(result, dict) else ()
    return {path: x for key, part in parts for path, x in tensors_in(part, f"{name}.{key}").items()}


def check_results(actual, stock, call, **inputs):
    """Hold any nest of results to the tolerance rule. `call(stock, **inputs)` gives its like."""

    def explicit(module, **inputs):
        return tensors_in(call(module, **inputs))

    with sdpa_kernel(SDPBackend.MATH):
        assert_within_tolerance(
            tensors_in(actual), explicit, {"module": stock} | inputs, tolerance.MODEL
        )


def check_call(ours, stock, call=None, **inputs):
    """`check_results` for one call of both models, which by default is their `forward`."""
    call = call or forward
    check_results(actual := call(ours, **inputs), stock, call, **inputs)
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
