"""Experiments that find the sizes at which torch's own kernel is faster, the host included."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ... import functional, nn
from ...kernels import tuned
from ...ops import hand_offs
from ...reference import attention, layer_norm
from ..clock import Step, forward_backward
from ..selfcheck import worst_result
from .session import MARGIN, Finding, Session

_ALWAYS, _NEVER = (0, 2**62), ()
_HALF, _WIDTH = torch.bfloat16, 768


class Ladder(NamedTuple):
    """The hand-off reaches as far along `sizes` as torch keeps winning."""

    case: str
    training: bool
    sizes: Sequence[int]  # from the end at which torch is likeliest to win
    workload: Callable[[bool, int, int], Step]  # for `training`, a size and a number of tokens
    is_right: Callable[[bool], bool]

    @property
    def name(self) -> str:
        return hand_offs.choice_name(self.case, self.training)

    def _seconds(self, session: Session, step: Step, choice: tuned.Choice) -> float:
        with session.trying({self.name: choice}):
            return session.clock.wall_seconds(step)

    def run(self, session: Session, deadline: float) -> Finding:
        """It compiles little, so once begun it is finished."""
        probe, won, before, after = torch.empty(0, device=session.device), [], 0.0, 0.0
        for size in self.sizes:
            with tuned.trying(session.device.index, {}):
                by_default = hand_offs.find(self.case, size, probe, self.training) is not None
                step = self.workload(self.training, size, session.tokens)
            turns = [self._seconds(session, step, choice) for choice in (_NEVER, _ALWAYS) * 2]
            ours, torchs = min(turns[::2]), min(turns[1::2])
            wins = MARGIN * torchs < ours if by_default else torchs < MARGIN * ours
            before += torchs if by_default else ours
            after += torchs if wins else ours
            if not wins:
                break
            won.append(size)
        if not won:
            return Finding(_NEVER, before, after, "never")
        with session.trying({self.name: _ALWAYS}):
            if not self.is_right(self.training):
                return Finding(_NEVER, before, before, "never: torch misses the tolerance rule")
        if self.sizes[0] > self.sizes[-1]:
            return Finding((won[-1], _ALWAYS[1]), before, after, f"from {won[-1]:,}")
        return Finding((0, won[-1]), before, after, f"up to {won[-1]:,}")


def _step(module: torch.nn.Module, x: Tensor, training: bool) -> Step:
    if not training:
        return torch.no_grad()(lambda: module(x))
    return forward_backward(partial(module, x), [x.requires_grad_(), *module.parameters()])


def _attention_workload(dim: int, training: bool, length: int, tokens: int) -> Step:
    """A whole layer, since in training a hand-off also costs it the route that spares the host."""
    layer = nn.TransformerEncoderLayer(
        _WIDTH, _WIDTH // dim, _WIDTH, 0.0, batch_first=True, device="cuda", dtype=_HALF
    )
    x = torch.randn(max(1, tokens // length), length, _WIDTH, device="cuda", dtype=_HALF)
    return _step(layer, x, training)


def _attention_is_right(dim: int, training: bool) -> bool:
    inputs = [torch.randn(1, 2, 300, dim, device="cuda", dtype=_HALF) for _ in range(3)]
    return worst_result(
        functional.scaled_dot_product_attention, attention.explicit, inputs, training
    ).ok


def for_attention(dim: int) -> list[Ladder]:
    if not hand_offs.has_flash_attention():
        return []
    lengths, case = [4096, 2048, 1024, 512, 256, 128], hand_offs.attention_case(dim)
    workload, is_right = partial(_attention_workload, dim), partial(_attention_is_right, dim)
    return [Ladder(case, training, lengths, workload, is_right) for training in (False, True)]


def _norm_workload(training: bool, elements: int, _: int) -> Step:
    x = torch.randn(elements // 1024, 1024, device="cuda")
    return _step(nn.LayerNorm(1024, device="cuda"), x, training)


def _norm_is_right(training: bool) -> bool:
    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.dropout_add_layer_norm(x, None, weight, bias, return_sum=True)[0]

    def explicit(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return layer_norm.explicit(x, None, weight, bias)[0]

    inputs = [torch.randn(shape, device="cuda") for shape in ((64, 1024), 1024, 1024)]
    return worst_result(ours, explicit, inputs, training).ok


def for_layer_norm() -> list[Ladder]:
    sizes = [2**n for n in (14, 18, 20, 22, 23, 24, 25, 26)]
    rest = (sizes, _norm_workload, _norm_is_right)
    return [Ladder(hand_offs.LAYER_NORM, training, *rest) for training in (False, True)]
