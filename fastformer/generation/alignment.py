"""When each token is spoken, from the cross-attention's weights of the heads that follow the audio.

The arithmetic is that of transformers, ties and NaN included, since the path can jump on either.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor


def median_filter(x: Tensor, width: int) -> Tensor:
    """Along the last of 2 axes, with mirrored ends. NaN counts as the largest, as in a sort."""
    half, size = width // 2, x.shape[1]
    if size <= half:
        return x
    padded = F.pad(x, (half, half), mode="reflect").nan_to_num_(torch.inf, torch.inf, -torch.inf)
    # Whole shifted copies are compared at once, which is many times faster than a sort of each
    # window. Each round takes out the largest, until that is the median.
    left = [padded[:, shift : shift + size] for shift in range(width)]
    for _ in range(half + 1):
        largest, *others = left
        left = []
        for other in others:
            left.append(torch.minimum(largest, other))
            largest = torch.maximum(largest, other)
    return largest.nan_to_num(torch.nan, torch.nan, -torch.inf)


def affinity(heads: list[Tensor], width: int) -> Tensor:
    """The mean of the heads' (tokens, frames) weights, each standardised by frame and smoothed."""
    if not heads[0].numel():
        return heads[0]
    smoothed = []
    for weights in heads:
        centred = weights - weights.mean(0)
        # The square of a tiny weight is 0 in float32.
        spread = centred.double().square_().mean(0).sqrt_().float()
        smoothed.append(median_filter(centred.div_(spread), width))
    return torch.stack(smoothed).mean(0)


def first_frames(costs: NDArray[np.float32]) -> list[int]:
    """Where the cheapest monotonic path through (tokens, frames) enters each token's row."""
    tokens, frames = costs.shape
    # Row d holds the totals of the cells with token + frame == d, counted from 1, by their token.
    # Those depend on the two rows before, and not on each other.
    totals = np.full((tokens + frames + 1, tokens + 1), np.inf, np.float32)
    totals[0, 0] = 0
    for token in range(1, tokens + 1):
        totals[token + 1 : token + 1 + frames, token] = costs[token - 1]
    with np.errstate(invalid="ignore"):
        for row in range(2, len(totals)):
            first, end = max(1, row - frames), min(tokens + 1, row)
            both, down = totals[row - 2, first - 1 : end - 1], totals[row - 1, first - 1 : end - 1]
            along = totals[row - 1, first:end]
            lesser = np.minimum(both, down)
            totals[row, first:end] += np.where((lesser < along) & (both != down), lesser, along)
    found, token, frame, total = [-1] * tokens, tokens, frames, totals.item
    while token and frame:
        found[token - 1], row = frame - 1, token + frame
        a, b, c = total(row - 2, token - 1), total(row - 1, token - 1), total(row - 1, token)
        if a < b and a < c:
            token, frame = token - 1, frame - 1
        elif b < a and b < c:
            token -= 1
        else:
            frame -= 1
    found[:token] = [-1] * token  # a path that has run out of frames goes on ahead of the first
    return found
