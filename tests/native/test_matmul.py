"""Packed matrices in float32 and int8, with their epilogues."""

import pytest
import torch
import torch.nn.functional as F

from fastformer import native
from fastformer.engine import plan
from fastformer.engine.plan import BRANCH, GATE, RESIDUAL
from fastformer.reference.activation import FUNCTIONS
from tests.harness.compare import assert_within_tolerance

from .stacks import Stack, check, linear_in_int8, rotation

pytestmark = [pytest.mark.offline, pytest.mark.usefixtures("instruction_set")]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=["float32", "int8"])


def in_int8(x, weight, bias=None):
    return native.linear(x, native.pack_one(native.Linear(weight, bias), torch.int8))


def assert_like(linear, actual, **inputs):
    assert_within_tolerance({"y": actual}, lambda **given: {"y": linear(*given.values())}, inputs)


@DTYPES
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    # Every height of a tile, two blocks of rows, and several slices of the inputs.
    [*((rows, 37, 70) for rows in (0, 1, 2, 3, 4, 5, 6, 13, 101)), (7, 1, 1), (3, 2100, 130)],
)
def test_any_sizes(rows, inputs, outputs, dtype):
    stack = Stack(inputs).project(RESIDUAL, (RESIDUAL,), outputs, bias=rows % 2)
    check(stack, torch.randn(rows, inputs), dtype=dtype)


@DTYPES
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_activation_and_its_gate_follow_the_matmul(function, gated, dtype):
    stack = Stack(20).project(RESIDUAL, (BRANCH,), 75 * (1 + gated))
    stack.add(plan.Activate("activate", function, gated)).keep_branch()
    assert stack.matrices(dtype)[0].gated == gated
    check(stack, 2 * torch.randn(9, 20), dtype=dtype)


def test_a_gate_from_a_project_of_its_own():
    stack = Stack(20).project(RESIDUAL, (GATE,), 21).project(RESIDUAL, (BRANCH,), 21)
    check(stack.add(plan.Activate("activate", "silu", True)).keep_branch(), torch.randn(5, 20))


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("reach", [1e-3, 1.0, 8.0, 200.0, 1e30])
def test_an_activation_over_its_whole_range(function, reach):
    stack = Stack(1001).add(plan.AddNorm("copy", RESIDUAL, BRANCH, False, None, False, False))
    x = torch.linspace(-reach, reach, 1001)[None].clone()
    x[0, 7] = torch.nan
    check(stack.add(plan.Activate("activate", function)).keep_branch(), x)


@DTYPES
def test_nan_reaches_all_of_its_row_and_no_other(dtype):
    stack = Stack(140).project(RESIDUAL, (BRANCH,), 30)
    x = torch.randn(7, 140)
    x[2, 135] = torch.nan
    result = check(stack.add(plan.Activate("relu", "relu")).keep_branch(), x, dtype=dtype)
    assert result.residual[2].isnan().all()


def test_in_int8_a_weight_or_an_input_that_is_not_finite_shows():
    x, weight = torch.randn(3, 40), torch.randn(5, 40)
    x[1, 3], weight[4, 0] = torch.inf, torch.nan
    expected = F.linear(x, weight).isfinite()
    assert torch.equal(in_int8(x, weight).isfinite(), expected)


def unrotated(rotated):
    """The rows that csrc/cpu/quantize.h rotates into `rotated`."""
    return (rotated.float().unflatten(1, (-1, 128)) @ rotation().T / 128).flatten(1)


def largest_input(instruction_set):
    return 127 if instruction_set.endswith("vnni") else 95


def test_int8_loses_nothing_of_operands_that_it_can_hold(instruction_set):
    most = largest_input(instruction_set)
    x, weight = torch.randint(-most, most + 1, (11, 384)), torch.randint(-13, 14, (70, 384))
    x[:, 5::128], weight[:, 9::128] = most, -127  # these set each group's scale
    scales = 2.0 ** torch.randint(-2, 3, (81, 3)).repeat_interleave(128, 1)
    x, weight = (unrotated(torch.cat([x, weight])) * scales).split([11, 70])
    bias = torch.randn(70)
    assert_like(F.linear, in_int8(x, weight, bias), x=x, weight=weight, bias=bias)


def test_the_largest_possible_sums_do_not_saturate(instruction_set):
    signs = torch.tensor([[1], [-1]]).expand(2, 256)
    x, weight = unrotated(signs * largest_input(instruction_set)), unrotated(signs * 42 * 127)
    assert_like(F.linear, in_int8(x, weight), x=x, weight=weight)


@pytest.mark.parametrize("kind", ["outliers", "a large mean", "zeros", "tiny"])
def test_int8_on_inputs_that_plain_rounding_gets_wrong(kind):
    x, weight = torch.randn(16, 256), torch.randn(64, 256)
    if kind == "outliers":
        x[:, 3::128] *= 100
    x = {"a large mean": x + 30, "zeros": x * 0, "tiny": x * 1e-20}.get(kind, x)
    assert_like(linear_in_int8, in_int8(x, weight), x=x, weight=weight)


@DTYPES
def test_a_matrix_is_a_copy_of_a_weight_of_any_strides(dtype):
    weight, x = torch.randn(30, 20).T, torch.randn(2, 3, 60)[..., ::2]
    dense = native.pack_one(native.Linear(weight.contiguous()), dtype)
    matrix = native.pack_one(native.Linear(weight), dtype)
    weight.zero_()
    out = native.linear(x, matrix)
    assert out.any() and torch.equal(out, native.linear(x.contiguous(), dense))


def test_int8_takes_little_more_than_a_byte_for_each_weight():
    matrix = native.pack_one(native.Linear(torch.randn(128, 768)), torch.int8)
    assert 128 * 768 < matrix.nbytes < 128 * 768 * 1.07
