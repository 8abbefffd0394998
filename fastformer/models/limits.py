"""Limits on a model's sizes. They lie far above any real model, and catch a size that is a slip."""

import math
from collections.abc import Mapping
from numbers import Real

MAX_LAYERS = 10_000
MAX_WIDTH = 2**20  # of hidden states
MAX_INNER_WIDTH = 2**24  # of a feed-forward block
MAX_ROWS = 2**28  # of a table of tokens, token types or positions
MAX_WEIGHTS = 2**40
MAX_SINUSOIDS = 2**34  # they are computed, so no file bounds them


def check_size(name: str, value: int, most: int) -> None:
    if not hasattr(value, "__index__"):
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    if value > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value}")


def check_number(name: str, value: float, most: float = math.inf) -> None:
    """Torch's own checks let NaN through."""
    is_number = isinstance(value, Real)
    if not (is_number and 0 <= value <= most and value != math.inf):
        expected = "finite and not negative" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{name} must be a number, {expected}, got {value!r}")


def check_total(sizes: Mapping[str, object], count: int, most: int = MAX_WEIGHTS) -> None:
    """`count` is about how many values `sizes` ask for together."""
    if count > most:
        named = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise ValueError(f"{named} ask for {count:,} values, and the limit is {most:,}")
