"""Greedy search, beam search and sampling, as one step of fixed shapes that never waits.

The step updates its state in place, so on a GPU it is captured and replayed. The state has room for
a few positions at first, and doubles when they run out, so memory and time follow the sequences and
not `max_new_tokens`. On the CPU, where shapes are free to change, sequences leave as they finish.
"""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..native.shortlist import Candidates, most_candidates, shortlist
from ..ops import search as ops
from ..ops.decoding import beam_topk
from ..ops.host import upload
from ..reference.search import BANNED, BANNED_FIRST, ENDS, Beams
from .options import Options
from .replayed import Replayed, StepGraphs
from .sampling import draw
from .trace import Trace

_FIRST_POSITIONS = 16  # torch's attention pays for the unused ones too
_FIRST_POSITIONS_ON_GPU = 128  # our kernel does not, and each growth costs a capture
_STEPS_PER_CHECK = 4  # on a GPU, how often the host asks whether every sequence is done


class StepDecoder(Protocol):
    known: bool  # whether none of it is the user's code, which may count rows or steps

    def reserve(self, positions: int) -> Tensor | None:
        """Make room for so many in all. Returns any table of origins, which the search permutes."""

    def feed(self, so_far: Tensor, step: Tensor) -> None:
        """The part of a step that no graph may hold. `so_far` ends at position `step`."""

    def logits(self, latest: Tensor, step: Tensor) -> Tensor:
        """(rows, vocab_size) for what follows."""

    def select(self, sequences: Tensor) -> Tensor | None:
        """Go on with these alone, if the decoder is `known`. Returns what `reserve` does."""


class Found(NamedTuple):
    tokens: Tensor  # (sequences, n_best, length), from the prompt on
    scores: Tensor  # (sequences, n_best); NaN if the model gave any


def room_for(needed: int, present: int, device: torch.device) -> int:
    positions = 2 * present or (
        _FIRST_POSITIONS_ON_GPU if device.type == "cuda" else _FIRST_POSITIONS
    )
    while positions < needed:
        positions *= 2
    return positions


def with_filler(ids: Tensor, rows: int) -> Tensor:
    """The first row is repeated, since its ids are sure to be valid."""
    return ids if len(ids) == rows else torch.cat([ids, ids[:1].expand(rows - len(ids), -1)])


class Search:
    """On a GPU it can be run again with the same graph, on as many sequences or fewer."""

    def __init__(
        self,
        decoder: StepDecoder,
        options: Options,
        memory: Tensor,
        graphs: StepGraphs | None = None,
        is_native: bool = False,
    ) -> None:
        self.decoder, self.options, self.rules = decoder, options, options.rules()
        self.is_native = is_native  # whether the decoder's step runs on the native CPU engine
        batch, beams = len(memory), int(options.beams)
        # The exact bound needs only the best. Transformers' two rules go by a full list.
        kept = options.n_best if options.early_stopping == "never" else beams
        ids = memory.new_zeros((), dtype=torch.int64)
        floats = memory.new_zeros((), dtype=torch.promote_types(memory.dtype, torch.float32))
        self.state = Beams(
            step=ids.new_zeros(1),
            latest=ids.new_zeros(batch * beams),
            tokens=ids.new_zeros(batch, beams, 1),
            scores=floats.new_zeros(batch, beams),
            finished=ids.new_zeros(batch, kept, 1),
            finished_scores=floats.new_zeros(batch, kept),
            finished_lengths=ids.new_zeros(batch, kept),
            searching=ids.new_zeros(batch, dtype=torch.bool),
        )
        self.device, self.positions = memory.device, 0
        self.most_positions = options.prompt_length - 1 + int(options.max_new_tokens)
        self.replayed = Replayed(graphs)
        self.uniform = floats.new_zeros(batch, 1)
        self.flags: Tensor | None = None  # of each token, once the logits show how many there are
        self.prefix: Tensor | None = None  # the new tokens that are forced
        traces = options.traces_rows or options.traces_scores
        self.trace = Trace(options, batch, self.device) if traces else None

    def _grow(self, needed: int) -> None:
        options, state = self.options, self.state
        positions = min(room_for(needed, self.positions, self.device), self.most_positions)
        added, self.positions = (0, positions - self.positions), positions
        tokens, finished = (
            F.pad(x, added, value=options.pad_id) for x in (state.tokens, state.finished)
        )
        self.state = state._replace(tokens=tokens, finished=finished)
        lengths = torch.arange(1, positions + 2, device=self.device).to(state.scores.dtype)
        lengths[-1:].fill_(options.max_new_tokens)
        self.penalties = lengths**options.length_penalty
        self.origins = self.decoder.reserve(positions)
        self.replayed.forget()

    def reserve(self, positions: int) -> None:
        if min(positions, self.most_positions) > self.positions:
            self._grow(positions)

    def _start(self, prompt: Tensor, sequences: int) -> None:
        """Rows beyond so many `sequences` are filler, and count as finished."""
        length = prompt.shape[1]
        self.reserve(length)
        state = self.state
        state.step.fill_(length - 1)
        state.latest.view_as(state.scores).copy_(prompt[:, -1:])
        state.tokens.fill_(self.options.pad_id)[..., :length] = prompt[:, None]
        # The beams start alike, so only one may branch.
        state.scores.fill_(-torch.inf)[:, 0].zero_()
        state.finished.fill_(self.options.pad_id)
        state.finished_scores.fill_(-torch.inf)
        state.finished_lengths.zero_()
        state.searching.fill_(True)
        if sequences < len(prompt):
            state.searching[sequences:].fill_(False)

    def _token_flags(self, vocab_size: int) -> Tensor:
        options, flags = self.options, torch.zeros(vocab_size, dtype=torch.uint8, device="cpu")
        for token in options.eos_ids:
            if not 0 <= token < vocab_size:
                raise ValueError(f"eos_id is {token}, but there are {vocab_size} words")
        kinds = (options.banned, options.banned_first, options.eos_ids)
        for flag, chosen in zip((BANNED, BANNED_FIRST, ENDS), kinds):
            flags[[token for token in chosen if 0 <= token < vocab_size]] |= flag
        return upload(flags, self.device)

    def _shortlist(self, logits: Tensor, flags: Tensor, k: int) -> Candidates:
        """On the native engine. A dozen of torch's ops would each pass over the vocabulary."""
        options, state = self.options, self.state
        new = state.tokens.flatten(0, 1)[:, options.prompt_length : int(state.step) + 1]
        made = new.shape[1]
        barred = BANNED + BANNED_FIRST * (made == 0) + ENDS * (made < options.min_new_tokens)
        rules = (flags, barred, new, options.timestamps)
        return shortlist(logits, state.scores, k, *rules, with_logprobs=options.traces_scores)

    def _candidates(self, logits: Tensor, flags: Tensor) -> Candidates:
        options, state, vocab_size = self.options, self.state, logits.shape[1]
        # So many that a beam's worth is left if each beam ends in every way. Greedy search takes
        # the best token and nothing else, also when that token is EOS.
        beams = state.scores.shape[1]
        k = beams * min(1 + max(len(options.eos_ids), 1), vocab_size) if beams > 1 else 1
        is_plain = options.only_bans() and self.prefix is None
        if is_plain and self.is_native and logits.dtype is torch.float32 and k <= most_candidates():
            return self._shortlist(logits, flags, k)
        if is_plain and options.selection_applies_the_rules():
            banned = [token for token in options.banned if 0 <= token < vocab_size]
            return Candidates(*beam_topk(logits, state.scores, k, banned))
        greedy = beams == 1 and not options.draws()
        if greedy:
            scores, normalizers = ops.rule_logits(logits, state, flags, self.prefix, self.rules)
        else:
            scores = ops.score_tokens(logits, state, flags, self.prefix, self.rules)
        if options.timestamps is not None:
            ops.rule_timestamps(scores, state, options.prompt_length, options.timestamps)
        if greedy:
            given = None if options.renormalize else normalizers
            values, indices = beam_topk(scores, state.scores, k, [], normalizers=given)
        elif options.sampling is None:
            values, indices = beam_topk(scores, state.scores, k, [], options.renormalize)
        else:
            indices = draw(scores, self.uniform, options.sampling)
            values = state.scores + scores.gather(1, indices)
        if not options.traces_scores:
            return Candidates(values, indices)
        logprobs = scores.log_softmax(1).view(len(indices), -1).gather(1, indices)
        return Candidates(values, indices, logprobs.float())

    def choose(self, logits: Tensor) -> None:
        if self.flags is None:
            self.flags = self._token_flags(logits.shape[1])
        options, state = self.options, self.state
        values, indices, _ = candidates = self._candidates(logits, self.flags)
        if self.trace is not None:
            self.trace.note(state.step, candidates, logits.shape[1])
        finished = ~state.searching if options.traces_rows and options.beams == 1 else None
        ops.advance(state, values, indices, self.origins, self.flags, self.penalties, self.rules)
        if finished is not None:  # the loop of transformers feeds such a row its padding
            state.latest.masked_fill_(finished, max(options.pad_id, 0))

    def advance(self) -> None:
        self.choose(self.decoder.logits(self.state.latest, self.state.step))

    def _part(self, sequences: Tensor | slice) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens, scores and lengths that some sequences have found."""
        state, best = self.state, slice(self.options.n_best)
        failed = state.scores.isnan().any(1) | state.finished_scores.isnan().any(1)
        scores = state.finished_scores.masked_fill(failed[:, None], torch.nan)
        found = (state.finished, scores, state.finished_lengths)
        return found[0][sequences, best], found[1][sequences, best], found[2][sequences, best]

    def _keep(self, sequences: Tensor) -> None:
        step, latest, *others = self.state
        latest = latest.view_as(self.state.scores)[sequences].flatten()
        self.state = Beams(step, latest, *(tensor[sequences] for tensor in others))
        self.uniform = self.uniform[sequences]
        self.prefix = None if self.prefix is None else self.prefix[sequences]
        self.origins = self.decoder.select(sequences)
        if self.trace is not None:
            self.trace.keep(sequences)

    def run(
        self,
        prompt: Tensor,
        prefix: Tensor | None = None,
        generator: torch.Generator | None = None,
        prefills: bool = False,
    ) -> Found:
        """A prompt of several tokens, or `prefills=True`, needs a decoder with `prefill`."""
        options, decoder, self.prefix = self.options, self.decoder, prefix
        sequences, prompt = len(prompt), with_filler(prompt, len(self.uniform))
        self._start(prompt, sequences)
        on_cpu, present = self.device.type == "cpu", torch.arange(sequences, device="cpu")
        interval = _STEPS_PER_CHECK if self.device.type == "cuda" and decoder.known else 1
        parts, places, drops = [], [], on_cpu and decoder.known and not options.traces_rows
        for made in range(options.max_new_tokens if len(prompt) else 0):
            if made and made % interval == 0:
                if not (searching := self.state.searching.to("cpu")).any():
                    break
                if drops and not searching.all():
                    parts.append(self._part(~searching))
                    places.append(present[~searching])
                    present = present[searching]
                    self._keep(searching.nonzero()[:, 0])
            if (length := options.prompt_length + made) > self.positions:
                self._grow(length)
            if options.sampling is not None:
                # For all sequences, so that none depends on when the others finish.
                device = self.device if generator is None else generator.device
                drawn = torch.rand(sequences, 1, generator=generator, device=device)
                drawn = drawn[present] if on_cpu else upload(drawn, self.device)
                self.uniform[: len(drawn)].copy_(drawn)
            if made == 0 and (prefills or length > 1):
                self.choose(decoder.prefill(prompt))  # type: ignore[attr-defined]
                continue
            decoder.feed(self.state.tokens.flatten(0, 1)[:, :length], self.state.step)
            self.replayed(self.advance, self.positions - length + 2 > _STEPS_PER_CHECK)
        return self._gathered([*parts, self._part(slice(sequences))], [*places, present])

    def _gathered(self, parts: list[tuple[Tensor, Tensor, Tensor]], places: list[Tensor]) -> Found:
        tokens, scores, lengths = zip(*parts)
        width = self.options.prompt_length + (
            int(torch.cat(lengths).max()) if len(places[-1]) else 0
        )
        fitted = [F.pad(x, (0, width - x.shape[2]), value=self.options.pad_id) for x in tokens]
        order = torch.cat(places).argsort() if len(parts) > 1 else slice(None)
        return Found(torch.cat(fitted)[order], torch.cat(scores)[order])
