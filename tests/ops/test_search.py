"""A search's two kernels against their reference, on states that a search could be in."""

import pytest
import torch

from fastformer.ops import search as ops
from fastformer.reference import search as reference
from fastformer.reference.search import Beams, Rules
from tests.harness.compare import assert_within_tolerance, randn, reseed
from tests.harness.device import DEVICE
from tests.harness.kernels import fused

pytestmark = pytest.mark.gpu


def integers(high, *shape, dtype=torch.int64):
    return torch.randint(high, shape, dtype=dtype).to(DEVICE)


def some_state(beams, kept, step, positions, sequences=3):
    tokens, finished = (integers(4, sequences, rows, positions + 1) for rows in (beams, kept))
    tokens[..., step + 1 :] = finished[..., step + 1 :] = 9
    scores, finished_scores = (
        (-randn(sequences, n).abs()).sort(descending=True)[0] for n in (beams, kept)
    )
    finished_scores[0, kept // 2 :] = -torch.inf
    return Beams(
        torch.tensor([step], device=DEVICE), tokens[..., step].flatten().clone(), tokens, scores,
        finished, finished_scores, integers(step + 1, sequences, kept),
        torch.arange(sequences, device=DEVICE) != 1,
    )  # fmt: skip


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "beams, step, vocab_size, rules, prefix",
    [
        (2, 520, 11, Rules(1, 600, 0, 5, 1.5), None),
        (1, 6, 4100, Rules(3, 9, 5, 1, 0.7), None),
        (1, 0, 11, Rules(1, 9, 3, 3, 1.5, forced_first=5), None),
        (1, 1, 11, Rules(1, 9, 3, 1), [[3, 2], [3, -1], [-1, -1]]),
        (2, 2, 11, Rules(3, 9, 0, 2, 2.0), None),
        (2, 0, 11, Rules(1, 9, 3, 3, forced_first=5, forced_last=2), None),
        (2, 8, 11, Rules(1, 9, 9, 2, forced_first=5, forced_last=2), None),
        (2, 1, 11, Rules(1, 9, 3, 1), [[3, 2], [3, -1], [-1, -1]]),
    ],
)
def test_score_tokens(beams, step, vocab_size, rules, prefix):
    state, flags = some_state(beams, 1, step, step + 3), integers(8, vocab_size, dtype=torch.uint8)
    flags[:2] = 0
    prefix = prefix and torch.tensor(prefix, device=DEVICE)
    logits = randn(3 * beams, vocab_size) * 3

    def explicit(logits):
        wide = state._replace(scores=state.scores.to(logits.dtype))
        return {"scores": reference.score_tokens(logits, wide, flags, prefix, rules)}

    with fused("search_score_tokens"):
        scores = ops.score_tokens(logits, state, flags, prefix, rules)
    assert_within_tolerance({"scores": scores}, explicit, {"logits": logits})
    if beams == 1:
        with fused("search_score_tokens"):
            on_the_kernel = ops.rule_logits(logits, state, flags, prefix, rules)
        for ruled, shifts in (
            on_the_kernel,
            reference.rule_logits(logits, state, flags, prefix, rules),
        ):
            scores = ruled - shifts[:, :1] - shifts[:, 1:]
            assert_within_tolerance({"scores": scores}, explicit, {"logits": logits})


@pytest.mark.parametrize(
    "beams, kept, candidates, step, rules",
    [
        pytest.param(4, 4, 8, 70, Rules(3, 99), marks=pytest.mark.sanitize),
        pytest.param(3, 2, 12, 0, Rules(1, 99, hopes_for_length=True), marks=pytest.mark.sanitize),
        (1, 1, 1, 5, Rules(1, 99)),
        (5, 5, 10, 8, Rules(1, 9)),
        (8, 8, 16, 3, Rules(1, 99, stops_when_full=True)),
        (11, 3, 22, 40, Rules(1, 99)),
    ],
)
def test_advance(beams, kept, candidates, step, rules):
    for case in range(4):
        reseed(case)
        state, flags = some_state(beams, kept, step, step + 2), integers(8, 13, dtype=torch.uint8)
        values = (-randn(3, candidates).abs() * 2).round(decimals=1).sort(descending=True)[0]
        values[2, 0] = torch.nan if case == 1 else values[2, 0]
        values[0, candidates // 2 :] = -torch.inf if case == 2 else values[0, candidates // 2 :]
        origins = integers(3 * beams, 3 * beams, step + 2, dtype=torch.int32)
        shared = (values, integers(13 * beams, 3, candidates))
        penalties = torch.arange(1.0, step + 4, device=DEVICE).sqrt()
        expected, expected_origins = Beams(*(x.clone() for x in state)), origins.clone()
        reference.advance(expected, *shared, expected_origins, flags, penalties, rules)
        expected.step.add_(1)
        with fused("search_advance"):
            ops.advance(state, *shared, origins, flags, penalties, rules)
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
        torch.testing.assert_close((state, origins), (expected, expected_origins), **exactly)
