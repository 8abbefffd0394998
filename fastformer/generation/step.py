"""What a search step asks of the model: the next logits, from a cache where the layers allow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import has_hooks
from ..engine.frozen import in_its_dtype
from ..engine.layout import Layout
from ..engine.run import run_stack
from ..engine.spec import Linear, Projection, StackSpec
from ..ops.vocabulary import project
from .cache import KeyValueCache
from .copies import Copies


class DecoderIO(NamedTuple):
    """What stands before and after a decoder's stack."""

    # From (rows, length) ids that end at position `step`, the (rows, width) vectors of the last.
    embed: Callable[[Tensor, Tensor], Tensor]
    needs_all_ids: bool  # or else the last id is enough
    output: Projection
    finish: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor] | None = None  # around `output`
    embed_prompt: Callable[[Tensor], Tensor] | None = None


def is_known(root: object) -> bool:
    """A hook would fire only at the capture, and code of the user's may read the device."""
    return isinstance(root, nn.Module) and all(
        type(module).__module__.startswith(("torch.nn.", "fastformer.")) and not has_hooks(module)
        for module in root.modules()
    )


class CachedDecoder:
    """`capturable` vouches for the stack and output layer, and `known` for the embedding too."""

    def __init__(
        self, spec: StackSpec, io: DecoderIO, memory: Tensor, beams: int,
        capturable: bool, known: bool, capacity: int | None = None,
    ) -> None:  # fmt: skip
        self.copies, self.io, self.capturable, self.known = Copies(), io, capturable, known
        with in_its_dtype(spec):
            self.spec, (self.output,) = self.copies.spec(spec), self.copies.projections(io.output)
        self.cache = KeyValueCache(self.spec, len(memory), beams, memory, capacity)
        self.x: Any = None

    def start(self, memory: Tensor, padding: Tensor | None) -> None:
        self.copies.refresh()
        with in_its_dtype(self.spec):
            self.cache.start(memory, padding)

    def reserve(self, positions: int) -> Tensor:
        self.cache.reserve(positions)
        return self.cache.origins

    def select(self, sequences: Tensor) -> Tensor:
        self.cache.select(sequences)
        return self.cache.origins

    def feed(self, so_far: Tensor, step: Tensor) -> None:
        if not self.known:
            x = self.io.embed(so_far if self.io.needs_all_ids else so_far[:, -1:], step)
            self.x = x if self.x is None else self.x.copy_(x)  # a graph reads it at one address

    def _project(self, x: Tensor) -> Tensor:
        output = self.output
        return project(x, *output) if isinstance(output, Linear) else output.module(x)

    def _finish(self, x: Tensor) -> Tensor:
        return self._project(x) if self.io.finish is None else self.io.finish(x, self._project)

    def logits(self, latest: Tensor, step: Tensor) -> Tensor:
        x, self.cache.step = self.io.embed(latest[:, None], step) if self.known else self.x, step
        with in_its_dtype(self.spec):
            return self._finish(run_stack(self.spec, x, Layout(len(x), 1), cache=self.cache))

    def prefill(self, prompt: Tensor) -> Tensor:
        """Every row's logits after a (sequences, length) prompt, in one pass."""
        assert self.io.embed_prompt is not None
        x = self.io.embed_prompt(prompt)
        with in_its_dtype(self.spec):
            last = run_stack(self.spec, x, Layout(*prompt.shape), cache=self.cache)[:, -1]
            logits = self._finish(last)
        self.cache.share_prompt(prompt.shape[1])
        return logits.repeat_interleave(self.cache.beams, 0)


class UncachedDecoder:
    """For a decoder that can only be called whole: each step runs it on all tokens so far."""

    capturable = known = False

    def __init__(
        self, decode: Callable[..., Tensor], head: Any, memory: Tensor, padding: Tensor, beams: int
    ) -> None:
        self.decode, self.head = decode, head
        self.memory = memory.repeat_interleave(beams, 0)
        self.src_mask = ~padding.repeat_interleave(beams, 0)[:, None]

    def reserve(self, positions: int) -> None:
        """The tokens are all the state there is."""

    def select(self, sequences: Tensor) -> None:
        raise AssertionError("only a known decoder's sequences leave the batch")

    def feed(self, so_far: Tensor, step: Tensor) -> None:
        self.so_far = so_far

    def logits(self, latest: Tensor, step: Tensor) -> Tensor:
        length = self.so_far.shape[1]
        past = torch.ones(1, length, length, dtype=torch.bool, device="cpu").tril()
        return self.head(self.decode(self.memory, self.src_mask, self.so_far, past)[:, -1])
