"""A search step's rules, Whisper's rules for timestamps and the bookkeeping, in a kernel each.

`reference.search` says what they compute, in some 40 to 50 small ops each. All read the step from
the device, so that one CUDA graph serves all steps, and touch only the positions up to it.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..reference import search as reference
from ..reference.search import Beams, RuledLogits, Rules, Timestamps
from .launching import Launch
from .softmax import absorb, combine, start_softmax

_BANNED = tl.constexpr(reference.BANNED)
_BANNED_FIRST = tl.constexpr(reference.BANNED_FIRST)
_ENDS = tl.constexpr(reference.ENDS)
_NEVER = tl.constexpr(float("-inf"))
_LENGTHS = ["width", "prompt", "max_new_tokens"]


@triton.jit
def _log_total(Logits, vocab_size, BLOCK: tl.constexpr):
    """A row's maximum, and the log of the sum of its exponentials once that is subtracted."""
    state = start_softmax(BLOCK)
    for start in range(0, vocab_size, BLOCK):
        columns = (
            start + tl.arange(0, BLOCK // 8)[:, None] + tl.arange(0, 8)[None, :] * (BLOCK // 8)
        )
        x = tl.load(Logits + columns, mask=columns < vocab_size, other=_NEVER).to(tl.float32)
        state = absorb(state, x)
    maximum, total = combine(state)
    return maximum, tl.log(total)


# Told that the logits or the flags are aligned, Triton would give a thread eight neighbours. The
# scores' rows are not, so each store would then touch eight times the sectors.
@triton.jit(
    do_not_specialize=[
        *_LENGTHS, "stride", "beams", "prefix_length", "min_new_tokens", "ngram",
        "forced_first", "forced_last",
    ],
    do_not_specialize_on_alignment=["Flags"],
)  # fmt: skip
def search_score_tokens(
    Scores, Normalizers, Logits, Tokens, Step, Flags, Prefix, vocab_size, stride, width, beams,
    prefix_length, prompt, max_new_tokens, min_new_tokens, ngram, penalty,
    forced_first, forced_last, BLOCK: tl.constexpr, HISTORY: tl.constexpr,
):  # fmt: skip
    """One program writes a whole row, and then corrects the few tokens that its past concerns.

    Given `Normalizers`, it stores there what it would otherwise subtract from the logits.
    """
    row = tl.program_id(0).to(tl.int64)
    Scores, Logits, Tokens = Scores + row * vocab_size, Logits + row * stride, Tokens + row * width
    step = tl.load(Step).to(tl.int32)
    made = step + 1 - prompt
    maximum, log_total = _log_total(Logits, vocab_size, BLOCK)
    if Prefix is not None:
        cell = Prefix + row // beams * prefix_length + made
        forced = tl.load(cell, mask=made < prefix_length, other=-1).to(tl.int32)
    else:
        forced = tl.where(made == 0, forced_first, -1)
        forced = tl.where((made == max_new_tokens - 1) & (forced_last >= 0), forced_last, forced)
    barred = _BANNED + tl.where(made == 0, _BANNED_FIRST, 0)
    barred += tl.where(made < min_new_tokens, _ENDS, 0)
    if Normalizers is not None:
        costs = (forced < 0) | (Prefix is not None)  # a token that the rules force is free
        tl.store(Normalizers + 2 * row, tl.where(costs, maximum, 0.0))
        tl.store(Normalizers + 2 * row + 1, tl.where(costs, log_total, 0.0))
        maximum, log_total = 0.0, 0.0

    for start in range(0, vocab_size, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < vocab_size
        plain = tl.load(Logits + columns, mask=inside).to(tl.float32) - maximum - log_total
        scores = plain + tl.where(tl.load(Flags + columns, mask=inside) & barred != 0, _NEVER, 0.0)
        only = tl.where(columns == forced, plain if Prefix is not None else 0.0, _NEVER)
        tl.store(Scores + columns, tl.where(forced < 0, scores, only), mask=inside)
    if forced >= 0:
        return

    penalty = tl.cast(penalty, tl.float32)
    if penalty != 1.0:
        tl.debug_barrier()
        for start in range(0, step + 1, HISTORY):
            # Each write starts from the logits, so a token that came twice is penalised once.
            positions = start + tl.arange(0, HISTORY)
            token = tl.load(Tokens + tl.minimum(positions, step))
            raw = tl.load(Logits + token).to(tl.float32)
            raw = tl.where(beams == 1, raw, raw - maximum - log_total)
            after = tl.where(raw < 0, raw * penalty, tl.div_rn(raw, penalty))
            after = tl.where(beams == 1, after - maximum - log_total, after)
            tl.store(Scores + token, after, mask=tl.load(Flags + token) & barred == 0)
    if ngram > 0:
        tl.debug_barrier()
        for start in range(ngram - 1, step + 1, HISTORY):
            positions = start + tl.arange(0, HISTORY)
            repeats = positions <= step
            for back in range(1, ngram):
                earlier = tl.load(Tokens + positions - back, mask=repeats)
                repeats &= earlier == tl.load(Tokens + step + 1 - back)
            tl.store(Scores + tl.load(Tokens + positions, mask=repeats), _NEVER, mask=repeats)


@triton.jit
def _largest(Scores, begin, end, BLOCK: tl.constexpr):
    most = tl.full((BLOCK,), _NEVER, tl.float32)
    for start in range(begin, end, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        most = tl.maximum(most, tl.load(Scores + columns, mask=columns < end, other=_NEVER))
    return tl.max(most)


@triton.jit
def _ban(Scores, begin, end, BLOCK: tl.constexpr):
    for start in range(begin, end, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        tl.store(Scores + columns, _NEVER, mask=columns < end)


@triton.jit(
    do_not_specialize=["vocab_size", "width", "prompt", "first", "text_end", "last_initial"]
)
def search_timestamps(
    Scores, Tokens, Step, vocab_size, width, prompt, first, text_end, last_initial,
    BY_TOTAL: tl.constexpr, BLOCK: tl.constexpr, HISTORY: tl.constexpr,
):  # fmt: skip
    """One program per row. What stays allowed is a run of times, and a run of other tokens."""
    row, step = tl.program_id(0).to(tl.int64), tl.load(Step).to(tl.int32)
    Scores, Tokens, made = Scores + row * vocab_size, Tokens + row * width, step + 1 - prompt
    seen = tl.full((HISTORY,), -1, tl.int32)
    for start in range(prompt, step + 1, HISTORY):
        positions = start + tl.arange(0, HISTORY)
        tokens = tl.load(Tokens + positions, mask=positions <= step, other=-1)
        seen = tl.maximum(seen, tokens.to(tl.int32))
    after_time = tl.load(Tokens + step, mask=made >= 1, other=-1) >= first
    after_text = tl.load(Tokens + step - 1, mask=made >= 2, other=first) < first
    closed = after_time & after_text
    earliest = tl.maximum(tl.max(seen) + tl.where(closed, 0, 1), first)
    earliest = tl.where(after_time & ~after_text, vocab_size, earliest)
    end = tl.where(made == 0, tl.minimum(last_initial + 1, vocab_size), vocab_size)
    others = tl.where(made == 0, first - 1, tl.where(closed, text_end, 0))
    if BY_TOTAL:
        likeliest = _largest(Scores, earliest, end, BLOCK)
        exps = tl.zeros((BLOCK,), tl.float32)
        for start in range(earliest, end, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            exps += tl.exp(tl.load(Scores + columns, columns < end, other=_NEVER) - likeliest)
        # With no time left the total is NaN, which is not the likelier.
        total = likeliest + tl.log(tl.sum(exps))
        others = tl.where(total > _largest(Scores, others, first - 1, BLOCK), first - 1, others)
        tl.debug_barrier()
    _ban(Scores, 0, others, BLOCK)
    _ban(Scores, first - 1, earliest, BLOCK)
    _ban(Scores, end, vocab_size, BLOCK)


@triton.jit
def _pick(chosen, values):
    """For each row of `chosen`, the one value that it marks, or zero."""
    return tl.sum(tl.where(chosen, values[None, :], 0), 1)


@triton.jit
def _nan_first(scores):
    return tl.where(scores != scores, float("inf"), scores)


@triton.jit(do_not_specialize=[*_LENGTHS, "vocab_size", "candidates", "beams", "kept", "longest"])
def search_advance(
    Step, Latest, Tokens, Scores, Finished, FinishedScores, FinishedLengths, Searching,
    Values, Indices, Origins, Flags, Penalties, vocab_size, candidates, beams, kept, width,
    longest, prompt, max_new_tokens, STOPS_WHEN_FULL: tl.constexpr, HOPES_FOR_LENGTH: tl.constexpr,
    CANDIDATES: tl.constexpr, BEAMS: tl.constexpr, POSITIONS: tl.constexpr,
):  # fmt: skip
    """One program per sequence. The candidates come sorted, so a running count places each."""
    sequence, step = tl.program_id(0).to(tl.int64), tl.load(Step).to(tl.int32)
    made = step + 2 - prompt
    ranks, slots = tl.arange(0, CANDIDATES), tl.arange(0, BEAMS)
    real, is_beam, is_kept = ranks < candidates, slots < beams, slots < kept
    values = tl.load(Values + sequence * candidates + ranks, mask=real, other=_NEVER)
    indices = tl.load(Indices + sequence * candidates + ranks, mask=real, other=0).to(tl.int32)
    parents, token = indices // vocab_size, indices % vocab_size
    ended = real & ((tl.load(Flags + token) & _ENDS != 0) | (made >= max_new_tokens))
    going = (real & ~ended).to(tl.int32)

    places = tl.where(ended, tl.sum(going) + tl.cumsum(ended.to(tl.int32)), tl.cumsum(going)) - 1
    runs_on = (places[None, :] == slots[:, None]) & real[None, :]
    scores = _pick(runs_on, tl.where(ended, _NEVER, values))
    next_rows, next_token = sequence * beams + _pick(runs_on, parents), _pick(runs_on, token)

    searching, penalty = tl.load(Searching + sequence) != 0, tl.load(Penalties + made - 1)
    ending = tl.where(ended & (ranks < beams) & searching, tl.div_rn(values, penalty), _NEVER)
    kept_slots = sequence * kept + slots
    old_scores = tl.load(FinishedScores + kept_slots, mask=is_kept, other=_NEVER)
    old_lengths = tl.load(FinishedLengths + kept_slots, mask=is_kept, other=0)
    offered = ending != _NEVER
    beats = (_nan_first(ending)[None, :] > _nan_first(old_scores)[:, None]).to(tl.int32)
    stays = (slots + tl.sum(beats, 1))[None, :] == slots[:, None]
    places = tl.sum(1 - beats, 0) + tl.cumsum(offered.to(tl.int32)) - 1
    joins = (places[None, :] == slots[:, None]) & offered[None, :]
    is_new = tl.sum(joins.to(tl.int32), 1) > 0
    finished_scores = tl.where(is_new, _pick(joins, ending), _pick(stays, old_scores))
    finished_lengths = tl.where(is_new, made, _pick(stays, old_lengths))
    ended_rows, ended_token = sequence * beams + _pick(joins, parents), _pick(joins, token)
    old_rows = sequence * kept + _pick(stays, slots)
    changes = is_kept & (tl.sum((is_new & is_kept).to(tl.int32)) > 0)

    rows = sequence * beams + slots
    for start in range(0, step + 2, POSITIONS):
        positions = start + tl.arange(0, POSITIONS)[None, :]
        past, present = positions <= step, positions <= step + 1
        running = is_beam[:, None] & past
        tokens = tl.load(Tokens + next_rows[:, None] * width + positions, mask=running)
        fresh = tl.load(Tokens + ended_rows[:, None] * width + positions, changes[:, None] & past)
        old = tl.load(Finished + old_rows[:, None] * width + positions, changes[:, None] & present)
        if Origins is not None:
            origins = tl.load(Origins + next_rows[:, None] * (width - 1) + positions, mask=running)
        tl.debug_barrier()  # the rows are permuted in place
        tokens = tl.where(past, tokens, next_token[:, None])
        tl.store(Tokens + rows[:, None] * width + positions, tokens, is_beam[:, None] & present)
        old = tl.where(is_new[:, None], tl.where(past, fresh, ended_token[:, None]), old)
        tl.store(
            Finished + kept_slots[:, None] * width + positions, old, changes[:, None] & present
        )
        if Origins is not None:
            tl.store(Origins + rows[:, None] * (width - 1) + positions, origins, mask=running)

    tl.store(Latest + rows, next_token, mask=is_beam)
    tl.store(Scores + rows, scores, mask=is_beam)
    tl.store(FinishedScores + kept_slots, finished_scores, mask=is_kept)
    tl.store(FinishedLengths + kept_slots, finished_lengths, mask=is_kept)
    if HOPES_FOR_LENGTH:
        penalty = tl.load(Penalties + longest)
    worst = tl.sum(tl.where(slots == kept - 1, finished_scores, 0.0))
    searching &= tl.div_rn(tl.sum(tl.where(slots == 0, scores, 0.0)), penalty) > worst
    if STOPS_WHEN_FULL:
        searching &= worst == _NEVER
    tl.store(Searching + sequence, searching)


def score_tokens(
    logits: Tensor,
    state: Beams,
    flags: Tensor,
    prefix: Tensor | None,
    rules: Rules,
    normalizers: Tensor | None = None,
) -> Tensor:
    (rows, vocab_size), (_, beams, width) = logits.shape, state.tokens.shape
    scores = state.scores.new_empty(rows, vocab_size)
    sizes = (vocab_size, logits.stride(0), width, beams, 0 if prefix is None else prefix.shape[1])
    settings = (
        rules.prompt_length, rules.max_new_tokens, rules.min_new_tokens, rules.ngram,
        float(rules.repetition_penalty), rules.forced_first, rules.forced_last,
    )  # fmt: skip
    launch = Launch(search_score_tokens, (rows, 1), *sizes, *settings, 4096, 512, warps=16)
    launch(scores, normalizers, logits, state.tokens, state.step, flags, prefix)
    return scores


def rule_logits(
    logits: Tensor, state: Beams, flags: Tensor, prefix: Tensor | None, rules: Rules
) -> RuledLogits:
    normalizers = state.scores.new_empty(len(logits), 2)
    return RuledLogits(score_tokens(logits, state, flags, prefix, rules, normalizers), normalizers)


def rule_timestamps(scores: Tensor, state: Beams, prompt_length: int, rules: Timestamps) -> None:
    (rows, vocab_size), width = scores.shape, state.tokens.shape[2]
    sizes = (vocab_size, width, prompt_length)
    launch = Launch(search_timestamps, (rows, 1), *sizes, *rules, 4096, 512, warps=16)
    launch(scores, state.tokens, state.step)


def advance(
    state: Beams, values: Tensor, indices: Tensor, origins: Tensor | None,
    flags: Tensor, penalties: Tensor, rules: Rules,
) -> None:  # fmt: skip
    (sequences, beams, width), candidates = state.tokens.shape, values.shape[1]
    # Few shapes, since each is a compilation.
    slots = max(8, triton.next_power_of_2(beams))
    ranks = max(2 * slots, triton.next_power_of_2(candidates))
    launch = Launch(
        search_advance, (sequences, 1), len(flags), candidates, beams, state.finished.shape[1],
        width, len(penalties) - 1, rules.prompt_length, rules.max_new_tokens,
        rules.stops_when_full, rules.hopes_for_length, ranks, slots, 512 // slots,
        warps=4 if slots <= 32 else 16, stages=1,
    )  # fmt: skip
    launch(*state, values, indices, origins, flags, penalties)
