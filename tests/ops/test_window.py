"""The sliding window inside the attention kernels."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastformer.functional import scaled_dot_product_attention, varlen_attention
from fastformer.reference import attention as reference
from tests import simulator
from tests.harness.compare import ATTENTION, check_both_paths, padding_mask, randn, reseed
from tests.harness.device import DEVICE
from tests.harness.kernels import fused


def band(queries, keys, window):
    """Built in another way than the reference's own."""
    return torch.ones(queries, keys, dtype=torch.bool, device=DEVICE).tril(window).triu(-window)


def operands(queries, keys, dtype=torch.float32, dim=16):
    rows = {"query": queries, "key": keys, "value": keys}
    return {name: randn(2, 1, n, dim, dtype=dtype) for name, n in rows.items()}


def check(inputs, window, causal=False, padding=None, mask=None):
    near = band(inputs["query"].shape[2], inputs["key"].shape[2], min(window, 10**6))
    near = near if mask is None else near & mask

    def explicit(query, key, value):
        return reference.explicit(query, key, value, near, padding, causal)

    options = {"attn_mask": mask, "is_causal": causal, "key_padding_mask": padding}
    ours = partial(scaled_dot_product_attention, window=window, **options)
    # Torch's fused CPU kernel misses the rule where a query has one key, and is not ours to judge.
    with sdpa_kernel(SDPBackend.MATH):
        check_both_paths(ours, explicit, inputs, ATTENTION)


@given(queries=st.integers(1, 170), keys=st.integers(1, 170), real=st.integers(0, 170))
@pytest.mark.parametrize("window, causal", [(0, False), (3, False), (47, False), (64, True)])
def test_any_lengths_with_padding(window, causal, queries, keys, real):
    reseed(queries)
    padding = padding_mask([keys, real], keys)
    check(operands(queries, keys), window, causal, padding.flip(1) if real % 2 else padding)


@pytest.mark.sanitize
def test_modernberts_window_in_bfloat16():
    check(operands(210, 210, torch.bfloat16, 64), 64)


def test_beside_a_dense_mask():
    check(operands(70, 90), 20, mask=randn(70, 90) > -1)


def test_a_window_past_int32_hides_nothing():
    check(operands(40, 40), 2**40)


def test_packed_sentences_each_have_their_own():
    starts = torch.tensor([0, 3, 3, 140, 150])

    def explicit(q, k, v):
        outs = []
        for first, end in zip(starts[:-1].tolist(), starts[1:].tolist()):
            own = [x[first:end].transpose(0, 1)[None] for x in (q, k, v)]
            outs.append(reference.explicit(*own, band(end - first, end - first, 47))[0])
        return torch.cat(outs, 1).transpose(0, 1)

    def ours(q, k, v):
        return varlen_attention(q, k, v, starts, starts, 137, 137, window=47)

    check_both_paths(ours, explicit, {name: randn(150, 2, 16) for name in "qkv"}, ATTENTION)


def test_dropout_drops_what_it_drops_under_the_same_band_as_a_mask():
    inputs, results = operands(100, 100), []
    for options in ({"window": 47}, {"attn_mask": band(100, 100, 47)}):
        leaves = [x.clone().requires_grad_() for x in inputs.values()]
        torch.manual_seed(3)
        with fused(*ATTENTION):
            out = scaled_dot_product_attention(*leaves, dropout_p=0.3, **options)
            results.append((out, torch.autograd.grad(out.square().sum(), leaves)))
    torch.testing.assert_close(*results)


@pytest.mark.simulator
def test_the_work_grows_linearly_with_the_length():
    def flops(length):
        leaves = [x.requires_grad_() for x in operands(length, length, torch.bfloat16, 64).values()]
        with fused(*ATTENTION), simulator.tracing() as events:
            scaled_dot_product_attention(*leaves, window=64).sum().backward()
        return [sum(e.flops for e in events if e.name == name) for name in ATTENTION]

    for short, middle, long in zip(flops(192), flops(256), flops(320)):
        assert 0 < middle - short == long - middle


@pytest.mark.parametrize(
    "window, error", [(-1, ValueError), ((4, 4), TypeError), (2.0, TypeError), (True, TypeError)]
)
def test_a_bad_window_is_named(window, error):
    with pytest.raises(error, match="window must be"):
        scaled_dot_product_attention(**operands(2, 2), window=window)
