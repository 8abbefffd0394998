"""The small tiles, and the one backward kernel that short self-attention gets."""

from functools import partial

import pytest
import torch

from fastformer.functional import scaled_dot_product_attention as sdpa
from fastformer.functional import varlen_attention
from fastformer.reference import attention as reference
from tests import simulator
from tests.harness.compare import check_op, differentiate, padding_mask, randn
from tests.harness.kernels import JOINED, JOINT, fused

from .test_attention import qkv
from .test_dropout import P, attention_mask, factors, seeded


def explicit(q, k, v, window=None, **options):
    mask = reference.with_window_and_distances(q, k, None, None, window)
    return reference.explicit(q, k, v, mask, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "length, dim, dtype, causal, window",
    [
        (43, 64, torch.bfloat16, False, None),
        (43, 24, torch.half, True, None),
        (90, 64, torch.half, False, None),
        (130, 16, torch.half, False, 17),
        (130, 16, torch.half, True, 16),
    ],
)
def test_padded_sentences_with_dropout(length, dim, dtype, causal, window):
    padding = padding_mask([length, 9, 0], length)
    padding[0, 3:20] = True
    dropout = factors(seeded(attention_mask)(3, 1, length, length))
    options = {"dropout_p": P, "is_causal": causal, "key_padding_mask": padding, "window": window}
    check_op(
        seeded(lambda q, k, v: sdpa(q, k, v, **options)),
        partial(explicit, window=window, padding=padding, causal=causal, dropout=dropout),
        qkv(3, 1, length, length, dim, dtype),
        [JOINT],
    )


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
def test_a_boolean_mask_with_dropout(dtype):
    mask, dropout = randn(27, 27) > -0.5, factors(seeded(attention_mask)(1, 1, 27, 27))
    ours = seeded(lambda q, k, v: sdpa(q, k, v, mask, P))
    inputs = qkv(1, 1, 27, 27, 64, dtype)
    check_op(ours, partial(reference.explicit, mask=mask, dropout=dropout), inputs, JOINED)


@pytest.mark.sanitize
@pytest.mark.parametrize("causal", [False, True])
def test_packed_sentences_of_any_length_and_the_rows_after_them(causal):
    lengths = [1, 16, 0, 17, 100, 15, 32, 2, 3]
    starts = torch.tensor([0, *lengths]).cumsum(0)

    def ours(q, k, v):
        return varlen_attention(q, k, v, starts, starts, 100, 100, is_causal=causal)

    def one_by_one(**inputs):
        *sentences, rest = zip(
            *(x.transpose(0, 1)[None].tensor_split(starts[1:], 2) for x in inputs.values())
        )
        outputs = [explicit(*sentence, causal=causal) for sentence in sentences]
        return torch.cat([*outputs, 0 * rest[0]], 2)[0].transpose(0, 1)

    inputs = {name: randn(sum(lengths) + 19, 2, 32, dtype=torch.half) for name in "qkv"}
    check_op(ours, one_by_one, inputs, [JOINT])


def test_as_many_keys_cut_in_other_places_take_two_kernels():
    inputs = {name: randn(20, 1, 16, dtype=torch.half) for name in "qkv"}
    starts = torch.tensor([0, 5, 20]), torch.tensor([0, 12, 20])
    with fused(*JOINED) as counts:
        differentiate(lambda q, k, v: varlen_attention(q, k, v, *starts, 15, 15), inputs)
    assert not counts[JOINT]


@pytest.mark.simulator
@pytest.mark.parametrize("length, products", [(16, 5), (32, 2 * 5 + 2 * 7)])
def test_a_tiles_pair_with_itself_takes_five_products(length, products):
    inputs = qkv(1, 1, length, length, 64)
    with fused(JOINT), simulator.tracing() as events:
        differentiate(lambda q, k, v: sdpa(q, k, v), inputs)
    assert sum(e.flops for e in events if e.name == JOINT) == products * 2 * 16 * 16 * 64
