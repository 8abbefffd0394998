"""DeBERTa's disentangled attention. `launch` is the way in, and the rest is device code."""

from .launch import Problem, backward, forward

__all__ = ["Problem", "backward", "forward"]
