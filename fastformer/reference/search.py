"""What a search does between the model's logits and its next step. Nothing is read on the host."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BANNED, BANNED_FIRST, ENDS = 1, 2, 4  # the bits of a word's flags


class Rules(NamedTuple):
    """A search's settings, in the form that a step needs."""

    prompt_length: int  # how many tokens were given
    max_new_tokens: int
    min_new_tokens: int = 0
    ngram: int = 0  # no run of so many tokens comes twice
    repetition_penalty: float = 1.0
    first_word: int = -1  # if not negative, this is the first new token and costs nothing
    last_word: int = -1  # and this is the one at `max_new_tokens`
    stops_when_full: bool = False  # a sequence is done once its finished list is
    hopes_for_length: bool = False  # a running beam is judged as if it reached `max_new_tokens`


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


def score_words(
    logits: Tensor, state: Beams, flags: Tensor, prefix: Tensor | None, rules: Rules
) -> Tensor:
    """(rows, words) log-probabilities, after the rules. In `prefix`, -1 forces no word.

    As in transformers, repetition is penalised in the logits for one beam, and else afterwards.
    """
    words, step, beams = logits.shape[1], state.step, state.scores.shape[1]
    plain = logits.log_softmax(-1, dtype=state.scores.dtype)
    tokens, made = state.tokens.flatten(0, 1), step + 1 - rules.prompt_length
    positions = torch.arange(tokens.shape[1], device=step.device)
    scores = F.pad(plain, (0, 1))  # the spare column takes the writes that must not count
    if rules.repetition_penalty != 1:
        seen = torch.where(positions <= step, tokens, tokens[:, :1])
        before = plain.gather(1, seen)
        raw = logits.gather(1, seen).to(plain.dtype) if beams == 1 else before
        after = torch.where(raw < 0, raw * rules.repetition_penalty, raw / rules.repetition_penalty)
        shifted = torch.where(raw.isinf(), before, after - raw + before)
        scores.scatter_(1, seen, shifted if beams == 1 else after)
    if 0 < rules.ngram <= tokens.shape[1]:
        runs, size = tokens.unfold(1, rules.ngram, 1), rules.ngram - 1
        tail = tokens[:, (step + 1 - size + positions[:size]).clamp(min=0)]
        repeats = (runs[..., :-1] == tail[:, None]).all(2) & (positions[size:] <= step)
        scores.scatter_(1, torch.where(repeats, runs[..., -1], words), -torch.inf)
    barred = BANNED + BANNED_FIRST * (made == 0) + ENDS * (made < rules.min_new_tokens)
    zero = scores.new_zeros(())  # between two Python numbers, `where` gives the default dtype
    scores = scores[:, :words] + torch.where(flags & barred != 0, -torch.inf, zero)
    if prefix is None and max(rules.first_word, rules.last_word) < 0:
        return scores
    forced = torch.where(made == 0, rules.first_word, -1)
    if rules.last_word >= 0:
        forced = torch.where(made == rules.max_new_tokens - 1, rules.last_word, forced)
    if prefix is not None:
        forced = F.pad(prefix, (0, 1), value=-1)[:, made.clamp(max=prefix.shape[1])]
        forced = forced.repeat_interleave(beams, 0)
    chosen = torch.arange(words, device=step.device) == forced
    only = torch.where(chosen, plain if prefix is not None else zero, -torch.inf)
    return torch.where(forced < 0, scores, only)


def advance(
    state: Beams, values: Tensor, indices: Tensor, origins: Tensor | None,
    flags: Tensor, penalties: Tensor, rules: Rules,
) -> None:  # fmt: skip
    """Take in each sequence's best continuations, given best first as `beam * words + word`.

    Those that end among the first `beams` are offered to the finished list, and the best `beams` of
    the others go on. `penalties[n]` is that of n + 1 new tokens, and the last is that of the limit.
    """
    (sequences, beams), step, kept = state.scores.shape, state.step, state.finished.shape[1]
    made = step + 2 - rules.prompt_length
    first_rows = torch.arange(sequences, device=step.device)[:, None] * beams
    parents, word = indices // len(flags) + first_rows, indices % len(flags)
    tokens = state.tokens.flatten(0, 1)[parents].index_copy_(2, step + 1, word[..., None])
    ended = (flags[word] & ENDS != 0) | (made >= rules.max_new_tokens)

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
    state.latest.copy_(word.gather(1, order).flatten())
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
