"""What all ops promise to autograd, torch.library and the compiler."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastformer as ff
from fastformer import functional
from tests.harness.compare import ACTIVATION, ATTENTION, LOSS, NORM, differentiate, randn
from tests.harness.device import DEVICE
from tests.harness.kernels import fused, launches

TARGET = torch.tensor([0, 6, -100, 3, 3, 1, -100, 2, 5, 4], device=DEVICE)
STARTS = torch.tensor([0, 3, 10], dtype=torch.int32, device=DEVICE)


def attention(x, w, p):
    q = x.view(2, 5, 2, 8).transpose(1, 2)
    return functional.scaled_dot_product_attention(q, q * 2, q * 3, w[:5], p)


def varlen(x, w, p):
    q = (x * w).view(10, 2, 8)
    return functional.varlen_attention(q, q * 2, q * 3, STARTS, STARTS, 7, 7, dropout_p=p)


def norm(x, w, p):
    return functional.dropout_add_layer_norm(x, x * 2, w, w * 3, dropout_p=p, x_bias=w * 2)


def activation(x, w, p):
    return functional.bias_activation_dropout(x, w, "gelu", dropout_p=p)


def loss(x, w, p, reduction="none"):
    return functional.linear_cross_entropy(x, x[:7] * 2, TARGET, w[:7], reduction=reduction)


def mean_loss(x, w, p):
    return loss(x, w, p, "mean")


every_op = pytest.mark.parametrize(
    "op, kernels",
    [
        (attention, ATTENTION),
        (varlen, ATTENTION),
        (norm, NORM),
        (activation, ACTIVATION),
        (loss, LOSS),
        (mean_loss, LOSS),
    ],
    ids=["attention", "varlen", "norm", "activation", "loss", "mean loss"],
)


def leaves():
    return randn(10, 16).requires_grad_(), randn(16).requires_grad_()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastformer":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@every_op
def test_opcheck(op, kernels):
    with fused(*kernels), Recorder() as recorder:
        out = op(*leaves(), 0.2)
        out.backward(torch.randn_like(out))
    assert len(recorder.calls) == (1 if op is mean_loss else 2)
    for (registered, args), forward in zip(recorder.calls, (True, False)):
        args = [
            x.detach().requires_grad_(forward and x.is_floating_point())
            if torch.is_tensor(x)
            else x
            for x in args
        ]
        assert set(torch.library.opcheck(registered, args).values()) == {"SUCCESS"}


@every_op
def test_fullgraph_compilation_gives_the_same_bits(op, kernels):
    inputs = dict(zip("xw", leaves()))
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    results = []
    for function in (op, compiled):
        torch.manual_seed(1)
        with fused(*kernels):
            results.append(differentiate(partial(function, p=0.2), inputs))
    torch.testing.assert_close(*results)


@every_op
def test_backward_repeats_follows_its_forward_and_overwrites_nothing(op, kernels):
    inputs = leaves()
    with fused(kernels[0]):
        out = op(*inputs, 0.2)
    incoming = torch.randn_like(out)
    before = incoming.clone()
    with ff.backend("reference"), launches() as counts:
        grads = [torch.autograd.grad(out, inputs, incoming, retain_graph=True) for _ in range(2)]
    assert counts[kernels[-1]] == (0 if op is mean_loss else 2)
    torch.testing.assert_close((grads[0], incoming), (grads[1], before), rtol=0, atol=0)


@every_op
def test_double_backward_raises(op, kernels):
    inputs = leaves()
    with fused(kernels[0]), pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(op(*inputs, 0.0).sum(), inputs, create_graph=True)


@every_op
def test_the_reference_launches_nothing(op, kernels):
    with ff.backend("reference"), launches() as counts:
        op(*leaves(), 0.2).sum().backward()
    assert not counts


@pytest.mark.parametrize("op", [norm, activation, loss])
def test_torch_func_falls_back(op):
    x, w = leaves()
    with ff.backend("reference"):
        (expected,) = torch.autograd.grad(op(x, w, 0.0).square().sum(), x)
    torch.testing.assert_close(torch.func.grad(lambda x: op(x, w, 0.0).square().sum())(x), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_follows_the_users_autocast_dtype(dtype):
    with torch.autocast(DEVICE.type, dtype), fused(ATTENTION[0]):
        assert attention(*leaves(), 0.0).dtype == varlen(*leaves(), 0.0).dtype == dtype
