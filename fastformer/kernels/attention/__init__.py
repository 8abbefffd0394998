"""Fused attention. `launch` is the way in; the other modules hold the device code."""
