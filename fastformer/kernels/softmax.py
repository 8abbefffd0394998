"""A long row's maximum and sum of exponentials, in one sweep and with no barrier inside it.

Each group of eight logits, which one thread holds, keeps its own pair until the end. So a logit
costs one exponential, and an eighth of another.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# A finite start keeps `x - maximum` from being inf - inf while nothing has been seen.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def start_softmax(BLOCK: tl.constexpr):
    return tl.full((BLOCK // 8,), LOWEST, tl.float32), tl.zeros((BLOCK // 8,), tl.float32)


@triton.jit
def absorb(state, groups):
    """`groups` is (BLOCK // 8, 8). Which eight logits form a group does not matter."""
    maxima = tl.maximum(state[0], tl.max(groups, 1))
    totals = state[1] * tl.exp2((state[0] - maxima) * LOG2_E)
    return maxima, totals + tl.sum(tl.exp2((groups - maxima[:, None]) * LOG2_E), 1)


@triton.jit
def combine(state):
    maximum = tl.max(state[0])
    return maximum, tl.sum(state[1] * tl.exp2((state[0] - maximum) * LOG2_E))
