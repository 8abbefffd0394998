from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastformer.functional import varlen_attention
from fastformer.reference import attention as reference
from tests.harness.compare import ATTENTION, DTYPES, check_both_paths, randn, reseed
from tests.harness.device import DEVICE
from tests.harness.kernels import fused


def one_by_one(q, k, v, query_starts, key_starts, causal):
    def heads_first(x, first, end):
        return x[first:end].transpose(0, 1)[None]

    outs = [
        reference.explicit(
            heads_first(q, *queries), heads_first(k, *keys), heads_first(v, *keys), causal=causal
        )[0].transpose(0, 1)
        for queries, keys in zip(pairwise(query_starts), pairwise(key_starts))
    ]
    return torch.cat([*outs, q[query_starts[-1] :] * 0])


def check(queries, keys, causal=False, dtype=torch.bfloat16, heads=(2, 2), spare=0):
    starts = [[0, *accumulate(lengths)] for lengths in (queries, keys)]
    inputs = {
        "q": randn(sum(queries) + spare, heads[0], 16, dtype=dtype),
        "k": randn(sum(keys) + spare, heads[1], 16, dtype=dtype),
        "v": randn(sum(keys) + spare, heads[1], 16, dtype=dtype),
    }
    offsets = [torch.tensor(s, dtype=torch.int32, device=DEVICE) for s in starts]

    def ours(q, k, v):
        return varlen_attention(q, k, v, *offsets, max(queries), max(keys), is_causal=causal)

    explicit = partial(one_by_one, query_starts=starts[0], key_starts=starts[1], causal=causal)
    check_both_paths(ours, explicit, inputs, ATTENTION)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_sentences_across_tiles(dtype, causal):
    check([70, 1, 0, 130], [70, 1, 0, 130], causal, dtype, heads=(1, 1))


def test_cross_attention_with_grouped_heads_and_empty_sides():
    check([5, 0, 20, 3], [17, 4, 0, 33], heads=(4, 2))


@pytest.mark.sanitize
def test_rows_after_the_last_sentence_are_zero():
    check([5, 20], [7, 3], spare=37)


def test_more_sentences_than_one_search_step_covers():
    lengths = [0] * 127 + [3, 18, 0, 2]
    check(lengths, lengths, heads=(1, 1))


@settings(max_examples=8)
@given(st.lists(st.tuples(*[st.integers(0, 50)] * 2), min_size=1, max_size=4), st.booleans())
def test_any_lengths(pairs, causal):
    reseed()
    check(*map(list, zip((1, 1), *pairs)), causal, heads=(1, 1))


def test_nan_stays_in_its_sentence():
    x, starts = randn(9, 1, 16), torch.tensor([0, 2, 3, 9])
    x[0] = torch.nan
    expected = [True] * 2 + [False] * 7
    assert varlen_attention(x, x, x, starts, starts, 6, 6).isnan().any(2)[:, 0].tolist() == expected
    with fused(ATTENTION[0]):
        out = varlen_attention(x, x, x, starts, starts, 6, 6)
    assert out.isnan().any(2)[:, 0].tolist() == expected


@pytest.mark.parametrize(
    "starts, longest, message",
    [
        ([1, 4], 4, "must rise from 0"),
        ([0, 5, 3], 5, "must rise from 0"),
        ([0, 9], 9, "at most 8 tokens"),
        ([0, 8], 4, "max_seqlen_q is 4, but one length is 8"),
        ([0.0, 8.0], 8, "must be int32 or int64"),
    ],
)
def test_bad_offsets_are_named(starts, longest, message):
    x, starts = randn(8, 1, 4), torch.tensor(starts)
    with pytest.raises((ValueError, TypeError), match=message):
        varlen_attention(x, x, x, starts, starts, longest, longest)
