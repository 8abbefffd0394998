"""Fused attention. `launch` is the way in; the other modules hold the device code."""

from .launch import Problem, backward_launches, forward_launch

__all__ = ["Problem", "backward_launches", "forward_launch"]
