"""Locks that a forked worker can take, even if another thread held them during the fork."""

import os
import threading
import weakref

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()


def fork_safe_lock() -> threading.Lock:
    """Only for state that is still usable if its holder stops at any point."""
    _locks.add(lock := threading.Lock())
    return lock


def _release_all() -> None:
    """The child has only the thread that forked, so no holder would ever come back."""
    for lock in _locks:
        if lock.locked():
            lock.release()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_release_all)
