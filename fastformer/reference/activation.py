"""dropout(activation(x + bias)), or gated: dropout(activation(a) * b) for the halves of x."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from .dropout import Places
from .dropout import dropout as drop

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}


def explicit(
    x: Tensor,
    bias: Tensor | None,
    activation: str,
    dropout: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """`dropout` is a factor for each element: 0 or 1 / (1 - p)."""
    y = x if bias is None else x + bias.to(x.dtype)
    if gated:
        y, gate = y.chunk(2, -1)
    y = FUNCTIONS[activation](y) * gate if gated else FUNCTIONS[activation](y)
    return y if dropout is None else (y * dropout).to(y.dtype)


def fallback(
    x: Tensor,
    bias: Tensor | None,
    activation: str,
    dropout_p: float,
    gated: bool = False,
    places: Places | None = None,
) -> Tensor:
    return drop(explicit(x, bias, activation, None, gated), dropout_p, places)
