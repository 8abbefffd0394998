"""Which calls get a graph. Time is counted in calls, so the same traffic gets the same answers."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key", bound=Hashable)

_CALLS_PER_CAPTURE = 32  # a capture takes the host as long as a few eager calls
_HALF_LIFE = 128  # after so many calls, each key's count is halved
_FIRST_PAUSE = 8  # calls between a failed capture and the next try. Each failure quadruples it.


class _Failure(NamedTuple):
    reason: str
    pause: int
    retry_at: int


class Admission:
    def __init__(self, budget: int) -> None:
        """`budget` is how many captures may come in a row. Calls earn them back."""
        self.budget, self.credit, self.calls = budget, float(budget), 0
        self.demand: Counter[Hashable] = Counter()  # how often each key has come of late
        self.failures: dict[Hashable, _Failure] = {}

    def count(self, key: Hashable) -> None:
        self.calls += 1
        self.demand[key] += 1
        self.earn(1)
        if self.calls % _HALF_LIFE == 0:
            self.demand = Counter({key: n // 2 for key, n in self.demand.items() if n > 1})

    def earn(self, calls: int) -> None:
        self.credit = min(self.credit + calls / _CALLS_PER_CAPTURE, self.budget)

    def spend(self, captures: float) -> None:
        self.credit = max(self.credit - captures, 0)

    def budget_obstacle(self, key: Hashable) -> str | None:
        """Half of the budget is kept for keys that recur."""
        needed = 1 if self.demand[key] > 1 else self.budget / 2
        return None if self.credit >= needed else "too many graphs have been captured of late"

    def to_evict(self, key: Hashable, held: Iterable[_Key]) -> _Key | None:
        """The rarest of `held`, if `key` is clearly more frequent. Equals would take turns."""
        rarest = min(held, key=self.demand.__getitem__, default=None)
        return rarest if self.demand[key] > 2 * self.demand[rarest] + 1 else None

    def fail(self, key: Hashable, reason: str) -> str:
        """The cause may pass, as when another thread waited for the device in that moment."""
        pause = 4 * self.failures[key].pause if key in self.failures else _FIRST_PAUSE
        self.failures[key] = _Failure(reason, pause, self.calls + pause)
        return reason

    def succeed(self, key: Hashable) -> None:
        self.failures.pop(key, None)

    def recent_failure(self, key: Hashable) -> str | None:
        failure = self.failures.get(key)
        return failure.reason if failure is not None and self.calls < failure.retry_at else None
