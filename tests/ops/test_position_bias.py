"""Attention with a bias by distance, against the same bias written out as a dense mask."""

from itertools import pairwise

import pytest
import torch

from fastformer.ops.attention import PackedSequences, Visibility, attend
from fastformer.reference import attention as reference
from tests.harness.compare import ATTENTION, check_both_paths, check_op, padding_mask, randn
from tests.harness.device import DEVICE
from tests.harness.kernels import fused


def dense(distances, queries, keys):
    reach = distances.shape[1] // 2
    slots = [[min(max(j - i, -reach), reach) + reach for j in range(keys)] for i in range(queries)]
    return distances[:, torch.tensor(slots, dtype=torch.int64).view(queries, keys)][None]


def operands(dtype, queries, keys, reach, dim=16, batch=2):
    shapes = {"q": queries, "k": keys, "v": keys}
    inputs = {name: randn(batch, 2, rows, dim, dtype=dtype) for name, rows in shapes.items()}
    return inputs | {"distances": randn(2, 2 * reach + 1)}


def check(inputs, mask=None, padding=None, causal=False, scale=0.3):
    def ours(q, k, v, distances):
        return attend(q, k, v, Visibility(mask, padding, causal, None, distances), scale=scale)

    def explicit(q, k, v, distances):
        bias = dense(distances, q.shape[2], k.shape[2])
        bias = bias if mask is None else bias.masked_fill(~mask, -torch.inf)
        return reference.explicit(q, k, v, bias, padding, causal, scale)

    return check_both_paths(ours, explicit, inputs, ATTENTION)


@pytest.mark.parametrize(
    "dtype, queries, keys, reach, dim, causal",
    [
        pytest.param(torch.float32, 70, 70, 5, 16, False, marks=pytest.mark.sanitize),
        pytest.param(torch.bfloat16, 150, 130, 20, 64, False, marks=pytest.mark.sanitize),
        (torch.bfloat16, 150, 150, 128, 64, True),
        (torch.float16, 19, 30, 128, 64, False),
        (torch.float32, 1, 37, 1, 16, False),
    ],
)
def test_near_and_far_tiles_with_padding(dtype, queries, keys, reach, dim, causal):
    padding = padding_mask([keys, keys // 2], keys)
    check(operands(dtype, queries, keys, reach, dim), padding=padding, causal=causal)


def test_with_a_dense_mask_too():
    check(operands(torch.float32, 35, 35, 5), mask=randn(1, 1, 35, 35) > -1)


def test_a_large_bias_overflows_in_no_row_past_the_end():
    inputs = operands(torch.float16, 19, 19, 128, 64)
    inputs["distances"][:, :100] = 100.0  # which only such rows reach
    inputs["distances"][:, 100:110] = 30.0
    assert all(
        x.isfinite().all() for x in check(inputs, padding=padding_mask([19, 19], 19)).values()
    )


@pytest.mark.sanitize
def test_packed_sentences_count_distances_from_their_own_start():
    cuts = [0, 40, 40, 43, 60]
    starts = torch.tensor(cuts, dtype=torch.int32, device=DEVICE)

    def ours(q, k, v, distances):
        sentences = PackedSequences(starts, starts, 40, 40)
        return attend(q, k, v, Visibility(None, None, True, sentences, distances), scale=1.0)

    def explicit(q, k, v, distances):
        outs = []
        for first, end in pairwise(cuts):
            parts = [x[:, :, first:end] for x in (q, k, v)]
            bias = dense(distances, end - first, end - first)
            outs.append(reference.explicit(*parts, bias, None, True, 1.0))
        return torch.cat([*outs, q[:, :, 60:] * 0], 2)

    check_both_paths(ours, explicit, operands(torch.float32, 64, 64, 5, batch=1), ATTENTION)


@pytest.mark.gpu
def test_with_dropout():
    inputs, seed = operands(torch.float32, 16, 16, 5), torch.tensor([7], device=DEVICE)

    def ours(q, k, v, distances):
        return attend(q, k, v, Visibility(distances=distances), dropout_p=0.25, seed=seed)

    with fused(ATTENTION[0]):
        kept = ours(**inputs | {"v": torch.eye(16, device=DEVICE).expand(2, 2, -1, -1)}) != 0

    def explicit(q, k, v, distances):
        return reference.explicit(q, k, v, dense(distances, 16, 16), dropout=kept.to(q) / 0.75)

    assert 0.6 < kept.float().mean() < 0.9
    check_op(ours, explicit, inputs, ATTENTION)


@pytest.mark.gpu
def test_memory_is_far_below_a_tensor_of_queries_by_keys():
    inputs = operands(torch.bfloat16, 1024, 1024, 20, 64, batch=1)
    *qkv, distances = (x[:, :1] if x.dim() > 2 else x[:1] for x in inputs.values())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with fused(*ATTENTION):
        attend(
            *qkv, Visibility(None, None, True, None, distances.requires_grad_())
        ).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1024**2  # half of such a tensor in bf16
