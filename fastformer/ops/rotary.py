"""Rotary positions as an op. `reference.rotary` says what it computes."""

import torch
from torch import Tensor

from .. import kernels
from ..reference import rotary as reference
from . import routing
from .library import Context, Gradients, define, needs_dispatcher

_Context = Context[tuple[Tensor], tuple[int, bool, int]]


def _rotate(
    qkv: Tensor, table: Tensor, kind: int, backward: bool, group: int = 1, launch: bool = True
) -> Tensor:
    out = qkv.new_empty(qkv.shape)
    if launch and qkv.numel():
        n_rows, keys = qkv.numel() // qkv.shape[-1], qkv.shape[-1] // table.shape[-1] // (group + 2)
        run = kernels.rotary.launch(n_rows, group * keys, table.shape, kind, backward, False, keys)
        run(out, qkv.contiguous(), table.contiguous())
    return out


def _save(
    ctx: _Context, out: Tensor, qkv: Tensor, table: Tensor, kind: int, backward: bool, group: int
) -> None:
    ctx.save_for_backward(table)
    ctx.settings = (kind, not backward, group)


def _gradients(ctx: _Context, d_out: Tensor) -> Gradients:
    return {"qkv": _op(d_out, *ctx.saved_tensors, *ctx.settings)}


_op = define(
    "rotate(Tensor qkv, Tensor table, int kind, bool backward, int group=1) -> Tensor",
    _rotate,
    _save,
    _gradients,
)


def check_shapes(qkv: Tensor, table: Tensor, heads: int, kv_heads: int) -> None:
    dim = table.shape[-1]
    if (
        qkv.shape != (*table.shape[:-2], (heads + 2 * kv_heads) * dim)
        or dim % 2
        or heads % kv_heads
    ):
        shapes = f"{tuple(table.shape)} do not fit {heads} heads in {tuple(qkv.shape)}"
        raise ValueError(f"rotary tables of shape {shapes}")


def fallback(qkv: Tensor, table: Tensor, kind: int, group: int) -> Tensor:
    traced = torch.is_grad_enabled() or needs_dispatcher(qkv) or routing.transform_obstacle()
    if not traced and qkv.dtype == table.dtype == torch.float32:
        return reference.without_temporaries(qkv, table, kind, group)
    return reference.explicit(qkv, table, kind, group)


def rotate(qkv: Tensor, table: Tensor, kind: int, heads: int, kv_heads: int = 0) -> Tensor:
    """By default, K and V have as many heads as Q."""
    kv_heads = kv_heads or heads
    check_shapes(qkv, table, heads, kv_heads)
    limit = "the rotary tables require a gradient" if table.requires_grad else None
    if routing.use_kernel("rotary", qkv, limit):
        return _op(qkv, table, kind, False, heads // kv_heads)
    return fallback(qkv, table, kind, heads // kv_heads)
