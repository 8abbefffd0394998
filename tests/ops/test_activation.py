from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastformer.functional import bias_activation_dropout
from fastformer.ops.activation import activate
from fastformer.reference import activation as reference
from tests.harness.compare import (
    ACTIVATION,
    DTYPES,
    GATED,
    check_both_paths,
    check_op,
    randn,
    reseed,
)
from tests.harness.device import DEVICE
from tests.harness.kernels import fused


def check(inputs, activation, kernels=ACTIVATION):
    ours = partial(bias_activation_dropout, activation=activation)
    return check_both_paths(
        ours, partial(reference.explicit, activation=activation), inputs, kernels
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", reference.FUNCTIONS)
def test_several_blocks_with_ragged_edges(activation, dtype):
    inputs = {"x": randn(3, 23, 264, dtype=dtype) * 2, "bias": randn(264, dtype=dtype)}
    check(inputs, activation)


def test_tall_chunks():
    check({"x": randn(8200, 8), "bias": randn(8)}, "silu")


@given(
    rows=st.integers(1, 40),
    width=st.sampled_from([1, 7, 8, 24, 257]),
    offset=st.sampled_from([0, 1, 8]),
    transposed=st.booleans(),
    dtypes=st.tuples(st.sampled_from(DTYPES), st.sampled_from([None, *DTYPES])),
)
def test_shapes_strides_and_bias_types(rows, width, offset, transposed, dtypes):
    reseed(rows)

    def relaid(x):
        if transposed:
            return x.T.contiguous().T
        return F.pad(x, (offset, offset), value=torch.nan)[:, offset : offset + width]

    def ours(x, bias):
        y = bias_activation_dropout(x, bias, "gelu")
        y.register_hook(relaid)
        return y

    inputs = {
        "x": relaid(randn(rows, width, dtype=dtypes[0])),
        "bias": dtypes[1] and randn(width + offset, dtype=dtypes[1])[offset:],
    }
    check_op(ours, partial(reference.explicit, activation="gelu"), inputs, ACTIVATION)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", reference.FUNCTIONS)
def test_extreme_values(activation, dtype):
    x = torch.tensor([[-6e4, -100, -10, 0, 10, 100, 6e4, torch.nan]], dtype=dtype, device=DEVICE)
    for column in x.T:  # one at a time, so that the largest does not set the others' tolerance
        check({"x": column, "bias": None}, activation)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_product_after_it_recomputes_its_input(dtype):
    inputs = {"x": randn(2, 9, 40, dtype=dtype), "bias": randn(40, dtype=dtype)}
    check_op(
        partial(activate, activation="gelu"),
        lambda x, bias, weight: F.linear(reference.explicit(x, bias, "gelu"), weight),
        inputs | {"weight": randn(5, 40, dtype=dtype)},
        ACTIVATION,
    )


def test_a_backward_pass_inside_an_autocast_block():
    x, weight = randn(9, 40).requires_grad_(), randn(5, 40)
    with fused(*ACTIVATION):
        loss = activate(x, None, "gelu", weight=weight).sum()
        expected = torch.autograd.grad(loss, x, retain_graph=True)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            torch.testing.assert_close(torch.autograd.grad(loss, x), expected, rtol=0, atol=0)


def test_no_rows():
    check({"x": randn(0, 8), "bias": randn(8)}, "relu", kernels=())


def test_autocast_keeps_the_products_dtype():
    with torch.autocast(DEVICE.type, torch.bfloat16), fused(ACTIVATION[0]):
        y = bias_activation_dropout(F.linear(randn(2, 8), randn(8, 8)), randn(8), "relu")
    assert y.dtype == torch.bfloat16


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"activation must be one of .* got 'tanh'"):
        bias_activation_dropout(randn(2, 8), None, "tanh")
    with pytest.raises(ValueError, match=r"bias has shape \(7,\), expected \(8,\)"):
        bias_activation_dropout(randn(2, 8), randn(7), "relu")


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "name, dtype, width",
    [
        ("gelu_tanh", torch.bfloat16, 264),
        ("gelu", torch.float16, 13),
        ("relu", torch.float32, 8),
        ("silu", torch.float32, 259),
    ],
)
def test_a_gate(name, dtype, width):
    def explicit(x):
        return reference.FUNCTIONS[name](x[..., :width]) * x[..., width:]

    inputs = {"x": randn(3, 2 * width, 5, dtype=dtype).mT * 2}
    check_both_paths(lambda x: activate(x, None, name, gated=True), explicit, inputs, GATED)


@pytest.mark.gpu
def test_a_gate_with_dropout_and_the_product_that_recomputes_it():
    options = {"dropout_p": 0.25, "seed": torch.tensor([7], device="cuda"), "gated": True}
    kept = activate(torch.ones(9, 528, device="cuda"), None, "relu", **options) != 0

    def explicit(x, weight):
        return reference.explicit(x, None, "gelu", kept.to(x) / 0.75, gated=True) @ weight.T

    def ours(x, weight):
        return activate(x, None, "gelu", weight=weight, **options)

    assert 0.7 < kept.float().mean() < 0.8 and len(kept.unique(dim=0)) == 9
    check_op(ours, explicit, {"x": randn(9, 528), "weight": randn(4, 264)}, GATED)
