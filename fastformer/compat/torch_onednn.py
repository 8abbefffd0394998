"""The matmuls of the oneDNN inside torch. Ask `onednn_takes` before any other function here."""

import platform

import torch
from torch import Tensor

from . import names
from .probes import first_missing


def _support_query(dtype: torch.dtype) -> str | None:
    """The op that says whether this CPU has instructions for a dtype of 16 bits."""
    if dtype == torch.bfloat16:
        return "_is_mkldnn_bf16_supported"
    return "_is_mkldnn_fp16_supported" if dtype == torch.float16 else None


def _has_onednn() -> bool:
    """Only x86-64 is tested."""
    return torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def onednn_obstacle(dtype: torch.dtype) -> str | None:
    """Which op for that dtype is gone, in a build of torch that should have it."""
    ops = [*(names.INT8_OPS if dtype == torch.int8 else names.PACKED_OPS), _support_query(dtype)]
    return first_missing(*filter(None, ops)) if _has_onednn() else None


def onednn_takes(dtype: torch.dtype) -> bool:
    """Whether torch's oneDNN has fast matmuls of that dtype here."""
    if not _has_onednn() or onednn_obstacle(dtype):
        return False
    query = _support_query(dtype)
    return query is None or bool(getattr(torch.ops.mkldnn, query)())


def onednn_pack(weight: Tensor) -> Tensor:
    """In the layout for some dozens of rows, which serves any number well. One row's does not."""
    if weight.dtype == torch.int8:
        return torch.ops.onednn.qlinear_prepack(weight, [64, weight.shape[1]])
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)


def onednn_linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, function: str, variant: str
) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, function, [], variant)


def onednn_int8_linear(x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """Into float32. `x` is uint8: with int8, oneDNN may take a loop 1,000 times as slow."""
    matmul = torch.ops.onednn.qlinear_pointwise.default
    return matmul(x, 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], "")
