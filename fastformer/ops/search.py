"""The rules and the bookkeeping of a search step. `reference.search` says what they compute."""

import torch
from torch import Tensor

from .. import kernels
from ..reference import search as reference
from ..reference.search import Beams, RuledLogits, Rules, Timestamps
from . import routing
from .decoding import MAX_CANDIDATES
from .library import needs_dispatcher
from .vocabulary import with_dense_rows


def _uses_kernel(op: str, scores: Tensor, limit: str | None = None) -> bool:
    """They change a search's own state in place, so they are not registered for tracers."""
    return not needs_dispatcher(scores) and routing.use_kernel(op, scores, limit)


def score_tokens(
    logits: Tensor, state: Beams, flags: Tensor, prefix: Tensor | None, rules: Rules
) -> Tensor:
    if not _uses_kernel("score_tokens", logits):
        return reference.score_tokens(logits, state, flags, prefix, rules)
    with torch.cuda.device(logits.device):
        return kernels.search.score_tokens(with_dense_rows(logits), state, flags, prefix, rules)


def rule_logits(
    logits: Tensor, state: Beams, flags: Tensor, prefix: Tensor | None, rules: Rules
) -> RuledLogits:
    if not _uses_kernel("score_tokens", logits):
        return reference.rule_logits(logits, state, flags, prefix, rules)
    with torch.cuda.device(logits.device):
        return kernels.search.rule_logits(with_dense_rows(logits), state, flags, prefix, rules)


def rule_timestamps(scores: Tensor, state: Beams, prompt_length: int, rules: Timestamps) -> None:
    limit = None if scores.is_contiguous() else "the scores are not contiguous"
    if not _uses_kernel("rule_timestamps", scores, limit):
        return reference.rule_timestamps(scores, state, prompt_length, rules)
    with torch.cuda.device(scores.device):
        return kernels.search.rule_timestamps(scores, state, prompt_length, rules)


def advance(
    state: Beams,
    values: Tensor,
    indices: Tensor,
    origins: Tensor | None,
    flags: Tensor,
    penalties: Tensor,
    rules: Rules,
) -> None:
    count = values.shape[1]
    limit = f"{count} candidates are over {MAX_CANDIDATES}" if count > MAX_CANDIDATES else None
    if _uses_kernel("advance_beams", values, limit):
        with torch.cuda.device(values.device):
            kernels.search.advance(state, values, indices, origins, flags, penalties, rules)
    else:
        reference.advance(state, values, indices, origins, flags, penalties, rules)
    state.step.add_(1)
