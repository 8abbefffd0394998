"""The one rule by which any result is judged."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

OP, MODEL = 2.0, 4.0  # how many times the error of the explicit maths is allowed
_FLOOR_ULPS = 2.0

Results = Mapping[str, Tensor]


class Verdict(NamedTuple):
    name: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed


def _largest(tensor: Tensor) -> float:
    finite = tensor[tensor.isfinite()]
    return finite.abs().max().item() if finite.numel() else 0.0


def _same(test: Callable[[Tensor], Tensor], a: Tensor, b: Tensor) -> bool:
    return torch.equal(test(a), test(b))


def judge(actual: Results, explicit: Results, oracle: Results, factor: float = OP) -> list[Verdict]:
    """Compare an op's outputs and gradients with the float64 `oracle`.

    The largest error may be `factor` times that of the `explicit` maths in the same dtype, plus a
    floor of two roundings of the largest value. A result that is zero by cancellation has no size
    of its own, so its floor comes from the largest of the other results. Shapes and dtypes must be
    those of `explicit`, and NaN and infinity must sit where the oracle has them.
    """
    if not actual.keys() == explicit.keys() == oracle.keys():
        raise ValueError(f"results differ in name: {[*actual]}, {[*explicit]}, {[*oracle]}")
    overall = max(map(_largest, oracle.values()), default=0.0)
    verdicts = []
    for name, exact in oracle.items():
        ours, plain = actual[name], explicit[name]
        if (ours.shape, ours.dtype) != (plain.shape, plain.dtype):
            got, expected = (f"{t.dtype} {tuple(t.shape)}" for t in (ours, plain))
            raise ValueError(f"{name} is {got}, expected {expected}")
        size = _largest(exact)
        size = size if size > 1e-12 * overall else overall
        floor = _FLOOR_ULPS * torch.finfo(ours.dtype).eps * size
        ours, plain = (t.detach().to(exact.device, torch.float64) for t in (ours, plain))
        placed = all(_same(t, ours, exact) for t in (torch.isnan, torch.isposinf, torch.isneginf))
        error = _largest(ours - exact) if placed else float("inf")
        verdicts.append(Verdict(name, error, factor * _largest(plain - exact) + floor))
    return verdicts
