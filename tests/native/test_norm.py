"""The residual sum and the norms."""

import pytest
import torch

from fastformer import native
from fastformer.engine.plan import HIDDEN, RESIDUAL

from .stacks import Stack, check

pytestmark = [pytest.mark.offline, pytest.mark.usefixtures("instruction_set")]


@pytest.mark.parametrize("width", [3, 17, 128])
@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("pre_norm", [False, True])
def test_the_sum_its_scale_and_its_norm(width, rms, pre_norm):
    stack = Stack(width).add_norm(HIDDEN, pre_norm=pre_norm, rms=rms, scale=True)
    result = check(stack, torch.randn(5, width), hidden=torch.randn(5, width))
    assert (result.hidden is result.residual) != pre_norm


def test_a_norm_without_weights():
    stack = Stack(19).add_norm(RESIDUAL, adds=False)
    stack.ops[0] = stack.ops[0]._replace(norm=stack.ops[0].norm._replace(weight=None, bias=None))
    check(stack, torch.randn(4, 19))


def test_the_statistics_survive_a_large_mean():
    check(Stack(100).add_norm(RESIDUAL, adds=False), torch.randn(4, 100) + 1e4)


def test_a_constant_row_gives_the_bias_however_small_eps_is():
    stack = Stack(100).add_norm(RESIDUAL, adds=False)
    stack.ops[0] = stack.ops[0]._replace(norm=stack.ops[0].norm._replace(eps=1e-12))
    x = 50 * torch.randn(20, 1).expand(20, 100)
    out = stack.program()(x, stack.weights, native.Batch()).residual
    assert torch.equal(out, stack.weights[1].expand(20, 100))


@pytest.mark.parametrize("rms", [False, True])
def test_nan_fills_its_row(rms):
    x = torch.randn(3, 21)
    x[1, 20] = torch.nan
    assert check(Stack(21).add_norm(RESIDUAL, adds=False, rms=rms), x).residual[1].isnan().all()
