from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastformer.functional import dropout_add_layer_norm
from fastformer.kernels import layer_norm as launchers
from fastformer.ops.layer_norm import Norm, add_norm
from fastformer.reference import layer_norm as reference
from fastformer.reference.tolerance import widened
from tests.harness.compare import (
    DTYPES,
    NORM,
    check_both_paths,
    check_op,
    differentiate,
    randn,
    reseed,
)
from tests.harness.device import DEVICE
from tests.harness.kernels import fused, on_the_reference


def operands(shape, dtype, wide=None):
    rows = {"x": randn(*shape, dtype=dtype), "residual": randn(*shape, dtype=wide or dtype)}
    names = ("weight", "bias", "x_bias")
    return rows | {name: randn(shape[-1], dtype=wide or dtype) for name in names}


def check(inputs, return_sum=False, eps=1e-5):
    def explicit(**inputs):
        pair = reference.explicit(**inputs, eps=eps)
        return pair if return_sum else pair[0]

    ours = partial(dropout_add_layer_norm, return_sum=return_sum, eps=eps)
    return check_both_paths(ours, explicit, inputs, NORM)


def test_the_oracle_is_torchs_layer_norm():
    def torchs(x, residual, weight, bias, x_bias):
        return F.layer_norm(residual + x + x_bias, (17,), weight, bias)

    inputs = widened(operands((3, 17), torch.float32))
    ours = differentiate(normalized, inputs)
    torch.testing.assert_close(ours, differentiate(torchs, inputs))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("return_sum", [False, True])
def test_post_norm_and_pre_norm(dtype, return_sum):
    check(operands((3, 5, 768), dtype), return_sum)


def normalized(**inputs):
    return reference.explicit(**inputs)[0]


@pytest.mark.parametrize("width", [1, 3, 17, 1000, 16384])
def test_widths(width):
    check(operands((3, width), torch.float32))


def test_programs_that_walk_over_many_blocks(monkeypatch):
    monkeypatch.setattr(launchers, "processors", lambda device: 1)
    check(operands((41, 520), torch.bfloat16))


def test_more_partial_sums_than_one_reduction_step():
    check(operands((131, 1030), torch.float32))


def test_a_float32_residual_stays_float32():
    results = check(operands((9, 40), torch.bfloat16, torch.float32), return_sum=True)
    assert results["output 1"].dtype == torch.float32


@given(
    shape=st.lists(st.integers(1, 6), max_size=2),
    width=st.integers(8, 70),
    dtype=st.sampled_from(DTYPES),
    absent=st.sets(st.sampled_from(["residual", "weight", "bias", "x_bias"])),
    stride=st.sampled_from(["contiguous", "sliced", "reversed axes"]),
    return_sum=st.booleans(),
)
def test_shapes_strides_and_absent_operands(shape, width, dtype, absent, stride, return_sum):
    reseed(width)

    def relaid(x):
        if stride == "sliced":
            return x.repeat_interleave(2, -1)[..., 1::2]
        axes = [*reversed(range(x.dim()))]
        return x.permute(axes).contiguous().permute(axes) if stride == "reversed axes" else x

    def ours(**inputs):
        y, total = dropout_add_layer_norm(**inputs, return_sum=True)
        y.register_hook(relaid)
        return (y, total) if return_sum else y

    inputs = {
        n: None if n in absent else relaid(x) for n, x in operands((*shape, width), dtype).items()
    }
    check_op(ours, lambda **x: reference.explicit(**x)[: 1 + return_sum], inputs, NORM)


def test_only_the_sum_is_used():
    def ours(**inputs):
        return dropout_add_layer_norm(**inputs, return_sum=True)[1]

    check_op(ours, lambda **x: reference.explicit(**x)[1], operands((4, 20), torch.half), NORM)


def test_no_rows():
    inputs = operands((0, 8), torch.float32)
    check_op(dropout_add_layer_norm, normalized, inputs, kernels=())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_constant_row_gives_the_bias(dtype):
    x = (randn(20, 1, dtype=dtype) * 100).expand(20, 777)
    weight, bias = randn(777, dtype=dtype), randn(777, dtype=dtype)
    with fused(NORM[0]):
        assert torch.equal(
            dropout_add_layer_norm(x, None, weight, bias, eps=1e-12), bias.expand_as(x)
        )


TORCH_MISSES = pytest.mark.xfail(
    reason="F.layer_norm's backward does not centre the rows, and errs by up to 3 times the limit",
    raises=AssertionError,
    strict=False,  # the fault is torch's, and shows on some CPUs and data only
)


@pytest.mark.parametrize(
    "kernels", [pytest.param(None, marks=TORCH_MISSES), NORM], ids=["torch", "kernels"]
)
def test_statistics_survive_a_large_mean(kernels):
    inputs = operands((8, 512), torch.float32) | {"residual": None, "x_bias": None}
    inputs["x"] += 10_000
    check_op(dropout_add_layer_norm, normalized, inputs, kernels)


@pytest.mark.parametrize(
    "context", [on_the_reference, partial(fused, NORM[0])], ids=["reference", "kernel"]
)
def test_autocast_follows_the_devices_policy(context):
    x, weight = randn(4, 8, dtype=torch.bfloat16), randn(8)
    with torch.autocast(DEVICE.type, torch.bfloat16), context():
        ours = dropout_add_layer_norm(x, None, weight, weight)
        assert ours.dtype == F.layer_norm(x, (8,), weight, weight).dtype


def test_frozen_weights_cost_no_reduction():
    inputs = operands((4, 8), torch.float32)
    inputs["x"].requires_grad_()
    with fused(*NORM) as counts:
        dropout_add_layer_norm(**inputs).sum().backward()
    assert not counts["add_norm_reduce"]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"residual": torch.zeros(8)}, r"residual has shape \(8,\), expected \(4, 8\)"),
        ({"weight": torch.zeros(7)}, r"weight has shape \(7,\), expected \(8,\)"),
        ({"x_bias": torch.zeros(8, device="meta")}, "x_bias is on meta"),
        ({"dropout_p": -0.1}, "dropout_p must be between"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        dropout_add_layer_norm(**operands((4, 8), torch.float32) | change)


def test_past_the_width_limit_auto_falls_back_and_fused_raises():
    inputs = operands((1, 16385), torch.float32)
    assert dropout_add_layer_norm(**inputs).shape == (1, 16385)
    with fused(), pytest.raises(RuntimeError, match="width 16385"):
        dropout_add_layer_norm(**inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "dtype, width", [(torch.float32, 17), (torch.bfloat16, 512), (torch.half, 3)]
)
def test_rms_norm_subtracts_no_mean(dtype, width):
    def ours(x, residual, weight):
        return add_norm(x, residual, Norm(weight, None, 1e-6, rms=True), pre_norm=True)

    def explicit(x, residual, weight):
        return reference.explicit(x, residual, weight, None, eps=1e-6, rms=True)

    inputs = {name: randn(5, width, dtype=dtype) + 2 for name in ("x", "residual")}
    check_both_paths(ours, explicit, inputs | {"weight": randn(width, dtype=dtype)}, NORM)
