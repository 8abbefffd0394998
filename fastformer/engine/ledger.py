"""The account of a stack's CUDA graphs: how its calls have run, and who holds memory for them."""

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor

from ..locks import fork_safe_lock

_Result = TypeVar("_Result")
_RECENT_CALLS = 32
_RETRIED = "fastformer_has_retried"


class Holder(Protocol):
    """It keeps graphs, with their pools and buffers."""

    def release(self) -> None:
        """Free them now. A backward pass that is still to come keeps what it needs."""

    def reserved_bytes(self) -> int: ...


_lock = fork_safe_lock()
_all_holders: weakref.WeakSet[Holder] = weakref.WeakSet()


def _listed(holders: Iterable[Holder]) -> list[Holder]:
    with _lock:  # another thread may be adding one
        return [*holders]


class Ledger:
    """One for each stack. It also covers the stack's searches, and its `graphed` views."""

    def __init__(self) -> None:
        self.captures = self.replays = 0
        self.eager: Counter[str] = Counter()  # by reason
        # `warm_up` captures without a budget, and nothing is captured after it.
        self.phase: Literal["on demand", "warming", "warm"] = "on demand"
        self._recent: deque[str | None] = deque(maxlen=_RECENT_CALLS)
        self._holders: weakref.WeakSet[Holder] = weakref.WeakSet()

    def count_replay(self) -> None:
        self.replays += 1
        self._recent.append(None)

    def count_eager(self, reason: str) -> None:
        self.eager[reason] += 1
        self._recent.append(reason)

    def reason_of_most_calls(self) -> str | None:
        """If most recent calls ran eagerly, the commonest reason."""
        recent = [*self._recent]
        if len(recent) < _RECENT_CALLS or 2 * recent.count(None) >= len(recent):
            return None
        return Counter(filter(None, recent)).most_common(1)[0][0]

    def add(self, holder: Holder) -> None:
        with _lock:
            self._holders.add(holder)
            _all_holders.add(holder)

    def holders(self) -> list[Holder]:
        return _listed(self._holders)

    def release(self) -> None:
        for holder in self.holders():
            holder.release()


def release_with(weights: Iterable[Tensor], holder: Holder) -> list[object]:
    """While the result is kept, freeing any of these weights' memory releases the holder.

    That is how a move, a cast or a replaced weight frees the graphs that it has made useless.
    """
    owner = weakref.ref(holder)

    def release(_: object) -> None:
        if (alive := owner()) is not None:
            alive.release()

    return [weakref.ref(weight.untyped_storage(), release) for weight in weights]


class _Thread(threading.local):
    is_retrying = False


_thread = _Thread()


def memory_obstacle() -> str | None:
    """Why this thread may not capture a graph just now, if it may not."""
    return "the GPU ran out of memory" if _thread.is_retrying else None


def retry_without_graphs(work: Callable[[], _Result]) -> _Result:
    """`work()`. If the GPU runs out of memory, free all graphs, and try once more eagerly.

    Another stack's graphs are as much in the way as its own, so those of every model go.
    """
    try:
        return work()
    except torch.OutOfMemoryError as error:
        if _thread.is_retrying or hasattr(error, _RETRIED) or not _all_holders:
            raise
    # Only here has the error let go of the tensors in its traceback.
    for holder in _listed(_all_holders):
        holder.release()
    _thread.is_retrying = True
    try:
        return work()
    except torch.OutOfMemoryError as error:
        setattr(error, _RETRIED, True)  # so the model around a stack does not try a third time
        raise
    finally:
        _thread.is_retrying = False
