"""The kernels and their launchers. Those that need Triton are imported when first named."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import (
        attention,
        cross_entropy,
        delivery,
        disentangled,
        head_norm,
        layer_norm,
        padding,
        renewal,
        rotary,
        search,
    )

__all__ = [
    "attention",
    "cross_entropy",
    "delivery",
    "disentangled",
    "head_norm",
    "layer_norm",
    "padding",
    "renewal",
    "rotary",
    "search",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
