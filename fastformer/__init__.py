"""Faster, leaner PyTorch Transformers with one changed line: `fastformer.accelerate(model)`."""

from . import _old_names, families, functional, models, nn  # noqa: F401
from .api import accelerate, freeze, restore
from .diagnostics.compare import compare
from .diagnostics.explanation import explain
from .graphs import graphed
from .graphs.warming import warm_up
from .ops.routing import backend

__version__ = "0.1.0"
__all__ = [
    "accelerate",
    "backend",
    "compare",
    "explain",
    "families",
    "freeze",
    "functional",
    "graphed",
    "models",
    "nn",
    "restore",
    "warm_up",
]
