"""Experiments that find the sizes at which torch's own kernel is faster, the host included."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import functional
from ...kernels import tuned
from ...ops import hand_offs
from ...reference import attention, layer_norm
from ..clock import Step
from ..selfcheck import worst_result
from .session import MARGIN, Finding, Session

_NO_LIMIT = 2**62


class Ladder(NamedTuple):
    case: str
    training: bool
    sizes: Sequence[int]  # from the end at which torch is likeliest to win
    ours: Callable[..., Tensor]
    explicit: Callable[..., Tensor]
    inputs: Callable[[int, int], list[Tensor]]  # for a size and a number of tokens

    @property
    def name(self) -> str:
        return hand_offs.choice_name(self.case, self.training)

    def _step(self, size: int, tokens: int) -> Step:
        leaves = [x.requires_grad_(self.training) for x in self.inputs(size, tokens)]
        if not self.training:
            return lambda: self.ours(*leaves)
        incoming = torch.randn_like(leaves[0])
        return lambda: torch.autograd.grad(self.ours(*leaves), leaves, incoming)

    def run(self, session: Session, deadline: float) -> Finding | None:
        times: dict[int, list[float]] = {}  # ours, and torch's
        for size in self.sizes:
            if session.clock.now() >= deadline:
                return None
            step, times[size] = self._step(size, session.tokens), []
            for choice in ((), (0, _NO_LIMIT)):
                with session.trying({self.name: choice}):
                    times[size].append(session.clock.wall_seconds(step))
        won = []
        for size in self.sizes:
            if times[size][1] > MARGIN * times[size][0]:
                break
            won.append(size)

        choice, remark = (), "never"
        if won:
            upwards = self.sizes[0] > self.sizes[-1]
            choice = (won[-1], _NO_LIMIT) if upwards else (0, won[-1])
            remark = f"{'from' if upwards else 'up to'} {won[-1]:,}"
            with session.trying({self.name: choice}):
                inputs = self.inputs(won[-1], 1)
                if not worst_result(self.ours, self.explicit, inputs, self.training).ok:
                    choice, won, remark = (), [], "never: torch's result misses the tolerance rule"
        probe = torch.empty(0, device=session.device)
        with tuned.trying(session.device.index, {}):
            by_default = [s for s in times if hand_offs.find(self.case, s, probe, self.training)]
        totals = [sum(pair[s in given] for s, pair in times.items()) for given in (by_default, won)]
        return Finding(choice, totals[0], totals[1], remark)


def _heads(dim: int, length: int, tokens: int) -> list[Tensor]:
    heads = 768 // dim if tokens > 1 else 1  # the check holds every score in float64
    shape = (3, max(1, tokens // length), length, heads, dim)
    return [*torch.randn(shape, dtype=torch.bfloat16, device="cuda").transpose(2, 3)]


def for_attention(dim: int) -> list[Ladder]:
    if not (
        torch.backends.cuda.flash_sdp_enabled()
        and torch.backends.cuda.is_flash_attention_available()
    ):
        return []
    ours, lengths = functional.scaled_dot_product_attention, [4096, 2048, 1024, 512, 256, 128]
    rest = (lengths, ours, attention.explicit, partial(_heads, dim))
    return [Ladder(hand_offs.attention_case(dim), training, *rest) for training in (False, True)]


def _rows(elements: int, _: int) -> list[Tensor]:
    return [torch.randn(shape, device="cuda") for shape in ((elements // 1024, 1024), 1024, 1024)]


def _normalised(function: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    result = function(x, None, weight, bias)
    return result if isinstance(result, Tensor) else result[0]


def for_layer_norm() -> list[Ladder]:
    ours, explicit = (
        partial(_normalised, f) for f in (functional.dropout_add_layer_norm, layer_norm.explicit)
    )
    rest = ([2**n for n in (14, 18, 20, 22, 23, 24, 25, 26)], ours, explicit, _rows)
    return [Ladder(hand_offs.LAYER_NORM, training, *rest) for training in (False, True)]
