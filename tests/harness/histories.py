"""Searches in every situation that Whisper's rules for timestamps tell apart."""

import itertools

import torch

from fastformer.reference.search import Beams

PROMPT = 3


def histories(made, first, vocab_size):
    """Each way to end `made` new tokens in text and in times. The prompt holds a late time."""
    ends = [*itertools.product([2, first, first + 4], repeat=min(made, 3))]
    # Times never go back, and the last of all leaves none to follow.
    ends = [end for end in ends if (times := [x for x in end if x >= first]) == sorted(times)]
    ends += [(2, 2, vocab_size - 1)[-made:], (2, vocab_size - 1, 2)[-made:]] * (made > 0)
    start = [1, vocab_size - 2, first + 1, *[first, *[1] * made][: max(made - 3, 0)]]
    return torch.tensor([[*start, *end] for end in ends])


def state_of(tokens, beams=1):
    """What lies beyond the step is a time, as padding may be."""
    rows, length = tokens.shape
    padded = torch.nn.functional.pad(tokens, (0, 2), value=int(tokens.max()))
    scores = -torch.rand(rows // beams, beams).to(tokens.device)
    step = torch.tensor([length - 1], device=tokens.device)
    return Beams(step, tokens[:, -1], padded.view(-1, beams, length + 2), scores, *[None] * 4)
