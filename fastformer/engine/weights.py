"""The weights of matrix products as those want them: in one dtype, with Q, K and V adjacent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import copy_all


def join(groups: Sequence[Sequence[Any]], cast: torch.dtype | None) -> list[Any]:
    """Each group's tensors, concatenated, and in the dtype `cast` if given. Nones give None.

    The copies share a few buffers and one multi-tensor kernel. They are made for each call and
    outside autograd, so a weight that was changed in any way is seen.
    """
    joined: list[Tensor | None] = [group[0] for group in groups]
    kinds: dict[tuple[torch.Size, int], list[int]] = {}  # by a row's shape and a group's size
    for index, first in enumerate(joined):
        if first is not None and (cast is not None or len(groups[index]) > 1):
            kinds.setdefault((first.shape[1:], len(groups[index])), []).append(index)
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    with torch.no_grad():
        for (row_shape, count), indices in kinds.items():
            parts = [tensor for index in indices for tensor in groups[index]]
            sizes = [part.shape[0] for part in parts]
            if cast is None:
                buffer = torch.cat(parts)  # cheaper for the host, since it needs no views
            else:
                buffer = parts[0].new_empty((sum(sizes), *row_shape), dtype=cast)
            views = buffer.split_with_sizes([count * size for size in sizes[::count]])
            for index, view in zip(indices, views):
                joined[index] = view
            if cast is not None:
                targets += views if count == 1 else buffer.split_with_sizes(sizes)
                sources += parts
        if sources:
            copy_all(targets, sources)
    return joined
