"""The way that each sequence took through a search: its rows, and its tokens' log-probabilities.

A step only notes its candidates, which a graph can do. The host follows them once, at the end.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..native.shortlist import Candidates
from ..ops.host import download
from .options import Options


class Path(NamedTuple):
    """Both are (sequences, new tokens), and on the CPU."""

    rows: Tensor  # the row whose logits gave the token. As `beam_indices`, -1 after a beam's end.
    scores: Tensor  # its log-probability among the tokens that were allowed, or 0 if not traced


class Trace:
    def __init__(self, options: Options, sequences: int, device: torch.device) -> None:
        self.options, self.sequences, self.vocab_size = options, sequences, 0
        self.present = torch.arange(sequences, device=device)
        # Both are (new tokens, sequences, candidates). They are made in the first step.
        self.indices: Tensor | None = None
        self.scores: Tensor | None = None

    def keep(self, sequences: Tensor) -> None:
        self.present = self.present[sequences]

    def note(self, step: Tensor, candidates: Candidates, vocab_size: int) -> None:
        _, indices, logprobs = candidates
        if self.indices is None or self.scores is None:
            shape = (self.options.max_new_tokens, self.sequences, indices.shape[1])
            self.indices = indices.new_zeros(shape)
            self.scores = indices.new_zeros(shape, dtype=torch.float32)
            self.vocab_size = vocab_size
        place = (step + 1 - self.options.prompt_length, self.present)
        self.indices.index_put_(place, indices)
        if logprobs is not None:
            self.scores.index_put_(place, logprobs)

    def follow(self, found: Tensor) -> Path:
        """`found` is one result for each sequence, from the prompt on."""
        assert self.indices is not None and self.scores is not None
        options, new = self.options, found[:, self.options.prompt_length :]
        used = slice(new.shape[1]), slice(len(new))
        new, indices, scores = download(new, self.indices[used], self.scores[used])
        ends = torch.isin(indices % self.vocab_size, indices.new_tensor(options.eos_ids))
        next_beams = (~ends).cumsum(2) - 1  # those that go on keep their order
        tables = [x.transpose(0, 1).tolist() for x in (indices, scores, ends, next_beams)]
        rows, logprobs = [], []
        for sequence, tokens in enumerate(new.tolist()):
            beam, own_rows, own_logprobs = 0, [], []
            for token, offered, logprob, end, going in zip(tokens, *(x[sequence] for x in tables)):
                place = offered.index(beam * self.vocab_size + token)
                own_rows.append(sequence * options.beams + beam)
                own_logprobs.append(logprob[place])
                if end[place]:
                    break
                beam = going[place]
            rest = len(tokens) - len(own_rows)
            rows.append(own_rows + [sequence if options.beams == 1 else -1] * rest)
            logprobs.append(own_logprobs + [0.0] * rest)
        return Path(indices.new_tensor(rows), scores.new_tensor(logprobs))
