"""Rotary positions as an op. `reference.rotary` says what it computes."""

from typing import Any

from torch import Tensor

from .. import kernels
from ..reference import rotary as reference
from . import routing
from .library import Gradients, define


def fits(table: Tensor, head_dim: int) -> bool:
    return table.shape[-1] == head_dim and head_dim % 2 == 0


def _rotate(qkv: Tensor, table: Tensor, kind: int, backward: bool, launch: bool = True) -> Tensor:
    out = qkv.new_empty(qkv.shape)
    if launch and qkv.numel():
        n_rows, heads = qkv.numel() // qkv.shape[-1], qkv.shape[-1] // (3 * table.shape[-1])
        run = kernels.rotary.launch(n_rows, heads, table.shape, kind, backward, in_place=False)
        run(out, qkv.contiguous(), table.contiguous())
    return out


def _save(ctx: Any, out: Tensor, qkv: Tensor, table: Tensor, kind: int, backward: bool) -> None:
    ctx.save_for_backward(table)
    ctx.options = (kind, not backward)


def _gradients(ctx: Any, d_out: Tensor) -> Gradients:
    return {"qkv": _op(d_out, *ctx.saved_tensors, *ctx.options)}


_op = define(
    "rotate(Tensor qkv, Tensor table, int kind, bool backward) -> Tensor",
    _rotate,
    _save,
    _gradients,
)


def rotate(qkv: Tensor, table: Tensor, kind: int, heads: int) -> Tensor:
    if table.shape[:-2] != qkv.shape[:-1] or not fits(table, qkv.shape[-1] // (3 * heads)):
        shapes = f"{tuple(table.shape)} do not fit {heads} heads in {tuple(qkv.shape)}"
        raise ValueError(f"rotary angles of shape {shapes}")
    limit = "the angles require a gradient" if table.requires_grad else None
    if routing.use_kernel("rotary", qkv, limit):
        return _op(qkv, table, kind, False)
    return reference.explicit(qkv, table, kind)
