"""The two ops of a decoding step. Their shapes are fixed, and neither reads a value on the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import attention


def cached_attention(
    qkv: Tensor,
    cache: Tensor,
    origins: Tensor,
    step: Tensor,
    scale: float | None = None,
    distances: Tensor | None = None,
    explicit: bool = False,
) -> Tensor:
    """Append each row's key and value at `step`, and attend to positions 0 to `step`.

    `qkv` is (rows, 3 * width) and `cache` (rows, positions, 2, heads, dim). An earlier position t
    of row r lies in the cache's row `origins[r, t]`, or is hidden if that is -1. `distances` is a
    bias, as in `attention`.
    """
    rows, positions, _, heads, dim = cache.shape
    qkv = qkv.view(rows, 1, 3, heads, dim)
    cache.index_copy_(1, step, qkv[:, :, 1:])
    position = torch.arange(positions, device=qkv.device)
    own = torch.arange(rows, device=qkv.device)[:, None]
    # Unused slots may hold NaN, so the current one is read in their place.
    earlier = (position < step) & (origins >= 0)
    slots = torch.where(earlier, origins * positions + position, own * positions + step)
    seen = cache.flatten(0, 1).index_select(0, slots.flatten()).view(cache.shape)
    k, v = seen.permute(2, 0, 3, 1, 4)
    mask = (earlier | (position == step))[:, None, None]
    if distances is not None:
        reach = distances.shape[1] // 2
        bias = distances[None, :, None, (position - step).clamp(-reach, reach) + reach]
        mask = torch.where(mask, bias.to(qkv.dtype), -torch.inf)
    q = qkv[:, :, 0].transpose(1, 2)
    if explicit:
        return attention.explicit(q, k, v, mask, scale=scale).flatten(1)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).flatten(1)


def beam_topk(
    logits: Tensor,
    scores: Tensor,
    k: int,
    banned: list[int],
    normalize: bool = True,
    normalizers: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The `k` best of `scores[sequence, beam] + log_softmax(logits)` per sequence, best first.

    Returns the values, and the indices as `beam * vocab_size + token`. `banned` tokens count in the
    softmax, and score -inf. Without `normalize`, the logits are taken as they are. Given
    (rows, 2) `normalizers`, a row's two are subtracted in turn, in place of the softmax.

    The best of a single beam is the largest logit, and of equal ones the first.
    """
    if normalizers is not None:
        totals = logits - normalizers[:, :1]
        totals.sub_(normalizers[:, 1:]).add_(scores.view(-1, 1))
    elif normalize:
        totals = logits.log_softmax(-1, dtype=scores.dtype).add_(scores.view(-1, 1))
    else:
        totals = logits + scores.view(-1, 1)
    for token in banned:
        totals[:, token] = -torch.inf
    if k > 1 or scores.shape[1] > 1:
        values, indices = totals.view(len(scores), -1).topk(k)
        return values, indices
    # The totals are rounded at the size of the running score, so close logits tie in them.
    allowed = logits.clone() if banned else logits
    for token in banned:
        allowed[:, token] = -torch.inf
    indices = allowed.max(-1, keepdim=True).indices
    return totals.gather(1, indices), indices
