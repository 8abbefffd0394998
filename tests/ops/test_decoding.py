import pytest
import torch

from fastformer.ops.decoding import beam_topk, cached_attention
from fastformer.reference import attention
from fastformer.reference import decoding as reference
from tests.harness.compare import DTYPES, assert_within_tolerance, randn
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.kernels import fused, on_the_reference


def cache_inputs(dtype, dim, step, rows=3, heads=2):
    cache = randn(rows, 11, 2, heads, dim, dtype=dtype)
    cache[:, step:] = torch.nan
    origins = torch.randint(rows, (rows, 11), dtype=torch.int32).to(DEVICE)
    return (
        randn(rows, 3 * heads * dim, dtype=dtype),
        cache,
        origins,
        torch.tensor([step], device=DEVICE),
    )


def gathered(qkv, cache, origins, step, scale=None, distances=None):
    """Each row's history, copied out position by position."""
    q, k, v = qkv.view(len(cache), 3, 1, *cache.shape[3:]).unbind(1)
    past = cache[origins[:, :step].long(), torch.arange(int(step))]
    k, v = torch.cat([past[:, :, 0], k], 1), torch.cat([past[:, :, 1], v], 1)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    bias = None if distances is None else attention.with_distances(k, k, None, distances)[:, :, -1:]
    return {"out": attention.explicit(q, k, v, bias, scale=scale).flatten(1)}


@pytest.mark.sanitize
@pytest.mark.parametrize("biased", [False, True])
def test_cached_attention_with_a_scale_and_a_bias_by_distance(biased):
    inputs = dict(zip(("qkv", "cache", "origins", "step"), cache_inputs(torch.float32, 8, 9)))
    inputs |= {"scale": 0.9, "distances": randn(2, 7) if biased else None}
    for context in [on_the_reference(), *[fused("cached_attention")] * ON_GPU]:
        with context:
            out = cached_attention(**inputs | {"cache": inputs["cache"].clone()})
        assert_within_tolerance({"out": out}, gathered, inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize("hidden", [1, 5, 9])
def test_cached_attention_leaves_out_a_prompts_padding(hidden):
    qkv, cache, origins, step = cache_inputs(torch.float32, 8, 9)
    cache[:, :hidden], origins[:, :hidden] = torch.nan, -1
    inputs = {"qkv": qkv, "cache": cache[:, hidden:], "origins": origins[:, hidden:]}
    for context in [on_the_reference(), *[fused("cached_attention")] * ON_GPU]:
        with context:
            out = cached_attention(qkv, cache.clone(), origins, step)
        assert_within_tolerance({"out": out}, gathered, inputs | {"step": step - hidden})


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim, step", [(64, 0), (64, 10), (5, 3), (40, 6), (256, 2)])
def test_cached_attention_appends_and_reads_through_the_origins(dtype, dim, step):
    qkv, cache, origins, at = cache_inputs(dtype, dim, step)
    inputs = {"qkv": qkv, "cache": cache, "origins": origins, "step": at}
    expected_cache = cache.clone()
    expected_cache[:, step] = qkv.view(3, 3, 2, dim)[:, 1:]
    for context in [on_the_reference(), *[fused("cached_attention")] * ON_GPU]:
        own = cache.clone()
        with context:
            out = cached_attention(qkv, own, origins, at)
        assert_within_tolerance({"out": out}, gathered, inputs)
        torch.testing.assert_close(own, expected_cache, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "dtype, words, k", [(torch.float32, 4504, 4), (torch.bfloat16, 2051, 3), (torch.half, 3, 4)]
)
def test_beam_topk(dtype, words, k):
    logits, scores = randn(4, words, dtype=dtype) * 3, randn(2, 2)
    logits[:, 0] = 20  # banned, yet part of the softmax
    if words > 2050:
        logits[:, [9, 10, 2050]] += 12  # several winners in the packs of one thread
    with fused("beam_topk"):
        values, indices = beam_topk(logits, scores, k, [0])
    assert_within_tolerance(
        {"values": values},
        lambda **x: {"values": reference.beam_topk(**x, k=k, banned=[0])[0]},
        {"logits": logits, "scores": scores},
    )
    oracle = reference.beam_topk(logits.double(), scores.double(), k, [0])[0]
    totals = (logits.double().log_softmax(-1) + scores.view(-1, 1)).view(2, -1)
    assert torch.equal(totals.gather(1, indices), oracle)
    assert all(len({*row}) == k for row in indices.tolist())


def test_beam_topk_with_dead_beams_ties_and_nan():
    logits, scores = torch.zeros(4, 8, device=DEVICE), torch.zeros(2, 2, device=DEVICE)
    scores[0, 0], logits[3, 5] = -torch.inf, torch.nan
    with fused("beam_topk"):
        values, indices = beam_topk(logits, scores, 3, [0, 2])
    assert indices[0].tolist() == [9, 11, 12]
    assert values[1].isnan().all()


@pytest.mark.gpu
def test_opcheck():
    torch.library.opcheck(
        torch.ops.fastformer.cached_attention,
        [x.nan_to_num() for x in cache_inputs(torch.float32, 8, 2, 1, 1)],
    )
    results = torch.library.opcheck(
        torch.ops.fastformer.beam_topk, (randn(1, 8), randn(1, 1), 1, [0])
    )
    assert set(results.values()) == {"SUCCESS"}


def test_bad_input_is_named():
    qkv, cache, origins, step = cache_inputs(torch.float32, 8, 2)
    with pytest.raises(ValueError, match=r"origins is torch.int64 .* expected torch.int32"):
        cached_attention(qkv, cache, origins.long(), step)
    with pytest.raises(ValueError, match="cannot take 9 of 4 words"):
        beam_topk(randn(2, 4), randn(1, 2), 9, [])
