"""Searches that stay between calls, with their buffers and their graphs."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from ..graphs.buckets import rounded
from ..locks import fork_safe_lock
from .search import Search
from .stepper import Stepper

Driver = Search | Stepper

_MOST_IDLE = 2  # such as a full batch's and the last batch's
_LEAST_CAPACITY = 64


class IdleSearches:
    """One that is in use is taken out, so that threads never share it."""

    def __init__(self) -> None:
        self._lock = fork_safe_lock()
        self._idle: list[tuple[Hashable, int, Driver]] = []

    def __reduce__(self) -> tuple[object, ...]:
        return IdleSearches, ()  # a copy of the model captures its own graphs

    def clear(self) -> None:
        with self._lock:
            self._idle = []

    @contextmanager
    def borrowed(
        self, key: Hashable, length: int, build: Callable[[int], Driver]
    ) -> Iterator[Driver]:
        """One with room for a source of `length`, or else `build(capacity)`. An error drops it."""
        with self._lock:
            index = next((i for i, entry in enumerate(self._idle) if entry[0] == key), None)
            _, capacity, found = (None, 0, None) if index is None else self._idle.pop(index)
            if capacity < length:  # make room before the new one takes any
                found, self._idle = None, self._idle[1 - _MOST_IDLE :]
        if found is None:
            found = build(capacity := max(rounded(length), _LEAST_CAPACITY))
        yield found
        with self._lock:
            self._idle = [*self._idle, (key, capacity, found)][-_MOST_IDLE:]
