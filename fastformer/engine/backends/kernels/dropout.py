"""Dropout by itself, which is the norm's kernel with no norm. Its backward is the same launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from .... import kernels
from ....compat import empty_matrix
from .tape import Run


def _dropout_launch(
    device: torch.device, shape: torch.Size, adds: bool, rate: float, dtype: torch.dtype
) -> "kernels.launching.Launch":
    matrix, strides = kernels.layer_norm.Rows(device, *shape), (shape[1], 1)
    added = strides if adds else None
    return kernels.layer_norm.forward_launch(matrix, strides, added, rate, 0.0, dtype, False)


class Mask(NamedTuple):
    rate: float
    seed: Tensor | None
    rows: Tensor | None  # the places of the tokens

    def apply(self, run: Run, x: Tensor, dtype: torch.dtype, added: Tensor | None = None) -> Tensor:
        """`added + dropout(x)`, in `dtype`."""
        if self.seed is None:
            return (x if added is None else x + added).to(dtype)
        out = empty_matrix(x.shape[0], x.shape[1], dtype)
        launch = run.once(_dropout_launch, run.device, x.shape, added is not None, self.rate, dtype)
        launch(None, None, out, None, x, added, None, None, None, None, self.seed, self.rows)
        return out
