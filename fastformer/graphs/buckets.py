"""The sizes that a graph is captured at."""

import math

_PER_DOUBLING = 5  # steps of 15%, so about 7% of a batch is filler
_MULTIPLE = 8
SMALL_BATCH = 256  # up to so many tokens a GPU mostly waits for the weights, so filler is cheap


def bucket(tokens: int) -> int:
    """The smallest bucket that holds `tokens`. Powers of two are buckets."""
    step = math.floor(_PER_DOUBLING * math.log2(max(tokens, 1)))
    while (size := math.ceil(2 ** (step / _PER_DOUBLING) / _MULTIPLE) * _MULTIPLE) < tokens:
        step += 1
    return size


def coarse_bucket(tokens: int) -> int:
    """For serving, where small batches come in every size."""
    return max(rounded(tokens), 16) if tokens <= SMALL_BATCH else bucket(tokens)


def rounded(count: int) -> int:
    """Up to 1, 2, 3, 4, 6, 8, 12 and so on: exact for usual batch sizes, and else within a half.

    The attention's tiles follow tokens over sequences, so a graph has no room to spare for them.
    """
    power = 1 << max(count - 1, 0).bit_length()
    return power * 3 // 4 if power > 2 and power * 3 // 4 >= count else power
