"""The peers of the GPU benchmarks do the job that they are credited with."""

import pytest
import torch

from benchmarks import compiled, lengths
from benchmarks import test_attention as attention
from benchmarks import test_layer as layer
from tests import simulator


def test_packed_attention_is_credited_with_its_real_queries_alone():
    problem = attention.Problem(16, 2, 4, 8, True, 0.1)
    problem.lengths = torch.tensor([4, 6])
    per_score = 7 * 2 * 4 * 2  # matmuls, FLOPs of a multiply-add, dimensions, heads
    assert problem.flops(packed=True) == per_score * (4 * 4 + 6 * 6)
    assert problem.flops(packed=False) == per_score * (8 * 4 + 8 * 6)


def test_so_is_a_layer_that_skips_padding(monkeypatch):
    monkeypatch.setattr(layer, "real_lengths", lambda *_: torch.tensor([4, 6]))
    per_token, per_score = 3 * 2 * 12 * 16**2, 7 * 2 * 16  # a layer has 12 square weights
    assert layer.layer_flops(2, 8, 16, packed=True) == per_token * 10 + per_score * 52
    assert layer.layer_flops(2, 8, 16, packed=False) == per_token * 16 + per_score * 80


@pytest.mark.simulator
def test_torchs_packed_flash_attention_runs_both_ways_with_dropout():
    """The benchmark would record a wrong call as a case that the peer lacks."""
    with simulator.without_values():
        problem = attention.Problem(32, 2, 64, 16, True, 0.1)
        step = attention.torch_flash_packed(problem, None)
        ops = simulator.trace(step).names("op")
        assert [grad.shape for grad in step()] == [(problem.lengths.sum(), 2, 64)] * 3
    assert ops["aten::_flash_attention_forward"] == ops["aten::_flash_attention_backward"] == 1


def test_buckets_are_few_and_their_padding_is_masked_and_unlabelled():
    batches = lengths.bert_batches("wikitext", 64, 8)
    padded = [*map(compiled.bucketed, batches)]
    assert len({batch["input_ids"].shape for batch in padded}) <= 4
    for before, after in zip(batches, padded):
        length = before["input_ids"].shape[1]
        assert all(
            torch.equal(after[key][:, :length], before[key]) for key in ("input_ids", "labels")
        )
        assert after["attention_mask"].sum() == before["attention_mask"].sum()
        assert (after["labels"][:, length:] == -100).all()
