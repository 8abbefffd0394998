"""Greedy and beam search, as one step of fixed shapes that never makes the host wait.

Each step takes a sentence's 2 x beams best continuations. Those that end in EOS among the first
`beams` join the finished list, and the best `beams` of the others go on. The step updates its state
in place, so on a GPU it is captured and replayed. The state has room for a few positions at first,
and doubles when they run out, so memory and time follow the sentences and not `max_new_tokens`.
"""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graphs.capture import CaptureError, Pool
from ..ops import routing
from ..ops.decoding import beam_topk

MAX_BEAMS = 2**16
MAX_NEW_TOKENS = 2**24  # lengths up to here are exact in float32
MAX_PENALTY = 1e35  # of length ** abs(length_penalty), which scores must survive in float32

_FIRST_POSITIONS = 16  # torch's attention pays for the unused ones too
_FIRST_POSITIONS_ON_GPU = 128  # our kernel does not, and each growth costs a capture
_STEPS_PER_CHECK = 4  # on a GPU, how often the host asks whether every sentence is done

_thread = threading.local()


class Options(NamedTuple):
    bos_id: int
    eos_id: int
    pad_id: int
    max_new_tokens: int
    beams: int
    length_penalty: float
    n_best: int

    def check(self, n_best: int | None) -> None:
        for name in ("bos_id", "eos_id", "max_new_tokens", "beams", "n_best"):
            if not hasattr(getattr(self, name), "__index__"):
                raise TypeError(f"{name} must be an integer, got {getattr(self, name)!r}")
        for name, most in (("max_new_tokens", MAX_NEW_TOKENS), ("beams", MAX_BEAMS)):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")
            if getattr(self, name) > most:
                raise ValueError(f"{name} must be at most {most:,}, got {getattr(self, name)}")
        if n_best is not None and not 1 <= n_best <= self.beams:
            raise ValueError(f"n_best must be between 1 and beams={self.beams}, got {n_best}")
        penalty = self.length_penalty
        if not hasattr(penalty, "__float__"):
            raise TypeError(f"length_penalty must be a number, got {penalty!r}")
        if not math.isfinite(penalty):
            raise ValueError(f"length_penalty must be finite, got {penalty}")
        if abs(penalty) * math.log(self.max_new_tokens) > math.log(MAX_PENALTY):
            raise ValueError(
                f"length_penalty={penalty} would overflow the scores: "
                f"max_new_tokens ** abs(length_penalty) must be at most {MAX_PENALTY}"
            )

    def check_vocabulary(self, words: int) -> None:
        for name in ("bos_id", "eos_id"):
            if not 0 <= getattr(self, name) < words:
                raise ValueError(f"{name} is {getattr(self, name)}, but there are {words} words")


class StepDecoder(Protocol):
    capturable: bool
    may_overrun: bool  # whether steps after the last one are harmless, as they are to our own code

    def reserve(self, positions: int) -> None:
        """Make room for so many positions in all, and keep those that are there."""

    def feed(self, tokens: Tensor, step: Tensor) -> None:
        """Take in position `step` of `tokens`, which start with BOS. It may be the user's code."""

    def logits(self) -> Tensor:
        """(rows, words) for what follows."""

    def reorder(self, parents: Tensor, step: Tensor) -> None:
        """Row r now continues what row `parents[r]` held through position `step`."""


class _Search:
    def __init__(self, decoder: StepDecoder, memory: Tensor, options: Options) -> None:
        self.decoder, self.options = decoder, options
        batch, beams, n_best = len(memory), options.beams, options.n_best
        ids = memory.new_zeros((), dtype=torch.int64)
        floats = memory.new_zeros((), dtype=torch.promote_types(memory.dtype, torch.float32))
        self.step = ids.new_zeros(1)
        self.tokens = ids.new_full((batch, beams, 1), options.bos_id)
        self.scores = floats.new_full((batch, beams), -torch.inf)
        self.scores[:, 0] = 0  # the beams start alike, so only one may branch
        self.finished = torch.full_like(self.tokens[:, :n_best], options.pad_id).contiguous()
        self.finished_scores = floats.new_full((batch, n_best), -torch.inf)
        self.finished_lengths = ids.new_zeros(batch, n_best)
        self.done = ids.new_zeros((), dtype=torch.bool)
        self.first_rows = torch.arange(batch, device=ids.device)[:, None] * beams
        self.last_penalty = floats.new_full((1,), options.max_new_tokens) ** options.length_penalty
        self.positions = 0

    def grow(self) -> None:
        """The state moves, so a graph of the step is void afterwards."""
        first = _FIRST_POSITIONS_ON_GPU if self.step.is_cuda else _FIRST_POSITIONS
        positions = min(2 * self.positions or first, int(self.options.max_new_tokens))
        added, self.positions = (0, positions - self.positions), positions
        self.tokens = F.pad(self.tokens, added, value=self.options.pad_id)
        self.finished = F.pad(self.finished, added, value=self.options.pad_id)
        lengths = torch.arange(1, positions + 1, device=self.step.device)
        self.penalties = lengths.to(self.scores.dtype) ** self.options.length_penalty
        self.decoder.reserve(positions)

    def feed(self) -> None:
        self.decoder.feed(self.tokens.flatten(0, 1), self.step)

    def advance(self) -> None:
        bos, eos, pad, limit, beams, length_penalty, n_best = self.options
        batch, step = len(self.scores), self.step
        logits = self.decoder.logits()
        words = logits.shape[1]
        self.options.check_vocabulary(words)
        banned = sorted(word for word in {bos, pad} - {eos} if 0 <= word < words)
        # Greedy search takes the best word and nothing else, also when that word is EOS.
        k = min(2 * beams, beams * words) if beams > 1 else 1
        scores, indices = beam_topk(logits, self.scores, k, banned)
        parents, word = indices // words + self.first_rows, indices % words
        tokens = self.tokens.flatten(0, 1)[parents].index_copy_(2, step + 1, word[..., None])
        ended = (word == eos) | (step == limit - 1)

        penalty = self.penalties.index_select(0, step)
        ending = torch.where(ended[:, :beams], scores[:, :beams] / penalty, -torch.inf)
        best, order = _best(torch.cat([self.finished_scores, ending], 1), n_best)
        self.finished_scores.copy_(best)
        self.finished.copy_(_take(torch.cat([self.finished, tokens[:, :beams]], 1), order))
        lengths = torch.cat([self.finished_lengths, (step + 1).expand(batch, beams)], 1)
        self.finished_lengths.copy_(lengths.gather(1, order))

        best, order = _best(scores.masked_fill(ended, -torch.inf), beams)
        self.scores.copy_(best)
        self.tokens.copy_(_take(tokens, order))
        self.decoder.reorder(parents.gather(1, order).flatten(), step)
        # A log-probability only falls, so the kindest penalty bounds what a beam can still score.
        bound = best[:, 0] / (self.last_penalty if length_penalty > 0 else penalty)
        self.done.copy_(~(bound > self.finished_scores[:, -1]).any())
        step += 1


def _best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Stable, so that a tie falls the same way in any batch."""
    values, order = scores.sort(dim=1, descending=True, stable=True)
    return values[:, :count], order[:, :count]


def _take(tokens: Tensor, order: Tensor) -> Tensor:
    return tokens.gather(1, order[..., None].expand(-1, -1, tokens.shape[2]))


def _as_graph(advance: Callable[[], None], device: torch.device) -> Callable[[], None]:
    # A step keeps nothing in its graph's memory, so a thread's searches on a stream share a pool.
    pools, stream = vars(_thread).setdefault("pools", {}), torch.cuda.current_stream(device)
    try:
        if stream not in pools:
            pools[stream] = Pool(device)
        graph = pools[stream].capture(advance)
    except CaptureError as error:
        pools.pop(stream, None)
        routing.note("search", "eager", f"its capture failed: {error}")
        return advance
    routing.note("search", "graph")
    return graph


def search(decoder: StepDecoder, memory: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Returns (batch, n_best, length) tokens and (batch, n_best) scores."""
    state = _Search(decoder, memory, options)
    if not len(memory):
        return state.finished[..., :0], state.finished_scores
    interval = _STEPS_PER_CHECK if memory.is_cuda and decoder.may_overrun else 1
    advance, grown_at = state.advance, 0
    for step in range(options.max_new_tokens):
        if step and step % interval == 0 and state.done:
            break
        if step == state.positions:
            # The step that follows is eager. It compiles the kernels and fills autocast's cache.
            state.grow()
            advance, grown_at = state.advance, step
        elif (
            step == grown_at + 1
            and memory.is_cuda
            and decoder.capturable
            and state.positions - grown_at > _STEPS_PER_CHECK
        ):
            advance = _as_graph(state.advance, memory.device)
        state.feed()
        advance()
    if state.finished_scores.isnan().any() or state.scores.isnan().any():
        raise FloatingPointError("the model's output holds NaN, so no search is possible")
    return state.finished[..., 1 : int(state.finished_lengths.max()) + 1], state.finished_scores
