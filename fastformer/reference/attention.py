"""Attention on (batch, heads, rows, dim) tensors.

`mask` broadcasts to the scores: True keeps, and a float is added. `padding` is (batch, keys), and
True hides. Causality is aligned top-left. A query that sees no key attends to nothing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat import in_forward_mode
from .dropout import draws_cheaply
from .dropout import dropout as drop
from .visibility import Visibility


def merge_masks(
    q: Tensor, k: Tensor, mask: Tensor | None, padding: Tensor | None, causal: bool
) -> Tensor | None:
    """One dense mask that says it all, or None if nothing is hidden."""
    keep = None if padding is None else ~padding[:, None, None, :]
    if causal:
        lower = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
        keep = lower if keep is None else keep & lower
    if mask is None or keep is None:
        return keep if mask is None else mask
    return mask & keep if mask.dtype == torch.bool else torch.where(keep, mask, -torch.inf)


def with_distances(
    q: Tensor, k: Tensor, mask: Tensor | None, distances: Tensor | None
) -> Tensor | None:
    """`mask` plus the (heads, 2 * reach + 1) bias by distance, if there is one."""
    if distances is None:
        return mask
    reach = distances.shape[1] // 2
    queries, keys = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
    slots = (keys - queries[:, None]).clamp(-reach, reach) + reach
    bias = distances.index_select(1, slots.flatten()).view(1, len(distances), *slots.shape)
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


def with_window_and_distances(
    q: Tensor, k: Tensor, mask: Tensor | None, distances: Tensor | None, window: int | None
) -> Tensor | None:
    """`with_distances`, and without the keys that are further than `window` from their query."""
    lengths = (q.shape[-2], k.shape[-2])
    # Under a compiler, a look at the lengths would tie its graph to one side of the window.
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if window is not None and (traced or max(lengths) > window + 1):
        queries, keys = (torch.arange(length, device=q.device) for length in lengths)
        near = (keys - queries[:, None]).abs()[None, None] <= window
        if mask is None:
            mask = near
        else:
            mask = mask & near if mask.dtype == torch.bool else mask.where(near, -torch.inf)
    return with_distances(q, k, mask, distances)


def dense_mask(q: Tensor, k: Tensor, visibility: Visibility) -> Tensor | None:
    """All that hides or biases a padded batch's keys, or None if nothing does."""
    mask, padding, causal, _, distances, window = visibility
    mask = with_window_and_distances(q, k, mask, distances, window)
    return merge_masks(q, k, mask, padding, causal)


def additive_mask(q: Tensor, k: Tensor, visibility: Visibility) -> Tensor | None:
    """`dense_mask`, as torch's attention takes it with no copy.

    Its memory-efficient back end and its maths both give zeros for a query that sees no key.
    """
    if (mask := dense_mask(q, k, visibility)) is None:
        return None
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    keys = k.shape[2]
    return F.pad(mask.to(q.dtype).expand(*mask.shape[:-1], keys), (0, -keys % 16))[..., :keys]


def ungroup(x: Tensor, heads: int) -> Tensor:
    """Grouped keys or values, with a head for each head of the queries."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def weights(
    q: Tensor, k: Tensor, mask: Tensor | None, padding: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """The softmax of the scores, before dropout."""
    scores = (q * scale) @ ungroup(k, q.shape[1]).mT
    mask = merge_masks(q, k, mask, padding, causal)
    if mask is None:
        return scores.softmax(-1)
    mask, blind = open_blind_rows(mask, scores.dtype)
    if mask.dtype == torch.bool:  # an add has a free backward, which a select has not
        mask = torch.zeros_like(mask, dtype=scores.dtype).masked_fill(~mask, -torch.inf)
    return (scores + mask).softmax(-1) * ~blind


def open_blind_rows(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Unmask the rows that hide every key, whose softmax would be NaN, and say which they are."""
    if mask.dtype == torch.bool:
        blind = ~mask.any(-1, keepdim=True)
        return mask | blind, blind
    mask = mask.to(dtype)
    blind = mask.isneginf().all(-1, keepdim=True)
    return mask.masked_fill(blind, 0), blind


def explicit(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    padding: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    dropout: Tensor | None = None,
) -> Tensor:
    """Matmul, softmax, matmul. `dropout` multiplies the weights: 0 or 1 / (1 - p)."""
    attended = weights(q, k, mask, padding, causal, q.shape[-1] ** -0.5 if scale is None else scale)
    if dropout is not None:
        attended = (attended * dropout).to(attended.dtype)
    return attended @ ungroup(v, q.shape[1])


def fallback(
    q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scale: float, dropout_p: float
) -> Tensor:
    """For sequences that are not packed."""
    mask, padding, causal, _, distances, window = visibility
    mask = with_window_and_distances(q, k, mask, distances, window)
    # With dropout, torch's CPU path is the explicit maths too, in float32. Of SDPA's back ends,
    # that one alone has a forward mode.
    forward_mode = not torch.compiler.is_compiling() and in_forward_mode()
    if forward_mode or (dropout_p and draws_cheaply(q)):
        wide = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k, v)]
        with torch.autocast("cpu", enabled=False):
            attended = drop(weights(wide[0], wide[1], mask, padding, causal, scale), dropout_p)
            return (attended @ ungroup(wide[2], q.shape[1])).to(q.dtype)
    blind = None
    if mask is not None or padding is not None:
        mask, causal = merge_masks(q, k, mask, padding, causal), False
        assert mask is not None
        # Torch's CPU kernels already give zeros for such rows. Its other back ends differ.
        if q.device.type != "cpu" or torch.compiler.is_exporting():
            # They also want a whole, unit-stride key axis.
            mask = mask.expand(*mask.shape[:-1], k.shape[2]).contiguous()
            mask, blind = open_blind_rows(mask, q.dtype)
        elif mask.is_floating_point():
            mask = mask.to(q.dtype)
    grouped = q.shape[1] != k.shape[1]
    out = F.scaled_dot_product_attention(
        q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=bool(grouped)
    )
    return out if blind is None else out.masked_fill(blind, 0)
