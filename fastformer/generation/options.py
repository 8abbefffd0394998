"""The settings of a search, and their limits."""

import math
from typing import Literal, NamedTuple

from ..reference.search import Rules, Timestamps

MAX_BEAMS = 2**16
MAX_NEW_TOKENS = 2**24  # lengths up to here are exact in float32
MAX_PENALTY = 1e35  # of length ** abs(length_penalty), which scores must survive in float32


def check_integer(name: str, value: int, least: int | None = None, most: int | None = None) -> None:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value}")


def _check_number(name: str, value: float, positive: bool = True) -> None:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    if positive and value <= 0:
        raise ValueError(f"{name} must be above 0, got {value}")


class Sampling(NamedTuple):
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def check(self) -> None:
        _check_number("temperature", self.temperature)
        _check_number("top_p", self.top_p)
        if self.top_p > 1:
            raise ValueError(f"top_p must be at most 1, got {self.top_p}")
        if self.top_k is not None:
            check_integer("top_k", self.top_k, 1)


class Options(NamedTuple):
    """Plain data, so that it can be the key of a graph."""

    eos_ids: tuple[int, ...]
    pad_id: int
    max_new_tokens: int
    beams: int = 1
    length_penalty: float = 1.0
    n_best: int = 1
    early_stopping: bool | Literal["never"] = "never"
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    banned: tuple[int, ...] = ()
    banned_first: tuple[int, ...] = ()  # as the first new token
    forced_first: int = -1  # if not negative, the token that is forced first
    forced_last: int = -1  # and the one that is forced at `max_new_tokens`
    renormalize: bool = False  # whether what the rules leave is made a distribution again
    sampling: Sampling | None = None
    prompt_length: int = 1  # how many tokens each sequence starts with
    timestamps: Timestamps | None = None  # these rules follow all others
    # Whether to note the rows that each sequence ran in, as `Trace` does. Finished ones then run
    # on, as in transformers.
    traces_rows: bool = False
    traces_scores: bool = False  # and each token's log-probability among those that were allowed

    def check(self) -> None:
        check_integer("max_new_tokens", self.max_new_tokens, 1, MAX_NEW_TOKENS)
        check_integer("beams", self.beams, 1, MAX_BEAMS)
        check_integer("n_best", self.n_best)
        if not 1 <= self.n_best <= self.beams:
            raise ValueError(f"n_best must be between 1 and beams={self.beams}, got {self.n_best}")
        check_integer("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens)
        check_integer("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, MAX_NEW_TOKENS)
        _check_number("repetition_penalty", self.repetition_penalty)
        _check_number("length_penalty", penalty := self.length_penalty, positive=False)
        if abs(penalty) * math.log(self.max_new_tokens) > math.log(MAX_PENALTY):
            raise ValueError(
                f"length_penalty={penalty} would overflow the scores: "
                f"max_new_tokens ** abs(length_penalty) must be at most {MAX_PENALTY}"
            )
        if not (isinstance(self.early_stopping, bool) or self.early_stopping == "never"):
            got = repr(self.early_stopping)
            raise ValueError(f"early_stopping must be True, False or 'never', got {got}")
        if self.sampling is not None:
            self.sampling.check()
            if self.beams > 1:
                raise ValueError(f"do_sample=True needs beams=1, got {self.beams}")

    def rules(self) -> Rules:
        return Rules(
            self.prompt_length,
            int(self.max_new_tokens),
            int(self.min_new_tokens),
            int(self.no_repeat_ngram_size),
            float(self.repetition_penalty),
            self.forced_first,
            self.forced_last,
            stops_when_full=self.early_stopping is True,
            hopes_for_length=self.early_stopping == "never" and bool(self.length_penalty > 0),
        )

    def draws(self) -> bool:
        """Whether chance picks the tokens. Sampling from the best one alone is greedy search."""
        return self.sampling is not None and self.sampling.top_k != 1

    def only_bans(self) -> bool:
        """Whether the rules only ban, by the tokens' flags and by their timestamps."""
        return (
            not (self.no_repeat_ngram_size or self.renormalize or self.draws())
            and self.repetition_penalty == 1
            and self.forced_first == self.forced_last == -1
        )

    def selection_applies_the_rules(self) -> bool:
        """Whether they only ban two tokens at most, which top-k does as it reads the logits."""
        others = self.banned_first or self.min_new_tokens or self.timestamps or self.traces_scores
        return self.only_bans() and len(self.banned) <= 2 and not others
