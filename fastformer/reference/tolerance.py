"""The one rule by which any result is judged."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

OP, MODEL = 2.0, 4.0  # how many times the error of the explicit maths is allowed
_FLOOR_ULPS = 2.0
_SAMPLES = 32
# A nudge must move every intermediate value by several roundings, or the errors would repeat.
_NUDGE_ULPS, _LEAST_NUDGE = 4.0, 2.0**-10
_DEVICE_TYPES = ("cpu", "cuda")

Results = Mapping[str, Tensor]
Inputs = Mapping[str, object]  # tensors, modules, and anything else, which is passed on as it is


class Verdict(NamedTuple):
    name: str
    error: float
    allowed: float  # as far as it was estimated, which stops once every result is within it

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed


def judge(
    actual: Results, explicit: Callable[..., Results], inputs: Inputs, factor: float = OP
) -> list[Verdict]:
    """Compare outputs and gradients with the oracle, which is `explicit(**inputs)` in float64.

    A result's largest error may be `factor` times the rounding error of `explicit` in the dtypes
    of `inputs`, plus a floor of two roundings of its largest value. Shapes and dtypes must be
    those of `explicit`, and NaN and infinity must sit where the oracle has them.

    One run can round luckily, so while a result is over its limit, `explicit` and the oracle run
    again on nudged inputs and weights, up to 32 times. Of those errors the second largest counts,
    because a run in which a ReLU falls on the other side says nothing about rounding. A result
    that `explicit` cancels to exactly zero on any input is sampled by rounding each step instead.

    `explicit` must be deterministic, and leave its inputs as they are.
    """
    plain, exact = explicit(**inputs), _oracle(explicit, inputs)
    _check_alike(actual, plain, exact)
    errors = {
        name: _error(actual[name], x) if _placed_alike(actual[name], x) else torch.inf
        for name, x in exact.items()
    }
    floors = _floors(plain, exact, inputs)
    rounding = {name: _error(plain[name], x) for name, x in exact.items()}
    largest = dict.fromkeys(exact, 0.0)
    cancelled = {
        name: plain[name].dtype
        for name, x in exact.items()
        if errors[name] > floors[name] and not (x.any() or plain[name].any())
    }
    samples = _further_errors(explicit, inputs, _nudge_size(plain), cancelled)
    while True:
        verdicts = [Verdict(n, errors[n], factor * rounding[n] + floors[n]) for n in exact]
        undecided = any(not v.ok and v.error < torch.inf for v in verdicts)
        if not undecided or (sample := next(samples, None)) is None:
            return verdicts
        for name, error in sample.items():
            rounding[name] = max(rounding[name], min(error, largest[name]))
            largest[name] = max(largest[name], error)


def widened(inputs: Inputs) -> dict[str, object]:
    """Copies of the floating-point tensors and of the modules, in float64."""

    def widen(x: object) -> object:
        if isinstance(x, nn.Module):
            return copy.deepcopy(x).double()
        return x.double() if _is_float(x) else x

    return {name: widen(x) for name, x in inputs.items()}


def _oracle(explicit: Callable[..., Results], inputs: Inputs) -> Results:
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, _DEVICE_TYPES):
            stack.enter_context(torch.autocast(kind, enabled=False))
        return explicit(**widened(inputs))


def _further_errors(
    explicit: Callable[..., Results],
    inputs: Inputs,
    size: float,
    cancelled: Mapping[str, torch.dtype],
) -> Iterator[dict[str, float]]:
    rng = random.Random(0)  # torch's generator stays with the caller's data and dropout
    for _ in range(_SAMPLES):
        nudged = {name: _nudged(x, size, rng) for name, x in inputs.items()}
        plain, exact = explicit(**nudged), _oracle(explicit, nudged)
        torch.clear_autocast_cache()  # it would keep every sample's weights alive
        errors = {name: _error(plain[name], x) for name, x in exact.items()}
        for dtype in dict.fromkeys(cancelled.values()):
            with _RoundingEachStep(dtype, rng):
                left = _oracle(explicit, inputs)
            errors |= {name: _largest(left[name]) for name in cancelled if cancelled[name] == dtype}
        yield errors


class _RoundingEachStep(TorchFunctionMode):
    """Moves each differentiable step's value, and so its gradient, by up to one rounding.

    In x - mean(x) over one element both terms round alike whatever x is, so the explicit maths
    shows no error. A kernel that fuses one of them into a multiply-add is left with a rounding.
    """

    def __init__(self, dtype: torch.dtype, rng: random.Random) -> None:
        super().__init__()
        self.size = torch.finfo(dtype).eps / 2
        self.generator = torch.Generator().manual_seed(rng.getrandbits(32))

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        out = function(*args, **kwargs or {})
        if not _is_float(out) or out.grad_fn is None:
            return out
        memory = {x.untyped_storage().data_ptr() for x in args if isinstance(x, Tensor)}
        if out.untyped_storage().data_ptr() in memory:  # a view, or a change in place
            return out
        noise = torch.rand(out.shape, generator=self.generator, device="cpu").to(out) * 2 - 1
        return out * (1 + self.size * noise)


def _nudge_size(results: Results) -> float:
    dtypes = [x.dtype for x in results.values()]
    dtypes += map(torch.get_autocast_dtype, filter(torch.is_autocast_enabled, _DEVICE_TYPES))
    return max([_LEAST_NUDGE, *(_NUDGE_ULPS * torch.finfo(dtype).eps for dtype in dtypes)])


def _nudged(x: object, size: float, rng: random.Random) -> object:
    """A copy with each tensor scaled by a factor of its own, within `size` of 1.

    One factor for a whole tensor changes every rounding, and keeps what makes a case easy or hard:
    its zeros, ties and infinities, and the ratio of its mean to its spread.
    """
    if isinstance(x, nn.Module):
        x = copy.deepcopy(x)
        for parameter in x.parameters():
            if parameter.is_floating_point():
                parameter.data = _scaled(parameter.data, size, rng)
    elif _is_float(x):
        x = _scaled(x, size, rng)
    return x


def _scaled(x: Tensor, size: float, rng: random.Random) -> Tensor:
    scaled = x.detach() * (1 + rng.uniform(-size, size))
    return scaled.where(scaled.isfinite(), x.detach())


def _floors(plain: Results, exact: Results, inputs: Inputs) -> dict[str, float]:
    sizes = {name: _largest(x) for name, x in exact.items()}
    overall, floors = max(sizes.values(), default=0.0), {}
    # The oracle rounds too: 1 + erf cancels, so it gives 0 for GELU(-10), which is -7.6e-23.
    # A mask's huge values take no part in such sums, hence the cap.
    operands = min(1.0, max(map(_largest, filter(_is_float, inputs.values())), default=0.0))
    oracles = torch.finfo(torch.float64).eps * operands
    for name, size in sizes.items():
        # A result that is zero by cancellation has no size of its own.
        size = size if size > 1e-12 * overall else overall
        limits = torch.finfo(plain[name].dtype)
        # Below the smallest normal number, roundings stop getting smaller.
        floors[name] = _FLOOR_ULPS * max(limits.eps * max(size, limits.smallest_normal), oracles)
    return floors


def _check_alike(actual: Results, plain: Results, exact: Results) -> None:
    if not actual.keys() == plain.keys() == exact.keys():
        raise ValueError(f"results differ in name: {[*actual]}, {[*plain]}, {[*exact]}")
    for name, ours in actual.items():
        got, expected = (f"{x.dtype} {tuple(x.shape)}" for x in (ours, plain[name]))
        if got != expected:
            raise ValueError(f"{name} is {got}, expected {expected}")


def _is_float(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.is_floating_point()


def _placed_alike(x: Tensor, exact: Tensor) -> bool:
    tests = (torch.isnan, torch.isposinf, torch.isneginf)
    return all(torch.equal(test(x).cpu(), test(exact).cpu()) for test in tests)


def _error(x: Tensor, exact: Tensor) -> float:
    return _largest(x.detach().cpu().double() - exact.detach().cpu())


def _largest(x: Tensor) -> float:
    return x.detach().cpu().nan_to_num(0.0, 0.0, 0.0).abs().max().item() if x.numel() else 0.0
