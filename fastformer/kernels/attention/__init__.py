"""Fused attention. `launch` is the way in; the other modules hold the device code."""

from .launch import ROW_TERMS, Problem, backward_launches, distance_sums, forward_launch

__all__ = ["ROW_TERMS", "Problem", "backward_launches", "distance_sums", "forward_launch"]
