"""What a search step asks of the model: the next logits, from a cache where the layers allow."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..compat import has_hooks
from ..engine import frozen, fusable, weights
from ..engine.backends.table import Bound
from ..engine.context import Context, Request
from ..engine.execute import execute
from ..engine.layout import Layout
from ..engine.plan import Project
from ..engine.run import bind
from ..engine.stack import Stack
from ..engine.weights import Matrix
from ..ops.arguments import autocast_dtype
from ..ops.vocabulary import project
from .cache import KeyValueCache, Room
from .native_step import NativeStep
from .search import with_filler

Function = Callable[[Tensor], Tensor]
_OUTPUT_LAYER = -1  # among the numbers of the Projects


class DecoderIO(NamedTuple):
    """What stands before and after a decoder's stack."""

    # From (rows, length) ids that end at position `step`, the (rows, width) vectors of the last.
    embed: Callable[[Tensor, Tensor], Tensor]
    needs_all_ids: bool  # or else the last id is enough
    output_scale: float = 1.0  # of the stack's output, ahead of the output layer
    logits_bias: Tensor | None = None  # after the output layer
    embed_prompt: Function | None = None
    capturable: bool = True  # whether a graph may hold the stack and the output layer
    # Whether no part is the user's code, so that a graph may hold the embedding too.
    known: bool = True
    # If a prompt's padding takes no positions: from ids and their positions, both (rows, length),
    # the (rows, length, width) vectors. It then stands in for `embed`.
    embed_at: Callable[[Tensor, Tensor], Tensor] | None = None


class Prompt(NamedTuple):
    """What is special about the prompts of one search."""

    padding: Tensor | None = None  # (sequences, length): True ahead of a shorter one's tokens
    probe: int | None = None  # a position whose logits someone reads afterwards


class StepWeights(NamedTuple):
    """A decoder and its output layer, on their frozen weights if they have any."""

    bound: Bound
    output: Matrix | Function
    autocast: Callable[[], AbstractContextManager[object]]  # what they run under

    @staticmethod
    def of(stack: Stack, output_layer: nn.Module, memory: Tensor) -> "StepWeights":
        copies, matrix = frozen.weights_for(stack, memory), fusable.matrix(output_layer)
        bound = bind(stack, memory, Request(), copies)
        if copies is None:
            return StepWeights(bound, output_layer if matrix is None else matrix, nullcontext)
        output: Matrix | Function = output_layer
        if matrix is not None:
            output = copies.output_layer(matrix, memory)
        like = memory.new_empty(0)
        return StepWeights(bound, output, lambda: copies.autocast(like))


def is_known(root: object) -> bool:
    """Whether it consists of torch's modules and ours alone, without hooks.

    In a graph a hook would fire only at the capture, and code of the user's may read the device.
    """
    return isinstance(root, nn.Module) and all(
        type(module).__module__.startswith(("torch.nn.", "fastformer.")) and not has_hooks(module)
        for module in root.modules()
    )


class JoinedWeights:
    """With Q, K and V joined, and in autocast's dtype, once for all steps."""

    def __init__(self, given: StepWeights, like: Tensor) -> None:
        with given.autocast():
            self.dtype = autocast_dtype(like)
        groups = self._groups(given)
        with torch.cuda.device(like.device) if like.is_cuda else nullcontext():
            made = weights.join([*groups.values()], self.dtype)
        self.copies = dict(zip(groups, made))
        self._take(given)

    def _groups(self, given: StepWeights) -> dict[int, weights.Linears]:
        """Those that need a copy, by `Project.number`."""
        bound, output, _ = given
        ops = [op for op in bound.plan.ops if isinstance(op, Project) and not op.merged]
        kept = {*bound.matrices, *bound.packed}
        groups: dict[int, weights.Linears] = {
            op.number: weights.linears_of(op, bound.weights) for op in ops if op.number not in kept
        }
        if isinstance(output, Matrix):
            groups[_OUTPUT_LAYER] = [output]
        return {
            number: linears
            for number, linears in groups.items()
            if weights.needs_copy(linears, self.dtype) and weights.can_join(linears)
        }

    def _take(self, given: StepWeights) -> None:
        matrices = {**given.bound.matrices, **self.copies}
        output = matrices.pop(_OUTPUT_LAYER, given.output)
        self.weights = StepWeights(given.bound._replace(matrices=matrices), output, given.autocast)

    def put_away(self) -> None:
        """Between searches only the copies are held, so a weight that is replaced is freed."""
        del self.weights

    def renew(self, given: StepWeights) -> None:
        """For another search on weights at the same addresses, whose values may have changed."""
        weights.refill(weights.shares([*self.copies.values()], [*self._groups(given).values()]))
        self._take(given)

    @property
    def nbytes(self) -> int:
        return sum(matrix.weight.nbytes for matrix in self.copies.values())


class CachedDecoder:
    """With a `room`, it can be started again on another batch, and its tensors never move."""

    def __init__(
        self,
        joined: JoinedWeights,
        io: DecoderIO,
        memory: Tensor,
        beams: int,
        room: Room | None,
        watched: tuple[int, ...] = (),
    ) -> None:
        self.io, self.known, self.joined = io, io.known, joined
        self.cache = KeyValueCache(beams, memory, room, watched)
        self.prompt = Prompt()
        self.probed: Tensor | None = None  # each sequence's logits at the prompt's `probe`
        self.x: Tensor | None = None
        self.native = NativeStep.of(*joined.weights[:2], io.output_scale, memory)

    def start(self, memory: Tensor, padding: Tensor | None, prompt: Prompt) -> None:
        self.prompt, self.probed = prompt, None
        with self.joined.weights.autocast():
            self.cache.start(self.joined.weights.bound, memory, padding)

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

    def _run(self, x: Tensor, layout: Layout) -> Tensor:
        bound, _, autocast = self.joined.weights
        with autocast():
            return execute(bound, x, Context(layout, cache=self.cache))

    def _score(self, last: Tensor) -> Tensor:
        _, output, autocast = self.joined.weights
        scale, bias = self.io.output_scale, self.io.logits_bias
        with autocast():
            last = last if scale == 1 else last * scale
            logits = project(last, *output) if isinstance(output, Matrix) else output(last)
            return logits if bias is None else logits + bias

    def logits(self, latest: Tensor, step: Tensor) -> Tensor:
        self.cache.step, x = step, self.x
        if self.io.embed_at is not None:
            x = self.io.embed_at(latest[:, None], step - self.cache.skipped)[:, 0]
        elif self.known:
            x = self.io.embed(latest[:, None], step)
        assert x is not None
        if self.native is not None and x.dtype is torch.float32:
            return self.native(x, self.cache, self.io.logits_bias)
        return self._score(self._run(x, Layout(len(x), 1)))

    def prefill(self, prompt: Tensor) -> Tensor:
        """Every row's logits after a (sequences, length) prompt, in one pass."""
        padding, probe = self.prompt
        if padding is None:
            assert self.io.embed_prompt is not None
            x = self.io.embed_prompt(prompt)
        else:
            assert self.io.embed_at is not None
            padding = with_filler(padding, len(prompt))
            x = self.io.embed_at(prompt, ((~padding).cumsum(1) - 1).clamp(min=0))
        self.cache.prompt_padding = padding
        states = self._run(x, Layout(*prompt.shape))
        self.cache.share_prompt(prompt.shape[1])
        if probe is not None:
            self.probed = self._score(states[:, probe])
        return self._score(states[:, -1]).repeat_interleave(self.cache.beams, 0)


class UncachedDecoder:
    """For a decoder that can only be called whole: each step runs it on all tokens so far."""

    known = False

    def __init__(
        self,
        decode: Callable[..., Tensor],
        head: Function,
        memory: Tensor,
        padding: Tensor,
        beams: int,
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
