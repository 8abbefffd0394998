from functools import partial

import pytest
import torch

from fastformer.ops import head_norm
from fastformer.ops.rotary import rotate
from fastformer.reference import rotary as reference
from tests.harness.compare import DTYPES, check_both_paths, randn
from tests.harness.kernels import fused, on_the_reference


def table(*shape, dim):
    angles = 3 * randn(*shape, 2, dim // 2)
    return torch.cat([angles.cos(), angles.sin()], -1)


def check(qkv, angles, heads):
    ours = partial(rotate, table=angles, kind=1, heads=heads)
    explicit = partial(reference.explicit, table=angles, kind=1)
    check_both_paths(ours, explicit, {"qkv": qkv}, ["rotate_heads"])


def test_the_reference_is_a_product_of_complex_numbers():
    qkv, angles = randn(5, 3 * 2 * 8).cpu(), table(5, dim=8).cpu()
    turn = torch.complex(*angles[:, 1, None].chunk(2, -1))
    turned = torch.complex(*qkv[:, :32].view(5, 4, 8).chunk(2, -1)) * turn
    expected = torch.cat([torch.cat([turned.real, turned.imag], -1).flatten(1), qkv[:, 32:]], 1)
    torch.testing.assert_close(reference.explicit(qkv, angles, 1), expected)
    with torch.no_grad(), on_the_reference():
        torch.testing.assert_close(rotate(qkv, angles, 1, 2), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
def test_several_blocks(dtype):
    check(randn(37, 3 * 5 * 64, dtype=dtype), table(37, dim=64), 5)


@pytest.mark.parametrize("dim", [2, 40])
def test_any_even_head_dimension_and_strides(dim):
    check(randn(7, 2, 3 * 3 * dim).transpose(0, 1), table(1, 7, dim=dim).expand(2, -1, -1, -1), 3)


def test_grouped_keys():
    angles = table(9, dim=8)
    ours = partial(rotate, table=angles, kind=1, heads=6, kv_heads=2)
    explicit = partial(reference.explicit, table=angles, kind=1, group=3)
    check_both_paths(ours, explicit, {"qkv": randn(9, 10 * 8)}, ["rotate_heads"])


@pytest.mark.parametrize(
    "rows, dim, dtype, offset",
    [
        pytest.param(37, 40, torch.bfloat16, True, marks=pytest.mark.sanitize),
        (1100, 256, torch.float32, False),
    ],
)
def test_a_norm_of_the_heads_comes_first(rows, dim, dtype, offset):
    angles, settings = table(rows, dim=dim), head_norm.Settings(1, 6, 2, 1e-6, offset)

    def explicit(qkv, queries, keys):
        return reference.explicit(
            reference.norm_heads(qkv, queries, keys, 6, 1e-6, offset), angles, 1, 3
        )

    check_both_paths(
        lambda qkv, queries, keys: head_norm.norm_and_rotate(qkv, angles, queries, keys, settings),
        explicit,
        {"qkv": randn(rows, 10 * dim, dtype=dtype), "queries": randn(dim), "keys": randn(dim)},
        ["norm_and_rotate_forward", "norm_and_rotate_backward"],
    )


def test_the_registered_op():
    qkv = randn(4, 3 * 8).requires_grad_()
    with fused("rotate_heads"):
        torch.library.opcheck(torch.ops.fastformer.rotate, (qkv, table(4, dim=8), 0, False))


def test_angles_of_another_shape_are_refused():
    with pytest.raises(ValueError, match="do not fit 2 heads"):
        rotate(randn(4, 3 * 2 * 8), table(3, dim=8), 0, 2)
