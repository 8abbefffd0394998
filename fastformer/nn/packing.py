"""Packing the real tokens of a padded batch into (tokens, width), and back."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import routing
from ..ops.attention import Sentences, Visibility
from ..ops.host import upload
from .masks import Masks


class Packing(NamedTuple):
    """Tokens keep their order, so causality and any positions added before packing still hold."""

    rows: Tensor  # each packed token's index into the two leading axes, flattened
    starts: Tensor  # int32: each sentence's first packed token, and the total
    longest: int
    shape: tuple[int, int]  # of the two leading axes
    kept: Tensor  # (batch, length) on the CPU: which positions are packed
    hidden: Tensor | None = None  # (1, tokens): padding that is computed but not attended to
    static: bool = False  # in a graph's buffers, whose values nothing may read

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.rows)

    def unpack(self, x: Tensor) -> Tensor:
        """Padded positions get zeros."""
        padded = x.new_zeros(self.shape[0] * self.shape[1], *x.shape[1:])
        return padded.index_copy_(0, self.rows, x).unflatten(0, self.shape)

    def seeing(self, keys: "Packing", causal: bool = False) -> Masks:
        sentences = Sentences(self.starts, keys.starts, self.longest, keys.longest, self.static)
        return Masks(Visibility(None, keys.hidden, causal, sentences))


def plan_packing(
    real: Tensor, device: torch.device, batch_first: bool = True, needed: Tensor | None = None
) -> Packing:
    """From a boolean (batch, length) mask on the CPU. `needed` adds padding that someone reads."""
    batch, length = real.shape
    kept = real if needed is None else real | needed
    sentence, position = kept.nonzero().unbind(1)
    lengths = kept.sum(1)
    hidden = ~real[sentence, position]
    return Packing(
        upload(
            sentence * length + position if batch_first else position * batch + sentence, device
        ),
        upload(F.pad(lengths.cumsum(0), (1, 0)).int(), device),
        int(lengths.max()) if batch else 0,
        (batch, length) if batch_first else (length, batch),
        kept,
        upload(hidden[None], device) if hidden.any() else None,
    )


class _Replay(threading.local):
    # Set by `graphed` while its model runs. It takes the arguments of `run_packed`, already packed.
    runner: Callable[..., Tensor] | None = None


replay = _Replay()


def graphing() -> bool:
    """A graph holds a packed stack, so under `graphed` a stack packs even when it skips nothing."""
    return not torch.compiler.is_compiling() and replay.runner is not None


def run_packed(
    roots: tuple[nn.Module, ...],
    variant: Hashable,
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    plans: Sequence[Packing],
) -> Tensor:
    """`function(*packed inputs, *plans)`, which gives one row for each row of its first input.

    This is the part of a model that a CUDA graph can replay. So besides its arguments, `function`
    may depend only on the state of the modules `roots`, and on what `variant` tells apart. A
    `variant` of None says that this call cannot be replayed.
    """
    routing.note("packing", "packed")
    packed = [plan.pack(x) for x, plan in zip(inputs, plans)]
    if replay.runner is None:
        return function(*packed, *plans)
    return replay.runner(roots, variant, function, packed, plans)
