"""dropout(activation(x + bias))."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from .dropout import dropout as drop

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def explicit(
    x: Tensor, bias: Tensor | None, activation: str, dropout: Tensor | None = None
) -> Tensor:
    """`dropout` is a factor for each element: 0 or 1 / (1 - p)."""
    y = FUNCTIONS[activation](x if bias is None else x + bias.to(x.dtype))
    return y if dropout is None else (y * dropout).to(y.dtype)


def fallback(x: Tensor, bias: Tensor | None, activation: str, dropout_p: float) -> Tensor:
    return drop(explicit(x, bias, activation), dropout_p)
