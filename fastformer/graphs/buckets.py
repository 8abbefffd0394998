"""The sizes that a graph is captured at."""

import math

_PER_DOUBLING = 5  # steps of 15%, so about 7% of a batch is filler
_MULTIPLE = 8


def bucket(tokens: int) -> int:
    """The smallest bucket that holds `tokens`. Powers of two are buckets."""
    step = math.floor(_PER_DOUBLING * math.log2(max(tokens, 1)))
    while (size := math.ceil(2 ** (step / _PER_DOUBLING) / _MULTIPLE) * _MULTIPLE) < tokens:
        step += 1
    return size


def capacity(sentences: int, longest: int) -> tuple[int, int]:
    """Room for somewhat more and longer sentences, so these sizes need no graphs of their own."""
    return sentences + sentences // 4, 1 << (max(longest, 1) * 3 // 2).bit_length()
