"""Attention for inference on the CPU, a sequence at a time.

It takes half the time of padding the sequences again, since nothing is gathered. A short sequence's
time goes to the ops' set-up, so its Q, K and V take one view each, and the layers share the bias.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference.attention import merge_masks, with_window_and_distances

_MOST_FOR_MATMULS = 64  # keys, up to which two batched matmuls beat SDPA
_UNREAD = torch.empty((), dtype=torch.float32, device="cpu")  # `baddbmm` wants it even at beta=0


class SequenceAttention:
    """Serves all the layers of one call that see the same keys."""

    def __init__(
        self, query_lengths: Sequence[int], key_lengths: Sequence[int], causal: bool,
        distances: Tensor | None, window: int | None,
    ) -> None:  # fmt: skip
        self.lengths, self.bias = [*zip(query_lengths, key_lengths, strict=True)], None
        self.rows = sum(query_lengths), sum(key_lengths)
        if causal or distances is not None or window is not None:
            # What depends on positions alone is the same for all sequences, from the top left.
            q, k = (torch.empty(max(own), 0, device="cpu") for own in (query_lengths, key_lengths))
            bias = with_window_and_distances(q, k, None, distances, window)
            if (bias := merge_masks(q, k, bias, None, causal)) is not None:
                bias = torch.where(bias, 0.0, -torch.inf) if bias.dtype == torch.bool else bias
                self.bias = bias.view(bias.shape[:-2].numel(), *bias.shape[-2:])

    def __call__(
        self,
        q: Tensor,
        kv: Tensor | None,
        heads: int,
        scale: float | None,
        kv_heads: int = 0,
    ) -> Tensor:
        """Without `kv`, `q` holds Q, K and V side by side. The result has the rows of `q`."""
        q, kv_heads = q.contiguous(), kv_heads or heads
        in_a_row, kv = (heads + 2 * kv_heads, q) if kv is None else (heads, kv.contiguous())
        q_width, kv_width = q.shape[-1], kv.shape[-1]
        dim, rest = divmod(q_width, in_a_row)
        if rest:
            raise ValueError(
                f"a width of {q_width * heads // in_a_row} does not divide into {heads} heads"
            )
        # `as_strided` would read on beyond a tensor's end, as far as its storage goes.
        if (rows := (q.numel() // q_width, kv.numel() // kv_width)) != self.rows:
            raise ValueError(
                f"the sequences have {self.rows} queries and keys, but there are {rows}"
            )
        inner, scale = kv_heads * dim, dim**-0.5 if scale is None else scale
        bias = None if self.bias is None else self.bias.to(q.dtype)
        # K and V end a row, whether or not Q comes before them.
        q_at, k_at, outs = q.storage_offset(), kv.storage_offset() + kv_width - 2 * inner, []
        for n, m in self.lengths:
            queries = q.as_strided((heads, n, dim), (dim, q_width, 1), q_at)
            transposed_keys = kv.as_strided((kv_heads, dim, m), (dim, 1, kv_width), k_at)
            values = kv.as_strided((kv_heads, m, dim), (dim, kv_width, 1), k_at + inner)
            added = None if bias is None else bias[:, :n, :m]
            outs.append(_attend(queries, transposed_keys, values, added, scale).transpose(0, 1))
            q_at, k_at = q_at + n * q_width, k_at + m * kv_width
        return (torch.cat(outs) if len(outs) > 1 else outs[0]).reshape(*q.shape[:-1], heads * dim)


def _attend(
    q: Tensor, transposed_k: Tensor, v: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    grouped = len(q) != len(v)
    if v.shape[1] <= _MOST_FOR_MATMULS and q.dtype is torch.float32 and not grouped:
        start, beta = (_UNREAD, 0) if bias is None else (bias, 1)
        return torch.baddbmm(start, q, transposed_k, beta=beta, alpha=scale).softmax(-1).bmm(v)
    mask = None if bias is None else bias[None]
    return F.scaled_dot_product_attention(
        q[None], transposed_k.mT[None], v[None], mask, scale=scale, enable_gqa=grouped
    )[0]
