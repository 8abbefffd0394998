"""Faster, leaner PyTorch Transformers with one changed line: `fastformer.accelerate(model)`."""

from . import functional, nn
from .explanation import explain
from .integrations import accelerate
from .ops.routing import backend

__version__ = "0.1.0"
__all__ = ["accelerate", "backend", "explain", "functional", "nn"]
