"""The cached step on its own, for a search loop that is someone else's."""

import torch
from torch import Tensor

from .replayed import Replayed, StepGraphs
from .search import room_for, with_filler
from .step import CachedDecoder


class Stepper:
    def __init__(self, decoder: CachedDecoder, memory: Tensor, graphs: StepGraphs | None) -> None:
        self.decoder, self.replayed = decoder, Replayed(graphs)
        self.latest = memory.new_zeros(len(decoder.cache.origins), dtype=torch.int64)
        self.step = self.latest.new_zeros(1)
        self.positions = self.length = 0
        self.logits: Tensor | None = None

    def start(self) -> None:
        self.length = 0

    def reserve(self, positions: int) -> None:
        if positions > self.positions:
            self.positions = room_for(positions, self.positions, self.step.device)
            self.decoder.reserve(self.positions)
            self.replayed.forget()

    def _advance(self) -> None:
        logits = self.decoder.logits(self.latest, self.step)
        if self.logits is not None and self.replayed.graphs is not None:
            self.logits.copy_(logits)
        else:
            self.logits = logits

    def __call__(self, ids: Tensor) -> Tensor:
        """Take a whole prompt, or one more id of each row. The next call overwrites the result."""
        before, self.length = self.length, self.length + ids.shape[1]
        self.reserve(self.length)
        if ids.shape[1] > 1:
            if before:
                raise ValueError(f"after the prompt a step takes one id, got {ids.shape[1]}")
            prompt = with_filler(ids, len(self.latest))[:: self.decoder.cache.beams]
            return self.decoder.prefill(prompt)[: len(ids)]
        self.latest[: len(ids)].copy_(ids[:, 0])
        self.step.fill_(before)
        self.replayed(self._advance)
        assert self.logits is not None
        return self.logits[: len(ids)]

    def reorder(self, parents: Tensor) -> None:
        self.decoder.cache.reorder(parents.to(self.step.device), self.length)
