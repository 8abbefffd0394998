"""What a search does between the model's logits and its next step. Nothing is read on the host."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BANNED, BANNED_FIRST, ENDS = 1, 2, 4  # the bits of a token's flags


class Rules(NamedTuple):
    """A search's settings, in the form that a step needs."""

    prompt_length: int  # how many tokens were given
    max_new_tokens: int
    min_new_tokens: int = 0
    ngram: int = 0  # no run of so many tokens comes twice
    repetition_penalty: float = 1.0
    forced_first: int = -1  # if not negative, this is the first new token and costs nothing
    forced_last: int = -1  # and this is the one at `max_new_tokens`
    stops_when_full: bool = False  # a sequence is done once its finished list is
    hopes_for_length: bool = False  # a running beam is judged as if it reached `max_new_tokens`


class Timestamps(NamedTuple):
    """Whisper's rules. A segment is a time, some text and a later time, and times never go back."""

    first: int  # the token of time 0. All later tokens are times, and the one before is banned.
    text_end: int  # the tokens below it are text, and those from it to `first` are special
    last_initial: int  # the latest time with which a sequence may begin, as a token
    by_total: bool = True  # a time must come if all of them together are likelier than any other


class Beams(NamedTuple):
    """The state of a search. Tokens start with the prompt, and have padding after `step`."""

    step: Tensor  # (1,): the position of the latest token
    latest: Tensor  # (sequences * beams,)
    tokens: Tensor  # (sequences, beams, positions + 1)
    scores: Tensor  # (sequences, beams): sums of log-probabilities, best first
    finished: Tensor  # (sequences, kept, positions + 1)
    finished_scores: Tensor  # (sequences, kept): divided by the length's penalty, best first
    finished_lengths: Tensor  # without the prompt
    searching: Tensor  # (sequences,): once False, the finished list never changes


class RuledLogits(NamedTuple):
    """What the rules make of a single beam's logits.

    Less a row's two normalizers they are its log-probabilities. That subtraction rounds, and can
    make a tie of two logits that differ, so greedy search chooses before it.
    """

    logits: Tensor  # (rows, vocab_size)
    normalizers: Tensor  # (rows, 2): the softmax's maximum, and the log of its sum


def _forced_tokens(state: Beams, prefix: Tensor | None, rules: Rules) -> Tensor | None:
    """The token that each row must take now, or -1. None if no step forces any."""
    if prefix is None and max(rules.forced_first, rules.forced_last) < 0:
        return None
    made = state.step + 1 - rules.prompt_length
    if prefix is not None:
        forced = F.pad(prefix, (0, 1), value=-1)[:, made.clamp(max=prefix.shape[1])]
        return forced.repeat_interleave(state.scores.shape[1], 0)
    forced = torch.where(made == 0, rules.forced_first, -1)
    if rules.forced_last >= 0:
        forced = torch.where(made == rules.max_new_tokens - 1, rules.forced_last, forced)
    return forced


def _penalize_and_ban(scores: Tensor, state: Beams, flags: Tensor, rules: Rules) -> Tensor:
    """`scores` are logits or log-probabilities."""
    vocab_size, step = scores.shape[1], state.step
    tokens, made = state.tokens.flatten(0, 1), step + 1 - rules.prompt_length
    positions = torch.arange(tokens.shape[1], device=step.device)
    scores = F.pad(scores, (0, 1))  # the spare column takes the writes that must not count
    if (penalty := rules.repetition_penalty) != 1:
        seen = torch.where(positions <= step, tokens, tokens[:, :1])
        before = scores.gather(1, seen)
        scores.scatter_(1, seen, torch.where(before < 0, before * penalty, before / penalty))
    if 0 < rules.ngram <= tokens.shape[1]:
        runs, size = tokens.unfold(1, rules.ngram, 1), rules.ngram - 1
        tail = tokens[:, (step + 1 - size + positions[:size]).clamp(min=0)]
        repeats = (runs[..., :-1] == tail[:, None]).all(2) & (positions[size:] <= step)
        scores.scatter_(1, torch.where(repeats, runs[..., -1], vocab_size), -torch.inf)
    barred = BANNED + BANNED_FIRST * (made == 0) + ENDS * (made < rules.min_new_tokens)
    zero = scores.new_zeros(())  # between two Python numbers, `where` gives the default dtype
    return scores[:, :vocab_size] + torch.where(flags & barred != 0, -torch.inf, zero)


def _force(scores: Tensor, forced: Tensor, own: Tensor) -> Tensor:
    """In a row with a forced token, that one scores as in `own` and all others -inf."""
    chosen = torch.arange(scores.shape[1], device=scores.device) == forced
    return torch.where(forced < 0, scores, torch.where(chosen, own, -torch.inf))


def rule_logits(
    logits: Tensor, state: Beams, flags: Tensor, prefix: Tensor | None, rules: Rules
) -> RuledLogits:
    """`score_tokens` for a single beam, short of normalising."""
    logits = logits.to(state.scores.dtype)
    log_total = -logits.log_softmax(-1).amax(-1)  # the largest logit is 0 after the first shift
    normalizers = torch.stack([logits.amax(-1), log_total], 1)
    ruled = _penalize_and_ban(logits, state, flags, rules)
    if (forced := _forced_tokens(state, prefix, rules)) is None:
        return RuledLogits(ruled, normalizers)
    if prefix is not None:
        return RuledLogits(_force(ruled, forced, logits), normalizers)
    free = normalizers.masked_fill(forced >= 0, 0)  # a token that the rules force costs nothing
    return RuledLogits(_force(ruled, forced, logits.new_zeros(())), free)


def score_tokens(
    logits: Tensor, state: Beams, flags: Tensor, prefix: Tensor | None, rules: Rules
) -> Tensor:
    """(rows, vocab_size) log-probabilities, after the rules. In `prefix`, -1 forces no token.

    As in transformers, repetition is penalised in the logits for one beam, and else afterwards.
    """
    if state.scores.shape[1] == 1 and rules.repetition_penalty != 1:
        ruled, normalizers = rule_logits(logits, state, flags, prefix, rules)
        return ruled.sub_(normalizers[:, :1]).sub_(normalizers[:, 1:])
    plain = logits.log_softmax(-1, dtype=state.scores.dtype)
    scores = _penalize_and_ban(plain, state, flags, rules)
    if (forced := _forced_tokens(state, prefix, rules)) is None:
        return scores
    return _force(scores, forced, plain.new_zeros(()) if prefix is None else plain)


def rule_timestamps(scores: Tensor, state: Beams, prompt_length: int, rules: Timestamps) -> None:
    """Ban in place what may not follow each row's new tokens. `scores` may be logits too."""
    (first, text_end, last_initial, by_total), step = rules, state.step
    tokens, made = state.tokens.flatten(0, 1), step + 1 - prompt_length
    positions = torch.arange(tokens.shape[1], device=step.device)
    is_time = (tokens >= first) & (positions >= prompt_length) & (positions <= step)
    after_time = is_time.index_select(1, step)
    after_text = ~is_time.index_select(1, (step - 1).clamp(min=0)) & (made >= 2)
    # The time that has closed a segment may also open the next.
    closed, opened = after_time & after_text, after_time & ~after_text
    latest = torch.where(is_time, tokens, -1).amax(1, keepdim=True)
    ids = torch.arange(first, scores.shape[1], device=step.device)
    too_late = (made == 0) & (ids > last_initial)
    text, special, times = scores[:, :text_end], scores[:, text_end:first], scores[:, first:]
    times.masked_fill_(opened | (ids < latest + ~closed) | too_late, -torch.inf)
    scores[:, first - 1] = -torch.inf
    only_times = (made == 0).expand_as(closed)
    if by_total:
        best = text.amax(1, keepdim=True).masked_fill_(closed, -torch.inf)
        best = torch.maximum(best, special.amax(1, keepdim=True))
        only_times = only_times | (times.logsumexp(1, keepdim=True) > best)
    zero = scores.new_zeros(())
    text.add_(torch.where(only_times | closed, -torch.inf, zero))  # far faster than a masked fill
    special.masked_fill_(only_times, -torch.inf)


def advance(
    state: Beams,
    values: Tensor,
    indices: Tensor,
    origins: Tensor | None,
    flags: Tensor,
    penalties: Tensor,
    rules: Rules,
) -> None:
    """Take in each sequence's best continuations, best first, as `beam * vocab_size + token`.

    Those that end among the first `beams` are offered to the finished list, and the best `beams` of
    the others go on. `penalties[n]` is that of n + 1 new tokens, and the last is that of the limit.
    """
    (sequences, beams), step, kept = state.scores.shape, state.step, state.finished.shape[1]
    made = step + 2 - rules.prompt_length
    first_rows = torch.arange(sequences, device=step.device)[:, None] * beams
    parents, token = indices // len(flags) + first_rows, indices % len(flags)
    tokens = state.tokens.flatten(0, 1)[parents].index_copy_(2, step + 1, token[..., None])
    ended = (flags[token] & ENDS != 0) | (made >= rules.max_new_tokens)

    penalty = penalties.index_select(0, made - 1)
    offered = ended[:, :beams] & state.searching[:, None]
    ending = torch.where(offered, values[:, :beams] / penalty, -torch.inf)
    # The sorts are stable, so that a tie falls the same way in any batch.
    pooled = torch.cat([state.finished_scores, ending], 1)
    order = pooled.argsort(dim=1, descending=True, stable=True)[:, :kept]
    state.finished_scores.copy_(pooled.gather(1, order))
    state.finished.copy_(_take(torch.cat([state.finished, tokens[:, :beams]], 1), order))
    lengths = torch.cat([state.finished_lengths, made.expand(sequences, beams)], 1)
    state.finished_lengths.copy_(lengths.gather(1, order))

    order = ended.int().argsort(dim=1, stable=True)[:, :beams]
    state.scores.copy_(values.masked_fill(ended, -torch.inf).gather(1, order))
    state.tokens.copy_(_take(tokens, order))
    state.latest.copy_(token.gather(1, order).flatten())
    if origins is not None and beams > 1:
        past = torch.arange(origins.shape[1], device=step.device) <= step
        origins.copy_(torch.where(past, origins[parents.gather(1, order).flatten()], origins))

    # A log-probability only falls, so the kindest penalty bounds what a beam can still score.
    hope = state.scores[:, 0] / (penalties[-1] if rules.hopes_for_length else penalty)
    worst = state.finished_scores[:, -1]
    state.searching.logical_and_(hope > worst)
    if rules.stops_when_full:
        state.searching.logical_and_(worst.isneginf())


def _take(tokens: Tensor, order: Tensor) -> Tensor:
    return tokens.gather(1, order[..., None].expand(-1, -1, tokens.shape[2]))
