"""Drawing tokens. The random numbers come from outside, so that a graph needs no generator."""

import torch
from torch import Tensor

from .options import Sampling


def draw(scores: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    """(rows, 1) tokens, from each row's log-probabilities and its `uniform` number in [0, 1)."""
    temperature, top_k, top_p = sampling
    tokens = None
    if top_k is not None:
        scores, tokens = scores.topk(min(top_k, scores.shape[1]))
    elif top_p < 1:
        scores, tokens = scores.sort(descending=True)
    # In float32, a parallel sum's rounding could give a share to a token that is banned.
    wide = scores if scores.is_mps else scores.double()
    shares = (wide / temperature).softmax(-1)
    totals = shares.cumsum(-1)
    if top_p < 1:
        totals = (shares * (totals - shares < top_p)).cumsum(-1)
    places = torch.searchsorted(totals, (1 - uniform) * totals[:, -1:])
    places = places.clamp(max=scores.shape[1] - 1)  # only NaN leads past the end
    return places if tokens is None else tokens.gather(1, places)
