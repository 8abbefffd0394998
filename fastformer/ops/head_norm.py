"""An RMSNorm over each head of Q and K, and then their rotary positions, as one op."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..reference.rotary import norm_heads
from . import rotary, routing
from .library import Context, Gradients, define


class Settings(NamedTuple):
    kind: int  # which of the rotary tables
    heads: int
    kv_heads: int
    eps: float
    offset: bool  # whether one is added to the weights


def _launch(
    qkv: Tensor, table: Tensor, settings: Settings, backward: bool
) -> "kernels.launching.Launch":
    kind, heads, kv_heads, eps, offset = settings
    sizes = (qkv.numel() // qkv.shape[-1], heads, kv_heads, table.shape)
    return kernels.head_norm.launch(qkv.device, *sizes, kind, eps, offset, backward)


def _forward(
    qkv: Tensor, table: Tensor, query_weight: Tensor, key_weight: Tensor,
    kind: int, heads: int, kv_heads: int, eps: float, offset: bool, launch: bool = True,
) -> Tensor:  # fmt: skip
    out = qkv.new_empty(qkv.shape)
    if launch and qkv.numel():
        run = _launch(qkv, table, Settings(kind, heads, kv_heads, eps, offset), backward=False)
        run(out, qkv, table, query_weight, key_weight)
    return out


def _backward(
    d_out: Tensor, qkv: Tensor, table: Tensor, query_weight: Tensor, key_weight: Tensor,
    kind: int, heads: int, kv_heads: int, eps: float, offset: bool, launch: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of `qkv`, and in float32 those of the two weights."""
    d_qkv = d_out.clone(memory_format=torch.contiguous_format)  # the kernel works in place
    if not (launch and qkv.numel()):
        return d_qkv, qkv.new_zeros(2, len(key_weight), dtype=torch.float32)
    run = _launch(qkv, table, Settings(kind, heads, kv_heads, eps, offset), backward=True)
    partials = qkv.new_empty(run.grid[0], 2, len(key_weight), dtype=torch.float32)
    run(d_qkv, partials, qkv, table, query_weight, key_weight)
    return d_qkv, partials.sum(0)


_Context = Context[tuple[Tensor, ...], Settings]


def _save(
    ctx: _Context, out: Tensor, qkv: Tensor, table: Tensor, query_weight: Tensor,
    key_weight: Tensor, kind: int, heads: int, kv_heads: int, eps: float, offset: bool,
) -> None:  # fmt: skip
    ctx.save_for_backward(qkv, table, query_weight, key_weight)
    ctx.settings = Settings(kind, heads, kv_heads, eps, offset)


def _gradients(ctx: _Context, d_out: Tensor) -> Gradients:
    inputs = ctx.saved_tensors
    d_qkv, d_weights = _backward_op(d_out, *inputs, *ctx.settings)
    d_queries, d_keys = d_weights.to(inputs[-1].dtype).unbind()
    return {"qkv": d_qkv, "query_weight": d_queries, "key_weight": d_keys}


_INPUTS = (
    "Tensor qkv, Tensor table, Tensor query_weight, Tensor key_weight, int kind, int heads, "
    "int kv_heads, float eps, bool offset"
)
_forward_op = define(f"norm_and_rotate({_INPUTS}) -> Tensor", _forward, _save, _gradients)
_backward_op = define(
    f"norm_and_rotate_backward(Tensor d_out, {_INPUTS}) -> (Tensor, Tensor)", _backward
)


def norm_and_rotate(
    qkv: Tensor, table: Tensor, query_weight: Tensor, key_weight: Tensor, settings: Settings
) -> Tensor:
    """`qkv` and `table` are as `rotary.rotate` takes them."""
    (kind, heads, kv_heads, eps, offset), weights = settings, (query_weight, key_weight)
    rotary.check_shapes(qkv, table, heads, kv_heads)
    if any(weight.shape != table.shape[-1:] or weight.device != qkv.device for weight in weights):
        raise ValueError(
            f"the norms of heads of {table.shape[-1]} need as many weights, on {qkv.device}"
        )
    limit = "the rotary tables require a gradient" if table.requires_grad else None
    if query_weight.dtype is not key_weight.dtype or key_weight.dtype not in routing.KERNEL_DTYPES:
        limit = "the weights of the heads' norms are float64, or differ in dtype"
    if routing.use_kernel("rotary", qkv, limit):
        return _forward_op(*[x.contiguous() for x in (qkv, table, *weights)], *settings)
    normed = norm_heads(qkv, *weights, heads, eps, offset)
    return rotary.fallback(normed, table, kind, heads // kv_heads)
