"""The tolerance rule passes what differs by rounding, whatever the data, and fails real faults."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer import functional
from fastformer.reference import attention, cross_entropy, layer_norm
from fastformer.reference.tolerance import judge
from tests.harness.compare import (
    ATTENTION,
    DTYPES,
    EVERYTHING,
    LOSS,
    NORM,
    check_both_paths,
    check_module,
    check_op,
    padding_mask,
    randn,
    randomized,
    reseed,
)
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.processes import python

X = torch.tensor([1.0, -2.0, 4.0])


class Erring:
    """The identity, whose float32 runs are off by each of `errors` in turn and then by the last."""

    def __init__(self, *errors):
        self.errors, self.seen = errors, []

    def __call__(self, x):
        if x.dtype == torch.float64:
            return {"x": x}
        self.seen.append(x)
        return {"x": x + self.errors[min(len(self.seen), len(self.errors)) - 1]}


def passes(actual, explicit, x=X):
    (verdict,) = judge({"x": actual}, explicit, {"x": x})
    return verdict.ok


def test_twice_the_explicit_error_is_the_limit():
    assert passes(X - 1.9e-3, Erring(1e-3)) and not passes(X - 2.1e-3, Erring(1e-3))


def test_a_lucky_first_run_is_followed_by_only_as_many_as_it_takes():
    ordinary, lucky = Erring(1e-3), Erring(0.0, 1e-3)
    assert passes(X + 1e-3, ordinary) and passes(X + 1e-3, lucky)
    assert (len(ordinary.seen), len(lucky.seen)) == (1, 3)


def test_one_wild_sample_buys_no_allowance():
    assert not passes(X + 1e-2, Erring(1e-3, 1e-3, 1.0, 1e-3))


def test_an_exact_reference_leaves_two_roundings():
    step = 4 * torch.finfo(X.dtype).eps
    assert passes(X + 2 * step, Erring(0.0)) and not passes(X + 3 * step, Erring(0.0))


def test_an_exact_cancellation_leaves_the_rounding_of_its_terms_and_a_mask_leaves_nothing():
    def explicit(x):
        x = x.detach().requires_grad_()[:, None]
        return {"centred": (x - x.mean(1, keepdim=True)) * 100, "masked": x * 0}

    def verdicts(error):
        actual = dict.fromkeys(("centred", "masked"), torch.full((3, 1), error))
        return [verdict.ok for verdict in judge(actual, explicit, {"x": X})]

    rounding = 400 * torch.finfo(X.dtype).eps / 2
    assert verdicts(rounding) == [True, False] and verdicts(3 * rounding) == [False, False]


def test_the_oracles_own_rounding_hides_nothing_in_small_data():
    small = X * 1e-25
    assert passes(small, Erring(0.0), small) and not passes(small * 1.01, Erring(0.0), small)


def test_nudges_keep_special_values_and_ties_and_leave_torchs_generator_alone():
    x = torch.tensor([0.0, -torch.inf, torch.nan, 3.0, 3.0, torch.finfo().min])
    explicit, state = Erring(0.0), torch.get_rng_state()
    assert not passes(x / 2, explicit, x)
    seen = torch.stack(explicit.seen)
    torch.testing.assert_close(seen[:, :3], x[:3].expand(33, 3), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(seen[:, 3], seen[:, 4]) and len(seen[:, 3].unique()) == 33
    assert seen[:, 5].isfinite().all() and torch.equal(torch.get_rng_state(), state)


def test_weights_are_nudged_on_a_copy_and_by_enough_for_autocast():
    model, seen = nn.Linear(8, 8), set()
    before = copy.deepcopy(model)

    def explicit(model):
        seen.add(tuple(model.weight.bfloat16().flatten().tolist()))
        return {"sum": model.weight.sum()}

    with torch.autocast("cpu", torch.bfloat16):
        judge({"sum": torch.tensor(100.0)}, explicit, {"model": model})
    assert len(seen) > 16 and torch.equal(model.weight, before.weight)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinity_must_sit_where_the_oracle_has_them(value):
    odd, exact = X.index_fill(0, torch.tensor([1]), value), Erring(0.0)
    assert passes(odd, exact, odd) and not passes(odd, exact) and not passes(X, exact, odd)


def test_another_dtype_is_an_error():
    with pytest.raises(ValueError, match=r"x is torch\.float16"):
        passes(X.half(), Erring(0.0))


def on_any(kernels):
    return kernels if ON_GPU else None


def test_tiny_and_cancelling_gradients_pass_under_twenty_seeds():
    for seed in range(20):
        reseed(seed)
        inputs = {"hidden": randn(1, 8), "weight": randn(2, 8), "bias": randn(2)}
        inputs["target"] = torch.zeros(1, dtype=torch.long, device=DEVICE)
        check_both_paths(functional.linear_cross_entropy, cross_entropy.explicit, inputs, LOSS)
        check_stack(torch.float32, None)


@pytest.mark.skipif(ON_GPU, reason="about the CPU's vector instructions")
def test_they_also_pass_without_vector_instructions():
    test = f"{__file__}::{test_tiny_and_cancelling_gradients_pass_under_twenty_seeds.__name__}"
    assert "1 passed" in python("-m", "pytest", test, ATEN_CPU_CAPABILITY="default").stdout


def check_attention(dtype, fault):
    padding = padding_mask([43, 30], 43)
    ours = partial(
        functional.scaled_dot_product_attention,
        key_padding_mask=padding_mask([43, 31], 43) if fault == "mask" else padding,
        scale=0.25 * (1.01 if fault == "scale" else 1),
    )
    inputs = {name: randn(2, 2, 43, 16, dtype=dtype) for name in "qkv"}
    explicit = partial(attention.explicit, padding=padding)
    check_op(lambda **x: ours(*x.values()), explicit, inputs, on_any(ATTENTION))


def check_norm(dtype, fault):
    def ours(x, residual, weight, bias, x_bias):
        if fault == "bias":
            x_bias = x_bias - x_bias.detach()  # it still gets a gradient
        weight = weight * (1.01 if fault == "scale" else 1)
        return functional.dropout_add_layer_norm(x, residual, weight, bias, x_bias=x_bias)

    inputs = {name: randn(3, 5, 768, dtype=dtype) for name in ("x", "residual")}
    inputs |= {name: randn(768, dtype=dtype) for name in ("weight", "bias", "x_bias")}
    check_op(ours, lambda **x: layer_norm.explicit(**x)[0], inputs, on_any(NORM))


def check_stack(dtype, fault):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, dtype=dtype)
    stock = randomized(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    ours = ff.accelerate(copy.deepcopy(stock))
    with torch.no_grad():
        if fault == "bias":
            ours.layers[0].linear2.bias.zero_()
        if fault == "scale":
            ours.layers[1].norm2.weight *= 1.01
        if fault == "inner scale":
            ours.layers[0].self_attn.in_proj_weight[:16] *= 1.01

    def call(model, src, src_key_padding_mask):
        first = padding_mask([9, 5], 9) if fault == "mask" else src_key_padding_mask
        return model.layers[1](model.layers[0](src, None, first), None, src_key_padding_mask)

    inputs = {"src": randn(2, 9, 16, dtype=dtype), "src_key_padding_mask": padding_mask([9, 4], 9)}
    check_module(ours, stock, inputs, on_any(EVERYTHING), call, lambda model, **x: model(**x))


FAULTS = {
    check_attention: ("scale", "mask"),
    check_norm: ("bias", "scale"),
    check_stack: ("bias", "scale", "inner scale", "mask"),
}
# 1% is about one rounding of bfloat16. In one layer's scores, it moves the output by less than
# float16's rounding does.
UNRESOLVED = {
    ("scale", torch.bfloat16),
    ("inner scale", torch.bfloat16),
    ("inner scale", torch.float16),
}


@pytest.mark.parametrize(
    "check, dtype, fault",
    [
        (check, dtype, fault)
        for check, faults in FAULTS.items()
        for dtype in DTYPES
        for fault in (None, *faults)
        if (fault, dtype) not in UNRESOLVED
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_planted_faults_fail_and_nothing_else_does(check, dtype, fault):
    with pytest.raises(AssertionError, match="over the limit") if fault else nullcontext():
        check(dtype, fault)
