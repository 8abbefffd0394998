from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import fastformer as ff
from fastformer.functional import linear_cross_entropy
from fastformer.ops import cross_entropy as op
from fastformer.reference import cross_entropy as reference
from tests.harness.compare import (
    DTYPES,
    LOSS,
    check_both_paths,
    check_op,
    differentiate,
    randn,
    reseed,
)
from tests.harness.device import DEVICE
from tests.harness.kernels import fused


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(op, "CHUNK_LOGITS", {"cuda": 200, "other": 200})
    monkeypatch.setattr(op, "LEAST_ROWS", {"cuda": 1, "other": 1})


def operands(shape=(2, 6), words=37, dtype=torch.float32):
    target = torch.randint(words, shape)
    target.view(-1)[1::3] = -100
    return {
        "hidden": randn(*shape, 8, dtype=dtype),
        "weight": randn(words, 8, dtype=dtype),
        "target": target.to(DEVICE),
        "bias": randn(words, dtype=dtype),
    }


def check(inputs, kernels=LOSS, **options):
    ours, explicit = (
        partial(linear_cross_entropy, **options),
        partial(reference.explicit, **options),
    )
    return check_both_paths(ours, explicit, inputs, kernels)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reductions_with_smoothing(dtype, reduction):
    check(operands(dtype=dtype), reduction=reduction, label_smoothing=0.1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_class_weights(reduction, smoothing, dtype):
    weights = (torch.arange(37, device=DEVICE) % 5 / 2).to(dtype)
    options = {"reduction": reduction, "label_smoothing": smoothing, "class_weight": weights}
    check(operands(dtype=dtype), **options)


def test_class_weights_under_autocast_with_targets_on_the_cpu():
    inputs, weights = operands(), randn(37).abs()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        expected = check(inputs, class_weight=weights)["output 0"]
        inputs["target"] = inputs["target"].cpu()
        assert linear_cross_entropy(**inputs, class_weight=weights) == expected


def strided(rows, words):
    inputs = operands((rows,), words)
    inputs |= {name: inputs[name].T.contiguous().T for name in ("hidden", "weight")}
    return inputs | {"target": inputs["target"].repeat_interleave(2)[::2]}


@given(
    rows=st.integers(1, 7),
    words=st.sampled_from([2, 16, 33]),
    smoothing=st.sampled_from([0.0, 0.3, 1.0]),
    with_bias=st.booleans(),
)
def test_any_rows_and_strides(rows, words, smoothing, with_bias):
    reseed(words)
    inputs = strided(rows, words)
    check(inputs if with_bias else inputs | {"bias": None}, label_smoothing=smoothing)


@pytest.mark.parametrize("words, smoothing", [(4097, 0.3), (4097, 1.0), (9000, 0.0)])
@pytest.mark.parametrize("height", [1, 4])
def test_vocabularies_of_several_blocks(words, smoothing, height, monkeypatch):
    monkeypatch.setattr(op, "CHUNK_LOGITS", dict.fromkeys(op.CHUNK_LOGITS, height * (words + 16)))
    check(strided(12, words), label_smoothing=smoothing)


def test_an_ignore_index_inside_the_vocabulary_and_targets_on_the_cpu():
    inputs = operands()
    inputs["target"] = inputs["target"].clamp(min=0)
    expected = check(inputs, ignore_index=0)["output 0"]
    inputs["target"] = inputs["target"].cpu()
    with fused(*LOSS):
        assert linear_cross_entropy(**inputs, ignore_index=0) == expected


def test_tied_weights_add_both_gradients():
    ids = torch.arange(7, device=DEVICE)

    def tied(loss):
        return lambda weight: loss(weight[ids], weight, ids.flip(0))

    check_op(tied(linear_cross_entropy), tied(reference.explicit), {"weight": randn(9, 8)}, LOSS)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [0, 3])
def test_nothing_to_score_gives_what_torch_gives(reduction, rows):
    inputs = operands((rows,))
    inputs["target"].fill_(-100)
    actual = differentiate(partial(linear_cross_entropy, reduction=reduction), inputs)
    expected = differentiate(partial(reference.explicit, reduction=reduction), inputs)
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("value", [-torch.inf, torch.inf])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_infinite_logits_give_what_torch_gives(value, smoothing):
    inputs = operands((2,)) | {"target": torch.tensor([3, 5], device=DEVICE)}
    inputs["bias"][3] = value
    check(inputs, reduction="none", label_smoothing=smoothing)


def test_rows_that_cannot_be_dropped_are_ignored_by_the_kernel():
    def ours(**inputs):
        options = {"ignore_index": -100, "label_smoothing": 0.1, "reduction": "mean"}
        return op.loss_and_tokens(**inputs, **options, select=False)[0]

    explicit = partial(reference.explicit, label_smoothing=0.1)
    check_op(ours, explicit, operands())
    check_op(ours, explicit, operands(), LOSS)
    with fused(*LOSS):
        assert ours(**operands((1,)) | {"target": torch.tensor([2**32], device=DEVICE)}).isnan()


def test_a_grad_scaler_comes_before_the_rounding_to_float16():
    def scaled(loss):
        return lambda **inputs: loss(**inputs).float() * 1024

    inputs = operands((4,), 3000, torch.half)
    check_op(scaled(linear_cross_entropy), scaled(reference.explicit), inputs, LOSS)
    inputs = operands()
    weight, scaler = inputs["weight"].requires_grad_(), torch.amp.GradScaler(DEVICE.type, 2.0**40)
    optimizer, before = torch.optim.SGD([weight], 1.0), weight.clone()
    with torch.autocast(DEVICE.type, torch.half), fused(*LOSS):
        loss = linear_cross_entropy(**inputs)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert torch.equal(weight, before)  # the overflow was seen, and the step skipped


def test_autocast():
    with torch.autocast(DEVICE.type, torch.bfloat16):
        check(operands())


def test_ignored_rows_and_frozen_weights_cost_no_products(monkeypatch):
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)  # count inside the op
    inputs = operands((12,))
    inputs["hidden"].requires_grad_()
    with ff.backend("reference"), FlopCounterMode(display=False) as counter:
        linear_cross_entropy(**inputs).backward()
    assert counter.get_total_flops() == 2 * (2 * 8 * 37 * 8)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"target": torch.tensor([1, 37])}, r"target\[1\] is 37, but there are 37 classes"),
        ({"target": torch.tensor([1.0, 2.0])}, "integer class indices"),
        ({"target": torch.tensor([1])}, r"target has shape \(1,\), expected \(2,\)"),
        ({"weight": randn(8, 37)}, r"expected \(classes, 8\)"),
        ({"class_weight": randn(36)}, r"class_weight has shape \(36,\), expected \(37,\)"),
        ({"class_weight": randn(37).requires_grad_()}, "class_weight requires a gradient"),
        ({"reduction": "avg"}, "got 'avg'"),
        ({"label_smoothing": 2}, "label_smoothing must be between"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        linear_cross_entropy(**operands((2,)) | change)
