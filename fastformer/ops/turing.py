"""sm_75, the T4's architecture. Triton compiles for it, without tensor cores or any promise."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from .. import compat
from ..kernels.target import architecture

ARCH = 75
GROUPS = ("layers", "linear_cross_entropy", "search")  # of kernels, which are checked together
_SEARCH_OPS = ("score_tokens", "rule_timestamps", "advance_beams", "cached_attention", "beam_topk")

_passed: set[tuple[int, str]] = set()
_failures: dict[int, str] = {}  # by device
_lock = threading.Lock()


class _Thread(threading.local):
    is_checking = False


_thread = _Thread()


@cache
def _is_turing(index: int) -> bool:
    return not torch.version.hip and architecture(torch.device("cuda", index)) == ARCH


@compat.constant_when_compiled
def is_turing(index: int) -> bool:
    return _is_turing(index)


@compat.constant_when_compiled
def is_checking() -> bool:
    """Whether this thread is checking the kernels, so that no rule may hand them off."""
    return _thread.is_checking


def group_of(op: str) -> str:
    return "search" if op in _SEARCH_OPS else op if op in GROUPS else "layers"


def _check(index: int, group: str) -> str | None:
    from ..diagnostics.probation import first_failure

    _thread.is_checking = True
    return first_failure(group, torch.device("cuda", index))


@compat.constant_when_compiled
def obstacle(index: int, group: str) -> str | None:
    """Why a group of kernels may not run on this GPU. Its first use checks it."""
    if index in _failures or (index, group) in _passed or _thread.is_checking:
        return _failures.get(index)
    if torch.cuda.is_current_stream_capturing():
        return "the kernels have not been checked on this GPU, and a capture is under way"
    # A new thread is under none of the caller's modes, such as autocast, a tracer or a checkpoint.
    with _lock, ThreadPoolExecutor(1) as pool:
        if index not in _failures and (index, group) not in _passed:
            if (failure := pool.submit(_check, index, group).result()) is None:
                _passed.add((index, group))
            else:
                _failures[index] = f"Triton does not promise sm_{ARCH}, and here {failure}"
                message = f"fastformer falls back to torch's own ops: {_failures[index]}"
                warnings.warn(message, stacklevel=1)
    return _failures.get(index)
