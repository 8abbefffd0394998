"""The frozen model's attention on the CPU, against the explicit maths of each sentence."""

import pytest
import torch

from fastformer.ops.cpu_attention import SequenceAttention
from fastformer.reference import attention
from tests.harness.compare import assert_within_tolerance

pytestmark = pytest.mark.unsimulated
HEADS, DIM = 3, 8
INNER = HEADS * DIM


def explicit(q, k, v, lengths, causal=False, distances=None, window=None, scale=None):
    outs = []
    for sentence in zip(q.split(lengths[0]), k.split(lengths[1]), v.split(lengths[1])):
        heads = [x.unflatten(1, (HEADS, DIM)).transpose(0, 1)[None] for x in sentence]
        bias = attention.with_window_and_distances(*heads[:2], None, distances, window)
        outs.append(attention.explicit(*heads, bias, None, causal, scale)[0].transpose(0, 1))
    return {"output": torch.cat(outs).flatten(1)}


# Beyond 64 keys, and in a half type, SDPA takes over from the two products.
@pytest.mark.parametrize("lengths", [[7], [5, 0, 1, 70, 64]], ids=["alone", "packed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "causal, biased, window", [(False, False, None), (True, True, None), (False, False, 3)]
)
def test_self_attention(lengths, dtype, causal, biased, window):
    qkv = torch.randn(2 + sum(lengths), 3 * INNER).to(dtype)[2:]  # not at its storage's start
    distances = torch.randn(HEADS, 9) if biased else None
    out = SequenceAttention(lengths, lengths, causal, distances, window)(qkv, None, HEADS, 0.3)

    def expected(qkv):
        return explicit(*qkv.chunk(3, 1), (lengths, lengths), causal, distances, window, 0.3)

    assert_within_tolerance({"output": out}, expected, {"qkv": qkv})


def test_cross_attention_on_strided_rows_and_with_an_empty_source():
    lengths = ([3, 2, 6], [66, 0, 4])
    q, kv = torch.randn(INNER, 11).T, torch.randn(70, 3 * INNER)[:, INNER:]
    out = SequenceAttention(*lengths, False, None, None)(q, kv, HEADS, None)
    assert not out[3:5].any()
    assert_within_tolerance(
        {"output": out}, lambda q, kv: explicit(q, *kv.chunk(2, 1), lengths), {"q": q, "kv": kv}
    )


def test_a_nan_stays_in_its_sentence():
    qkv = torch.randn(9, 3 * INNER)
    qkv[4] = torch.nan
    out = SequenceAttention([3, 2, 4], [3, 2, 4], False, None, None)(qkv, None, HEADS, None)
    assert out.isnan().any(1).tolist() == [False] * 3 + [True] * 2 + [False] * 4


def test_heads_that_do_not_divide_the_width_are_refused():
    with pytest.raises(ValueError, match="24 does not divide into 5 heads"):
        SequenceAttention([2], [2], False, None, None)(torch.randn(2, 3 * INNER), None, 5, None)


def test_lengths_that_reach_beyond_the_keys_are_refused():
    q, kv = torch.randn(4, INNER), torch.randn(9, 2 * INNER)[:2]
    with pytest.raises(ValueError, match=r"\(4, 4\) queries and keys, but there are \(4, 2\)"):
        SequenceAttention([4], [4], False, None, None)(q, kv, HEADS, None)
