"""A search step's bans, its softmax and its choice of candidates, in one call."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..reference.search import Timestamps
from . import extension
from .addresses import Addresses, checked
from .steps import Address, Threads

_NO_TIMESTAMPS = Timestamps(0, 0, 0)


class _Shortlist(NamedTuple):
    """csrc/cpu/shortlist.h has its twin."""

    threads: Threads
    rows: int
    vocab_size: int
    most: int
    beams: int
    barred: int
    timestamps: Timestamps
    made: int
    logits: Address
    flags: Address
    tokens: Address
    scores: Address
    values: Address
    indices: Address
    logprobs: Address


class Candidates(NamedTuple):
    """Each sequence's best continuations, best first. All are (sequences, count)."""

    values: Tensor  # the beam's score plus the token's log-probability
    indices: Tensor  # beam * vocab_size + token
    logprobs: Tensor | None = None  # the token's log-probability among those that were allowed


def most_candidates() -> int:
    return extension.loaded().MOST_CANDIDATES


def shortlist(
    logits: Tensor,
    scores: Tensor,
    count: int,
    flags: Tensor,
    barred: int,
    tokens: Tensor,
    timestamps: Timestamps | None = None,
    with_logprobs: bool = False,
) -> Candidates:
    """For (sequences, beams) `scores`, and the (rows, made) new `tokens` that have led to them.

    A token is banned if its `flags` have any of the bits of `barred`.
    """
    sequences, beams = checked("scores", scores, torch.float32, (None, None)).shape
    rows, vocab_size = checked("logits", logits, torch.float32, (sequences * beams, None)).shape
    if not (beams and vocab_size and 1 <= count <= most_candidates()):
        raise ValueError(f"cannot take {count} of {beams} beams and {vocab_size} words")
    if timestamps is not None:
        first, text_end, last_initial, _ = timestamps
        if not (0 <= text_end < first < vocab_size and first <= last_initial):
            raise ValueError(f"{timestamps} does not fit {vocab_size} words")
    addresses, shape = Addresses(), (sequences, beams * count)
    given = (
        addresses.of("logits", logits, torch.float32, logits.shape),
        addresses.of("flags", flags, torch.uint8, (vocab_size,)),
        addresses.of("tokens", tokens, torch.int64, (rows, None)),
        addresses.of("scores", scores, torch.float32, scores.shape),
    )
    values, indices = scores.new_empty(shape), scores.new_empty(shape, dtype=torch.int64)
    logprobs = scores.new_empty(shape) if with_logprobs else None
    results = (
        values.data_ptr(),
        indices.data_ptr(),
        0 if logprobs is None else logprobs.data_ptr(),
    )
    rules = (barred, timestamps or _NO_TIMESTAMPS, tokens.shape[1])
    call = _Shortlist(extension.threads(), rows, vocab_size, count, beams, *rules, *given, *results)
    extension.loaded().shortlist(extension.instruction_set(), call)
    if beams == 1:
        return Candidates(values, indices, logprobs)
    values, places = values.topk(count)
    logprobs = None if logprobs is None else logprobs.gather(1, places)
    return Candidates(values, indices.gather(1, places), logprobs)
