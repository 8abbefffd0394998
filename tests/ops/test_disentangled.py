"""DeBERTa's attention beside its explicit maths, with the gradient of the position tables."""

from itertools import pairwise

import pytest
import torch

from fastformer.ops import disentangled
from fastformer.ops.attention import PackedSequences, Visibility, merge_heads, split_inputs
from fastformer.reference import disentangled as reference
from tests.harness.compare import DTYPES, check_both_paths, check_op, padding_mask, randn
from tests.harness.device import DEVICE
from tests.harness.kernels import fused

TOKENS = [f"disentangled_{name}" for name in ("forward", "backward_query", "backward_key_value")]
KERNELS = [*TOKENS, "disentangled_backward_positions", "disentangled_reduce_positions"]
ROWS = 19


def buckets_of(reach):
    """In no order, so that a window which is off by one cannot pass."""
    return (torch.arange(2 * reach + 1, dtype=torch.int32, device=DEVICE) ** 2 // 3) % ROWS


def settings_of(heads=2, terms=(True, True), rate=0.0):
    return disentangled.Settings(heads, *terms, 0.1, rate)


def operands(shape, settings, dim, dtype):
    inner, parts = settings.heads * dim, sum(settings[1:3])
    tables = randn(ROWS, parts * inner, dtype=dtype) if parts else None
    return {"qkv": randn(*shape, 3 * inner, dtype=dtype), "tables": tables}


def explicit(qkv, tables, buckets, settings, padding=None, dropout=None):
    heads = split_inputs(qkv, None, None, settings.heads, 0)
    positions = disentangled.split_tables(tables, buckets, settings)
    out = reference.explicit(*heads, positions, settings.scale, padding, dropout)
    return merge_heads(out, True, 0)


def check_padded(lengths, settings, dtype=torch.float16):
    buckets, padding = buckets_of(9), padding_mask(lengths, max(lengths))
    check_both_paths(
        lambda **x: disentangled.attend(*x.values(), buckets, Visibility(None, padding), settings),
        lambda **x: explicit(*x.values(), buckets, settings, padding),
        operands(padding.shape, settings, 16, dtype),
        KERNELS if any(settings[1:3]) else TOKENS,
    )


def check_packed(lengths, dim=16, reach=9, filler=0, hidden=()):
    settings, buckets = settings_of(heads=1), buckets_of(reach)
    starts = torch.tensor([0, *lengths]).cumsum(0).tolist()
    tokens, on_device = starts[-1] + filler, torch.tensor(starts, dtype=torch.int32, device=DEVICE)
    padding = torch.isin(torch.arange(tokens), torch.tensor(hidden))[None].to(DEVICE)
    sequences = PackedSequences(on_device, on_device, max(lengths), max(lengths))
    keys = Visibility(None, padding if hidden else None, sequences=sequences)

    def one_by_one(qkv, tables):
        outs = [
            explicit(qkv[None, a:b], tables, buckets, settings, padding[:, a:b])[0]
            for a, b in pairwise(starts)
            if a < b
        ]
        return torch.cat([*outs, qkv.new_zeros(filler, dim)])

    check_both_paths(
        lambda **x: disentangled.attend(*x.values(), buckets, keys, settings),
        one_by_one,
        operands((tokens,), settings, dim, torch.float16),
        KERNELS,
    )


def test_the_reference_is_the_formula():
    q, k = torch.randn(2, 1, 1, 5, 4)
    queries, keys, buckets = *torch.randn(2, 1, ROWS, 4), buckets_of(2).cpu()
    scores = torch.empty(5, 5)
    for i in range(5):
        for j in range(5):
            row, query, key = buckets[2 + min(max(j - i, -2), 2)], q[0, 0, i], k[0, 0, j]
            scores[i, j] = query @ key + queries[0, row] @ key + query @ keys[0, row]
    actual = reference.weights(q, k, reference.Positions(queries, keys, buckets), 0.3)
    torch.testing.assert_close(actual[0, 0], (0.3 * scores).softmax(-1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_padded_queries_attend_to_every_position(dtype):
    check_padded([21, 3], settings_of(), dtype=dtype)


@pytest.mark.parametrize("terms", [(True, False), (False, True), (False, False)])
def test_either_term_may_be_left_out(terms):
    check_padded([18, 7], settings_of(terms=terms))


@pytest.mark.sanitize
def test_packed_sequences_with_an_empty_one_hidden_tokens_and_filler():
    check_packed([17, 0, 1, 35], filler=5, hidden=(2, 16, 30))


@pytest.mark.parametrize("reach", [0, 17, 200])
def test_distances_within_and_beyond_the_reach(reach):
    check_packed([70], reach=reach)


def test_long_sequences_take_the_large_tile():
    check_packed([100, 33], dim=40, reach=20)


def test_more_sequences_than_programs():
    check_packed([2, 3, 1] * 7)


@pytest.mark.parametrize("length, dim", [(24, 32), (40, 64)])
def test_dropout_is_the_same_mask_in_every_kernel(length, dim):
    settings, buckets, seed = settings_of(1, rate=0.3), buckets_of(9), torch.tensor([7]).to(DEVICE)

    def ours(qkv, tables):
        return disentangled.attend(qkv, tables, buckets, Visibility(), settings, seed)

    inputs = operands((2, length), settings, dim, torch.half)
    # With equal scores and the identity as values, the output is the mask.
    exposing = torch.zeros_like(inputs["qkv"])
    exposing[..., 2 * dim :] = torch.eye(length, dim)
    with fused(TOKENS[0]):
        kept = ours(exposing, inputs["tables"])[:, None, :, :length] != 0
    assert abs(kept.float().mean() - 0.7) < 0.05 and not torch.equal(*kept)
    expected = lambda **x: explicit(*x.values(), buckets, settings, dropout=kept / 0.7)  # noqa: E731
    check_op(ours, expected, inputs, KERNELS)


def test_the_registered_op():
    settings = settings_of()
    leaves = [x.requires_grad_() for x in operands((2, 5), settings, 16, torch.half).values()]
    with fused(*KERNELS):
        arguments = (*leaves, buckets_of(9), None, None, None, 5, *settings)
        torch.library.opcheck(torch.ops.fastformer.disentangled_attention, arguments)


def test_tables_of_another_width_are_refused():
    with pytest.raises(ValueError, match="width of 8, expected 2 of 8"):
        disentangled.attend(
            randn(1, 3, 24), randn(ROWS, 8), buckets_of(2), Visibility(), settings_of()
        )
