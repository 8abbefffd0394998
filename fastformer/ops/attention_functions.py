"""The two public attention functions: their checks, and their shapes brought to the op's."""

import math

import torch
from torch import Tensor

from .arguments import check_device, check_floating, check_tensor
from .attention import MAX_WINDOW, PackedSequences, Visibility, attend
from .host import upload


def check_mask_dtype(name: str, mask: Tensor) -> None:
    check_tensor(name, mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be boolean or floating-point, got {mask.dtype}")


def visibility(mask: Tensor | None, padding: Tensor | None, causal: bool) -> Visibility:
    """Give each mask the cheapest form that means the same.

    `mask` has four axes, where True keeps. `padding` is (batch, keys), where True hides. Either
    may be a float, which is added to the scores.
    """
    if padding is not None and padding.is_floating_point():
        bias, padding = padding[:, None, None, :], None
        if mask is None:
            mask = bias
        else:
            mask = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias
    return Visibility(mask, padding, causal)


def _check_operands(names: tuple[str, ...], q: Tensor, k: Tensor, v: Tensor, min_dim: int) -> None:
    for name, tensor in zip(names, (q, k, v)):
        check_floating(name, tensor, min_dim)
        check_device(name, tensor, q.device)
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(
            f"{names[0]} and {names[1]} must have one head dimension, "
            f"got {q.shape[-1]} and {k.shape[-1]}"
        )


def _checked_window(window: int | None) -> int | None:
    if window is None:
        return None
    if isinstance(window, bool) or not hasattr(window, "__index__"):
        raise TypeError(f"window must be one integer, the reach to either side, got {window!r}")
    if window < 0:
        raise ValueError(f"window must be at least 0, or None for no window, got {window}")
    return min(int(window), MAX_WINDOW)


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(size == 1 or size == full for size, full in pairs)


def _four_axes(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Merge the axes before the heads into one, which stays 1 for a tensor that has none."""
    if x.dim() <= 3:
        return x[(None,) * (4 - x.dim())]
    if len(batch) == 1:
        return x
    return x.expand(*batch, *x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])


def _head_counts(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[int, int]:
    """The numbers of query heads and of key heads to which the three broadcast."""
    counts = [x.shape[-3] if x.dim() > 2 else 1 for x in (q, k, v)]
    heads = counts[0] if counts[0] != 1 else counts[1] if counts[1] != 1 else counts[2]
    if any(n != heads and n != 1 and not (grouped and n and heads % n == 0) for n in counts):
        rule = "divide the query's" if grouped else "equal the query's, or pass enable_gqa=True"
        raise ValueError(f"query, key and value have {counts} heads: the last two must {rule}")
    return heads, counts[1] if counts[1] == counts[2] else heads


def _with_heads(x: Tensor, batch: int, heads: int) -> Tensor:
    if x.shape[1] != 1 and x.shape[1] != heads:
        x = x.repeat_interleave(heads // x.shape[1], 1)
    return x if x.shape[:2] == (batch, heads) else x.expand(batch, heads, -1, -1)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """Torch's function of this name, plus key padding and a window.

    All masks may be combined. A float mask is added to the scores. A query that sees no key gives
    zeros.

    Args:
        query, key, value: (..., heads, length, dim).
        attn_mask: Broadcasts to the scores. True keeps a key.
        dropout_p: It applies whenever it is positive, so pass 0 outside training.
        is_causal: Query i sees the keys up to i.
        scale: Of the scores. By default `dim ** -0.5`.
        enable_gqa: Lets `key` and `value` have fewer heads than `query`.
        key_padding_mask: (batch, keys). True hides a key, as in `nn.MultiheadAttention`.
        window: Query i sees only the keys from i - window to i + window.

    Example:
        >>> x, padding = torch.randn(2, 4, 3, 16), torch.tensor([[0, 0, 0], [0, 1, 1]]).bool()
        >>> y = scaled_dot_product_attention(x, x, x, dropout_p=0.1, key_padding_mask=padding)
    """
    _check_operands(("query", "key", "value"), query, key, value, min_dim=2)
    n_queries, n_keys = query.shape[-2], key.shape[-2]
    if value.shape[-2] != n_keys:
        raise ValueError(f"key has {n_keys} rows, and value has {value.shape[-2]}")
    heads, key_heads = _head_counts(query, key, value, enable_gqa)
    batch = tuple(query.shape[:-3])
    if key.shape[:-3] != batch or value.shape[:-3] != batch:
        batch = tuple(torch.broadcast_shapes(batch, key.shape[:-3], value.shape[:-3]))
    rank = max(query.dim(), key.dim(), value.dim())
    rows = (*batch, heads, n_queries)[-(rank - 1) :]

    mask, padding = attn_mask, key_padding_mask
    if mask is not None:
        check_mask_dtype("attn_mask", mask)
        check_device("attn_mask", mask, query.device)
        if not _broadcasts(mask.shape, (*rows, n_keys)):
            raise ValueError(
                f"attn_mask has shape {tuple(mask.shape)}, "
                f"which does not broadcast to the scores' {(*rows, n_keys)}"
            )
        mask = _four_axes(mask, batch)
    if padding is not None:
        check_mask_dtype("key_padding_mask", padding)
        check_device("key_padding_mask", padding, query.device)
        expected = (*(rows[:1] if rank == 3 else batch), n_keys)
        if padding.shape != expected:
            raise ValueError(
                f"key_padding_mask has shape {tuple(padding.shape)}, expected {expected}"
            )

    q, k, v = (_four_axes(x, batch) for x in (query, key, value))
    size = math.prod(batch)
    q, k, v = (
        _with_heads(q, size, heads),
        _with_heads(k, size, key_heads),
        _with_heads(v, size, key_heads),
    )
    if rank == 3 and padding is not None:  # the one leading axis is then the batch
        q, k, v = (_with_heads(x, 1, heads).transpose(0, 1) for x in (q, k, v))
        mask, size = None if mask is None else mask.transpose(0, 1), heads
    if padding is not None:
        padding = padding.reshape(size, n_keys)
    elif mask is not None and mask.dtype == torch.bool and mask.shape[1:3] == (1, 1):
        padding, mask = ~mask[:, 0, 0].expand(size, n_keys), None
    seen = visibility(mask, padding, is_causal)._replace(window=_checked_window(window))
    out = attend(q, k, v, seen, dropout_p=dropout_p, scale=scale)
    return out if rank == 4 else out.reshape(*rows, value.shape[-1])


def _check_starts(name: str, starts: Tensor, longest: int, tokens: Tensor) -> None:
    check_tensor(f"cu_seqlens_{name}", starts)
    if starts.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seqlens_{name} must be int32 or int64, got {starts.dtype}")
    if starts.dim() != 1 or len(starts) == 0:
        raise ValueError(
            f"cu_seqlens_{name} must have shape (batch + 1,), got {tuple(starts.shape)}"
        )
    if starts.device.type != "cpu":
        check_device(f"cu_seqlens_{name}", starts, tokens.device)
    elif not torch.compiler.is_compiling():
        lengths = starts.diff(prepend=starts[:1])
        if starts[0] != 0 or lengths.min() < 0 or starts[-1] > len(tokens):
            raise ValueError(
                f"cu_seqlens_{name} must rise from 0 to at most {len(tokens)} tokens, got {starts}"
            )
        if lengths.max() > longest:
            raise ValueError(f"max_seqlen_{name} is {longest}, but one length is {lengths.max()}")


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """Attention within each of many sequences that lie end to end.

    Args:
        q, k, v: (tokens, heads, dim). `k` and `v` may have fewer heads than `q`.
        cu_seqlens_q, cu_seqlens_k: Sequence i has the rows from entry i up to entry i + 1, and rows
            after the last give zeros. On a GPU they are not checked, since the host would wait. For
            self-attention, passing one tensor twice allows a cheaper backward pass.
        max_seqlen_q, max_seqlen_k: At least the longest sequence's length.
        dropout_p, is_causal, scale, window: As in `scaled_dot_product_attention`, by the positions
            within a sequence.

    Example:
        >>> x, starts = torch.randn(14, 4, 16), torch.tensor([0, 10, 14])
        >>> y = varlen_attention(x, x, x, starts, starts, 10, 10)
    """
    _check_operands(("q", "k", "v"), q, k, v, min_dim=3)
    if not q.dim() == k.dim() == v.dim() == 3 or k.shape[:2] != v.shape[:2]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v must be (tokens, heads, dim), with k like v, got {shapes}")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"the {k.shape[1]} heads of k must divide the {q.shape[1]} heads of q")
    _check_starts("q", cu_seqlens_q, max_seqlen_q, q)
    _check_starts("k", cu_seqlens_k, max_seqlen_k, k)
    query_starts = key_starts = upload(cu_seqlens_q, q.device).int().contiguous()
    if cu_seqlens_k is not cu_seqlens_q:  # one tensor is how the kernels know self-attention
        key_starts = upload(cu_seqlens_k, k.device).int().contiguous()
    sequences = PackedSequences(query_starts, key_starts, max_seqlen_q, max_seqlen_k)
    if len(cu_seqlens_q) != len(cu_seqlens_k):
        raise ValueError(
            f"cu_seqlens_q has {len(cu_seqlens_q)} entries, and cu_seqlens_k {len(cu_seqlens_k)}"
        )
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    seen = Visibility(causal=is_causal, sequences=sequences, window=_checked_window(window))
    return attend(q, k, v, seen, dropout_p=dropout_p, scale=scale)[0].transpose(0, 1)
