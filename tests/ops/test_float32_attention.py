"""Float32 on the tensor cores: three TF32 products, or with torch's setting on, one."""

import pytest
import torch

from fastformer.functional import scaled_dot_product_attention as sdpa
from fastformer.reference import attention as reference
from fastformer.reference.tolerance import widened
from tests import simulator
from tests.harness.compare import ATTENTION, assert_within_tolerance, check_op, differentiate
from tests.harness.kernels import fused

from .test_attention import qkv


def ours(q, k, v):
    return sdpa(q, k, v)


def with_tf32(work):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with fused(*ATTENTION):
            return work()
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("dim, keys", [(64, 600), (128, 70)])
def test_three_products_meet_the_rule_where_nothing_cancels(dim, keys):
    inputs = {name: x.abs() for name, x in qkv(1, 1, 20, keys, dim, torch.float32).items()}
    check_op(ours, reference.explicit, inputs, ATTENTION)


@pytest.mark.simulator
def test_the_tensor_cores_do_three_times_the_work_of_tf32():
    inputs = qkv(1, 1, 32, 32, 64, torch.float32)

    def flops():
        events = simulator.trace(lambda: differentiate(ours, inputs))
        return [sum(e.flops for e in events if e.name == name) for name in ATTENTION]

    once = with_tf32(flops)
    # The warps may share out a lone product differently, and repeat less of it.
    assert all(0 < 3 * one <= three < 4 * one for one, three in zip(once, flops(), strict=True))


def test_huge_scores_are_the_same_in_every_kernel():
    inputs = qkv(1, 2, 300, 300, 64, torch.float32)
    inputs["q"] *= 1e9
    with fused(*ATTENTION):
        assert all(x.isfinite().all() for x in differentiate(ours, inputs).values())


@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0x7FC00000, -1, 0x7F800000], ids=hex)
@pytest.mark.parametrize("name", "qkv")
def test_no_nan_or_infinity_is_rounded_away(name, bits):
    inputs = {n: x.abs() for n, x in qkv(1, 1, 20, 20, 64, torch.float32).items()}
    inputs[name].view(torch.int32)[0, 0, 3, 5] = bits
    with fused(ATTENTION[0]):
        assert not ours(**inputs).isfinite().all()


@pytest.mark.parametrize("value", [torch.finfo(torch.float32).min, -torch.inf])
def test_a_key_at_the_end_of_the_range_gets_no_weight(value):
    q, k, v = qkv(1, 1, 20, 20, 64, torch.float32).values()
    k[0, 0, 3, 2] = value
    with fused(ATTENTION[0]):
        actual = {"output": ours(q.abs() / 10, k, v)}
    inputs = {"q": q.abs() / 10, "k": k, "v": v}
    assert_within_tolerance(actual, lambda **x: {"output": reference.explicit(**x)}, inputs)


class Tf32Product(torch.autograd.Function):
    """As cuBLAS makes it, both ways: each operand is rounded to 11 bits."""

    @staticmethod
    def product(a, b):
        if a.dtype == torch.float64:
            return a @ b
        a, b = ((x.view(torch.int32) + 0x1000 & -0x2000).view(x.dtype) for x in (a, b))
        return a @ b

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return Tf32Product.product(a, b)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return Tf32Product.product(grad, b.mT), Tf32Product.product(a.mT, grad)


def in_tf32(q, k, v):
    return Tf32Product.apply((Tf32Product.apply(q, k.mT) / 8).softmax(-1), v)


def test_tf32_is_rounded_and_not_cut_off():
    inputs = qkv(1, 2, 70, 70, 64, torch.float32)
    inputs["v"] = inputs["v"].abs() + 1
    actual = with_tf32(lambda: differentiate(ours, inputs))
    assert_within_tolerance(actual, lambda **x: differentiate(in_tf32, x), inputs)
    # Cutting the operands off would make every output too small.
    too_small = actual["output 0"] < reference.explicit(**widened(inputs))
    assert 0.25 < too_small.float().mean() < 0.75
