"""A dropout rate as the kernels and the CPU's draws take it."""

from functools import lru_cache


@lru_cache
def dropout_constants(p: float) -> tuple[int, float]:
    """The 16-bit threshold below which an element is dropped, and the survivors' scale."""
    if p >= 1.0:
        return 0xFFFF, 0.0  # the one draw in 65,536 that survives is scaled to zero
    return min(round(p * 0x10000), 0xFFFF), 1.0 / (1.0 - p)
