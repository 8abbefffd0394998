"""The two CUDA ops of a decoding step. `reference.decoding` says what they compute."""

import torch
from torch import Tensor

from ..kernels import extension
from ..reference import decoding as reference
from . import routing
from .attention import MAX_HEAD_DIM
from .library import define
from .vocabulary import with_dense_rows

MAX_CANDIDATES = 256  # selection takes one round per candidate, so a sort wins well before this


def _attend(
    qkv: Tensor,
    cache: Tensor,
    origins: Tensor,
    step: Tensor,
    scale: float | None = None,
    distances: Tensor | None = None,
    launch: bool = True,
) -> Tensor:
    out = qkv.new_empty(qkv.shape[0], qkv.shape[1] // 3)
    if launch:
        scale = cache.shape[-1] ** -0.5 if scale is None else scale
        extension.cached_attention(out, qkv, cache, origins, step, scale, distances)
    return out


def _select(
    logits: Tensor,
    scores: Tensor,
    k: int,
    banned: list[int],
    normalize: bool = True,
    normalizers: Tensor | None = None,
    launch: bool = True,
) -> tuple[Tensor, Tensor]:
    shape = (scores.shape[0], k)
    outputs = scores.new_empty(shape), scores.new_empty(shape, dtype=torch.int64)
    if launch:
        extension.beam_topk(outputs, logits, scores, k, banned, normalize, normalizers)
    return outputs


_cached_attention = define(
    "cached_attention(Tensor qkv, Tensor(a!) cache, Tensor origins, Tensor step, "
    "float? scale=None, Tensor? distances=None) -> Tensor",
    _attend,
)
_beam_topk = define(
    "beam_topk(Tensor logits, Tensor scores, int k, int[] banned, bool normalize=True, "
    "Tensor? normalizers=None) -> (Tensor, Tensor)",
    _select,
)


def _expect(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, like: Tensor
) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, like.device):
        raise ValueError(
            f"{name} is {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}, "
            f"expected {dtype} {shape} on {like.device}"
        )


def cached_attention(
    qkv: Tensor,
    cache: Tensor,
    origins: Tensor,
    step: Tensor,
    scale: float | None = None,
    distances: Tensor | None = None,
) -> Tensor:
    rows, positions, _, heads, dim = cache.shape
    _expect("qkv", qkv, (rows, 3 * heads * dim), cache.dtype, cache)
    _expect("origins", origins, (rows, positions), torch.int32, cache)
    _expect("step", step, (1,), torch.int64, cache)
    if distances is not None:
        wide = torch.promote_types(cache.dtype, torch.float32)
        _expect("distances", distances, (heads, distances.shape[-1] | 1), wide, cache)
    if not cache.is_contiguous():
        raise ValueError(f"cache must be contiguous, got strides {cache.stride()}")
    limit = f"head dimension {dim} is over {MAX_HEAD_DIM}" if dim > MAX_HEAD_DIM else None
    if scale is not None and not scale > 0:
        limit = f"the scale is {scale}"
    if routing.use_kernel("cached_attention", qkv, limit, cuda_cpp=True):
        bias = None if distances is None else distances.contiguous()
        return _cached_attention(qkv.contiguous(), cache, origins.contiguous(), step, scale, bias)
    return reference.cached_attention(qkv, cache, origins, step, scale, distances)


def beam_topk(
    logits: Tensor,
    scores: Tensor,
    k: int,
    banned: list[int],
    normalize: bool = True,
    normalizers: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    rows, vocab_size = logits.shape
    wide = torch.promote_types(logits.dtype, torch.float32)
    _expect("scores", scores, (len(scores), rows // max(len(scores), 1)), wide, logits)
    if normalizers is not None:
        _expect("normalizers", normalizers, (rows, 2), wide, logits)
        normalizers = normalizers.contiguous()
    if not 1 <= k <= scores.shape[1] * vocab_size or len(banned) > 2:
        raise ValueError(f"cannot take {k} of {vocab_size} words with {len(banned)} of them banned")
    limit = f"{k} candidates are over {MAX_CANDIDATES}" if k > MAX_CANDIDATES else None
    if routing.use_kernel("beam_topk", logits, limit, cuda_cpp=True):
        return _beam_topk(
            with_dense_rows(logits), scores.contiguous(), k, banned, normalize, normalizers
        )
    return reference.beam_topk(logits, scores, k, banned, normalize, normalizers)
