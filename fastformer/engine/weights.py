"""The weights of matrix products as those want them: in one dtype, with Q, K and V adjacent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import copy_all, empty_matrix, empty_vector


@torch.no_grad()
def join(groups: Sequence[Sequence[Any]], cast: torch.dtype | None) -> list[Any]:
    """Each group's tensors, which are alike, concatenated and in the dtype `cast` if it is given.

    A group of Nones gives None, and a None among tensors, such as Whisper's bias of K, is zeros.
    The copies are made for each call and outside autograd, so a weight changed in any way is seen.
    """
    groups = without_gaps(groups)
    return _concatenated(groups) if cast is None else _cast(groups, cast)


def without_gaps(groups: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    filled, zeros = [*groups], {}
    for index, group in enumerate(groups):
        if len(group) > 1 and (group[0] is None or group[1] is None or group[-1] is None):
            if (like := next((tensor for tensor in group if tensor is not None), None)) is None:
                continue
            if (kind := (like.shape, like.dtype)) not in zeros:
                zeros[kind] = torch.zeros_like(like)
            filled[index] = [zeros[kind] if tensor is None else tensor for tensor in group]
    return filled


def _cast(groups: Sequence[Sequence[Any]], dtype: torch.dtype) -> list[Any]:
    """One multi-tensor kernel fills a tensor for each group, which backward frees in its turn."""
    joined: list[Tensor | None] = []
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    for group in groups:
        if group[0] is None or (group[0].dtype is dtype and len(group) == 1):  # cast by `freeze`
            joined.append(group[0])
            continue
        count, (rows, *width) = len(group), group[0].shape
        whole = (
            empty_matrix(count * rows, width[0], dtype)
            if width
            else empty_vector(count * rows, dtype)
        )
        joined.append(whole)
        targets += [whole] if count == 1 else whole.split_with_sizes([rows] * count)
        sources += group
    if targets:
        copy_all(targets, sources)
    return joined


def _concatenated(groups: Sequence[Sequence[Any]]) -> list[Any]:
    """One launch for all the groups whose rows are alike. A lone tensor is not copied."""
    joined = [group[0] for group in groups]
    kinds: dict[torch.Size, list[int]] = {}
    for index, first in enumerate(joined):
        if first is not None and len(groups[index]) > 1:
            kinds.setdefault(first.shape[1:], []).append(index)
    for indices in kinds.values():
        whole = torch.cat([tensor for index in indices for tensor in groups[index]])
        sizes = [len(groups[index]) * joined[index].shape[0] for index in indices]
        for index, view in zip(indices, whole.split_with_sizes(sizes)):
            joined[index] = view
    return joined
