"""The time and the peak memory of one side's call."""

from typing import NamedTuple

from ...engine.state import state_of
from ..clock import Clock
from ..memory import peak_bytes
from .call import Call

# Timing stops after this many seconds, or this many calls.
_SECONDS, _CALLS = 1.0, 20
_GPU_WARM_UP_CALLS = 3  # which compile the kernels and capture the graphs


class Cost(NamedTuple):
    seconds: float  # of the fastest call, since a busy machine only ever adds time
    peak_bytes: int | None  # beyond what was held before the call. None if the system cannot tell


def measure(call: Call, clock: Clock) -> Cost:
    """The call has run once before, so what it keeps between calls is not counted."""

    def timed() -> float:
        with call.fresh_forward() as forward:
            return clock.seconds(lambda: call.backward(forward()))

    for _ in range(_GPU_WARM_UP_CALLS if call.device.type == "cuda" else 0):
        timed()
    with call.fresh_forward() as forward:
        peak = peak_bytes(lambda: call.backward(forward()), call.device)
    times = [timed()]
    while sum(times) < _SECONDS and len(times) < _CALLS:
        times.append(timed())
    # A graph works in memory that it holds for good, which is no part of the allocator's peak.
    graphs = {one for module in call.models.modules() for one in state_of(module).ledger.holders()}
    return Cost(
        min(times), None if peak is None else peak + sum(g.reserved_bytes() for g in graphs)
    )
