"""The CPU's laid-out matmuls, each against the plain one."""

import pytest
import torch
import torch.nn.functional as F

from fastformer import compat
from fastformer.ops import cpu_matmul
from fastformer.reference.activation import FUNCTIONS
from tests.harness.compare import assert_within_tolerance, reseed
from tests.harness.processes import python

from .checks import needs_onednn

pytestmark = [pytest.mark.unsimulated, needs_onednn]


@pytest.mark.parametrize("activation", [None, *FUNCTIONS])
@pytest.mark.parametrize("rows", [1, 70])
def test_a_packed_matmul_with_each_epilogue(activation, rows):
    shapes = {"x": (2, 37, rows), "weight": (19, 37), "bias": (19,), "residual": (2, rows, 19)}
    inputs = {name: torch.randn(shape) for name, shape in shapes.items()}

    def explicit(x, weight, bias, residual):
        y = F.linear(x.mT, weight, bias)
        return {"y": residual + (FUNCTIONS[activation](y) if activation else y)}

    x, weight, bias, residual = inputs.values()
    matmul = cpu_matmul.lay_out(weight, bias, None)
    assert matmul.weight.is_mkldnn
    assert_within_tolerance({"y": matmul(x.mT, activation, residual)}, explicit, inputs)


def check_int8():
    """The error is within half a step of each operand, also where 16-bit sums would saturate."""
    x = torch.randn(9, 96) * torch.logspace(-4, 4, 9)[:, None]
    weight, bias = torch.randn(40, 96) * torch.logspace(-2, 2, 40)[:, None], torch.randn(40)
    x[0], x[1], x[2], weight[0], weight[1] = 0, 3, 1, 1, 0
    x[2, 0] = 0
    matmul = cpu_matmul.lay_out(weight, bias, torch.int8)
    saturating = cpu_matmul.pairs_saturate()
    error = (matmul(x) - F.linear(x.double(), weight.double(), bias.double())).abs()
    x_error = (x.amax(1, True) - x.amin(1, True)) / 255 / 2
    weight_error = weight.abs().amax(1) / (63 if saturating else 127) / 2
    bound = (
        x_error * (weight.abs().sum(1) + 96 * weight_error) + x.abs().sum(1, True) * weight_error
    )
    assert (error <= bound + 1e-6).all()
    assert torch.equal(matmul(x)[4:5], matmul(x[4:5]))  # no token depends on its batch
    return saturating


def check_the_largest_sums():
    """Inputs of 255 give the largest sum that any pair can have, and it must come out exact."""
    for rows, width, channels in [(1, 384, 384), (25, 1536, 384), (300, 77, 50), (2, 1, 3)]:
        weight = torch.randn(channels, width)
        weight[::2] = weight[::2].abs()
        matmul = cpu_matmul.lay_out(weight, None, torch.int8)
        x, ones = torch.full((rows, width), 255, dtype=torch.uint8), torch.ones(channels)
        sums = compat.onednn_int8_linear(x, matmul.weight, ones, matmul.zero_points)
        integers = (weight / matmul.scales[:, None]).round().long()
        assert torch.equal(sums, (255 * integers.sum(1)).float().expand_as(sums))
        assert width == 1 or integers.abs().max() > 63


def test_int8():
    check_int8()
    check_the_largest_sums()


def check_int8_alone():
    reseed()
    check_the_largest_sums()
    print(check_int8())


@pytest.mark.parametrize("instructions", ["AVX2", "AVX512_CORE"])
def test_int8_on_a_cpu_without_vnni(instructions):
    code = "from tests.serving.test_cpu_matmul import check_int8_alone; check_int8_alone()"
    assert python("-c", code, ONEDNN_MAX_CPU_ISA=instructions).stdout == "True\n"


@pytest.mark.parametrize("dtype", [None, torch.int8])
@pytest.mark.parametrize("activation", [None, *FUNCTIONS])
def test_a_nan_stays_and_stays_in_its_token(dtype, activation):
    x = torch.randn(3, 32)
    x[1, 5] = torch.nan
    y = cpu_matmul.lay_out(torch.randn(24, 32), None, dtype)(x, activation)
    assert y[1].isnan().all() and y[::2].isfinite().all()


@pytest.mark.parametrize("dtype", [None, torch.int8])
def test_no_rows_keep_their_shape(dtype):
    matmul = cpu_matmul.lay_out(torch.randn(24, 32), None, dtype)
    assert matmul(torch.randn(3, 0, 32)).shape == (3, 0, 24)
