"""Whisper's rules for timestamps, against the logits processor of transformers."""

import pytest
import torch

from fastformer.ops.search import rule_timestamps
from fastformer.reference.search import Timestamps
from tests.harness.compare import randn
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.histories import PROMPT, histories, state_of
from tests.harness.kernels import fused, on_the_reference

transformers = pytest.importorskip("transformers")


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "made, first, initial, by_total",
    [
        *[(made, 12, 3, True) for made in range(5)],
        (0, 12, 99, True),
        (2, 12, 3, False),
        (520, 12, 3, True),
        (2, 4105, 3, True),
    ],
)
def test_the_same_tokens_are_banned(made, first, initial, by_total):
    vocab_size, text_end = first + 9, first - 4
    tokens = histories(made, first, vocab_size).repeat(2, 1).to(DEVICE)
    scores = randn(len(tokens), vocab_size)
    # Together the times are likelier than any text in one half, and less likely in the other.
    scores[:, first:] += (
        torch.tensor([4.0, -6.0]).repeat_interleave(len(tokens) // 2)[:, None].to(DEVICE)
    )
    scores[:, [1, first + 6]] = -torch.inf
    config = transformers.GenerationConfig(
        no_timestamps_token_id=first - 1, eos_token_id=text_end, max_initial_timestamp_index=initial
    )
    expected = transformers.WhisperTimeStampLogitsProcessor(config, PROMPT, by_total)(
        tokens, scores
    )
    rules = Timestamps(first, text_end, first + initial, by_total)
    for context in [on_the_reference(), *[fused("search_timestamps")] * ON_GPU]:
        ruled = scores.clone()
        with context:
            rule_timestamps(ruled, state_of(tokens), PROMPT, rules)
        assert torch.equal(ruled, expected)


def test_it_is_the_times_total_that_outweighs_the_text():
    tokens = torch.tensor([[0, 0, 0, 12, 2]] * 2, device=DEVICE)
    scores = torch.zeros(2, 21, device=DEVICE)  # which leaves 8 times, and log(8) is 2.08
    scores[:, 3] = torch.tensor([2.0, 2.2])
    for context in [on_the_reference(), *[fused("search_timestamps")] * ON_GPU]:
        ruled = scores.clone()
        with context:
            rule_timestamps(ruled, state_of(tokens), PROMPT, Timestamps(12, 8, 15))
        assert ruled.argmax(1).tolist() == [13, 3]
