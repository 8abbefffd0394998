"""A step's candidates in one call, against the reference's rules and a top-k."""

import pytest
import torch

from fastformer.native.shortlist import shortlist
from fastformer.reference import search as reference
from fastformer.reference.search import BANNED, BANNED_FIRST, ENDS, Rules, Timestamps
from tests.harness.compare import assert_within_tolerance
from tests.harness.histories import PROMPT, histories, state_of

pytestmark = [pytest.mark.offline, pytest.mark.usefixtures("instruction_set")]


@pytest.mark.parametrize(
    "made, beams, first, by_total, threads",
    [
        *[(made, 1, 203, True, 1) for made in range(4)],
        (0, 3, 12, True, 1),
        (5, 2, 203, True, 3),
        (2, 2, 12, False, 1),
        (1, 2, 203, None, 2),
    ],
)
def test_the_candidates_are_the_references(made, beams, first, by_total, threads, set_threads):
    size, count = first + 37, 2 * beams - 1
    times = None if by_total is None else Timestamps(first, first - 4, first + 9, by_total)
    tokens = histories(made, first, size).repeat(2 * beams, 1)
    state, logits = state_of(tokens, beams), 2 * torch.randn(len(tokens), size)
    logits[::2, first:] -= 5
    flags = torch.zeros(size, dtype=torch.uint8)
    flags[[1, 9, size - 3]], flags[first + 1], flags[first - 3] = BANNED, BANNED_FIRST, ENDS
    logits[:, flags > 0] += 4
    barred = BANNED + BANNED_FIRST * (made == 0) + ENDS * (made < 2)
    set_threads(threads)
    found = shortlist(logits, state.scores, count, flags, barred, tokens[:, PROMPT:], times, True)

    def ruled(logits):
        wide = state._replace(scores=state.scores.to(logits.dtype))
        scores = reference.score_tokens(logits, wide, flags, None, Rules(PROMPT, 9, 2))
        if times is not None:
            reference.rule_timestamps(scores, wide, PROMPT, times)
        return scores, (scores + wide.scores.view(-1, 1)).view(len(wide.scores), -1)

    def explicit(logits):
        scores, totals = ruled(logits)
        logprobs = scores.log_softmax(1).view_as(totals).gather(1, found.indices)
        return {"values": totals.topk(count).values, "logprobs": logprobs}

    assert torch.equal(found.indices, ruled(logits)[1].topk(count).indices)
    actual = {"values": found.values, "logprobs": found.logprobs}
    assert_within_tolerance(actual, explicit, {"logits": logits})


def plain(logits, count=2, flags=None, beams=1, **options):
    flags = torch.zeros(logits.shape[1], dtype=torch.uint8) if flags is None else flags
    scores, tokens = torch.zeros(len(logits) // beams, beams), torch.zeros(len(logits), 0).long()
    return shortlist(logits, scores, count, flags, BANNED, tokens, **options)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [3, 69])
def test_a_logit_that_is_no_number_shows_in_its_sequences_best(bad, place):
    logits = torch.randn(4, 70)
    logits[1, place] = bad
    assert plain(logits, beams=2).values[:, 0].isnan().tolist() == [True, False]


def test_too_few_tokens_are_filled_up_and_the_first_of_equals_wins():
    flags = torch.tensor([BANNED, 0, BANNED, ENDS], dtype=torch.uint8)
    values, indices, _ = plain(torch.zeros(1, 4), 5, flags)
    assert indices.tolist() == [[1, 3, 0, 0, 0]] and values[0, 2:].isneginf().all()


def test_what_would_reach_beyond_a_tensor_is_refused():
    logits = torch.randn(2, 9)
    with pytest.raises(ValueError, match="cannot take 257"):
        plain(logits, 257)
    with pytest.raises(ValueError, match="flags has shape"):
        plain(logits, flags=torch.zeros(8, dtype=torch.uint8))
    with pytest.raises(ValueError, match="does not fit 9 words"):
        plain(logits, timestamps=Timestamps(9, 4, 9))
    with pytest.raises(TypeError, match=r"logits is torch\.float64"):
        plain(logits.double())
