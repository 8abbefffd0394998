"""DeBERTa's attention as an op. `reference.disentangled` says what it computes.

It takes Q, K and V side by side, as (batch, length, width) or packed as (tokens, width), and the
position tables side by side, as (buckets, width).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..reference import disentangled as reference
from ..reference import packed_attention
from ..reference.dropout import dropout as drop
from . import routing, turing
from .arguments import autocast, check_rate, seed_for
from .attention import Visibility, merge_heads, split_inputs
from .library import Context, Gradients, define, trains

MAX_HEAD_DIM = 64  # that of every published DeBERTa


class Settings(NamedTuple):
    heads: int
    position_queries: bool  # whether the tables hold these
    position_keys: bool
    scale: float
    dropout_p: float


Indexing = tuple[Tensor | None, Tensor | None, Tensor | None]  # buckets, starts and padding
_Context = Context[tuple[Tensor | None, ...], tuple[bool, int, Settings]]


def device_limit(x: Tensor) -> str | None:
    """Why the kernels do not serve the device of `x`, though our other kernels do."""
    is_turing = x.is_cuda and turing.is_turing(x.device.index)
    return "on sm_75, Triton's matmuls have no tensor cores" if is_turing else None


def head_limit(dim: int) -> str | None:
    return f"head dimension {dim} is over {MAX_HEAD_DIM}" if dim > MAX_HEAD_DIM else None


def indexing_of(buckets: Tensor | None, keys: Visibility, tables: Tensor | None) -> Indexing:
    assert keys._replace(padding=None, sequences=None).is_plain(), "it heeds padding alone"
    assert tables is None or buckets is not None, "the model gave its memory no buckets"
    starts = None if keys.sequences is None else keys.sequences.query_starts
    padding = None if keys.padding is None else keys.padding.contiguous()
    return None if tables is None else buckets, starts, padding


def _problem(
    qkv: Tensor, tables: Tensor | None, buckets: Tensor | None, starts: Tensor | None,
    longest: int, settings: Settings,
) -> "kernels.disentangled.Problem":  # fmt: skip
    tokens = qkv.numel() // qkv.shape[-1]
    return kernels.disentangled.Problem(
        device=qkv.device,
        dtype=qkv.dtype,
        tokens=tokens,
        sequences=tokens // longest if starts is None else len(starts) - 1,
        packed=starts is not None,
        longest=longest,
        dim=qkv.shape[-1] // (3 * settings.heads),
        positions=0 if tables is None else len(tables),
        reach=0 if buckets is None else len(buckets) // 2,
        **settings._asdict(),
    )


def forward(
    qkv: Tensor, tables: Tensor | None, buckets: Tensor | None, starts: Tensor | None,
    padding: Tensor | None, seed: Tensor | None, longest: int, heads: int,
    position_queries: bool, position_keys: bool, scale: float, dropout_p: float,
    launch: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """On contiguous tensors. Without `starts`, every sequence is `longest` tokens long.

    Returns the output, and the softmax statistics that backward needs.
    """
    out = qkv.new_empty((*qkv.shape[:-1], qkv.shape[-1] // 3))
    stats = qkv.new_empty((heads, 2, *qkv.shape[:-1]), dtype=torch.float32)
    if launch and qkv.numel():
        settings = Settings(heads, position_queries, position_keys, scale, dropout_p)
        problem = _problem(qkv, tables, buckets, starts, longest, settings)
        kernels.disentangled.forward(
            problem, out, stats, qkv, tables, buckets, starts, padding, seed
        )
    return out, stats


def backward(
    d_out: Tensor, out: Tensor, stats: Tensor, wants_tables: bool,
    qkv: Tensor, tables: Tensor | None, buckets: Tensor | None, starts: Tensor | None,
    padding: Tensor | None, seed: Tensor | None, longest: int, heads: int,
    position_queries: bool, position_keys: bool, scale: float, dropout_p: float,
    launch: bool = True,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    d_qkv = qkv.new_empty(qkv.shape)
    d_tables = tables.new_empty(tables.shape) if wants_tables and tables is not None else None
    if launch and qkv.numel():
        settings = Settings(heads, position_queries, position_keys, scale, dropout_p)
        problem = _problem(qkv, tables, buckets, starts, longest, settings)
        inputs = (qkv, tables, buckets, starts, padding, seed)
        kernels.disentangled.backward(
            problem, d_qkv, d_tables, out, d_out.contiguous(), stats, *inputs
        )
    elif launch and d_tables is not None:
        d_tables.zero_()
    return d_qkv, d_tables


def _save(
    ctx: _Context, outputs: tuple[Tensor, Tensor],
    qkv: Tensor, tables: Tensor | None, buckets: Tensor | None, starts: Tensor | None,
    padding: Tensor | None, seed: Tensor | None, longest: int, heads: int,
    position_queries: bool, position_keys: bool, scale: float, dropout_p: float,
) -> None:  # fmt: skip
    ctx.save_for_backward(*outputs, qkv, tables, buckets, starts, padding, seed)
    settings = Settings(heads, position_queries, position_keys, scale, dropout_p)
    ctx.settings = (trains(tables), longest, settings)
    ctx.mark_non_differentiable(outputs[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: _Context, d_out: Tensor | None, _: None) -> Gradients:
    if d_out is None:
        return {}
    (out, stats, *inputs), (wants_tables, longest, settings) = ctx.saved_tensors, ctx.settings
    d_qkv, d_tables = _backward_op(d_out, out, stats, wants_tables, *inputs, longest, *settings)
    return {"qkv": d_qkv, "tables": d_tables}


_INPUTS = (
    "Tensor qkv, Tensor? tables, Tensor? buckets, Tensor? starts, Tensor? padding, Tensor? seed, "
    "SymInt longest, int heads, bool position_queries, bool position_keys, float scale, "
    "float dropout_p"
)
_forward_op = define(
    f"disentangled_attention({_INPUTS}) -> (Tensor, Tensor)", forward, _save, _gradients
)
_backward_op = define(
    "disentangled_attention_backward(Tensor d_out, Tensor out, Tensor stats, bool wants_tables, "
    f"{_INPUTS}) -> (Tensor, Tensor?)",
    backward,
)


def split_tables(
    tables: Tensor | None, buckets: Tensor | None, settings: Settings
) -> reference.Positions:
    if tables is None:
        return reference.Positions(None, None, None)
    parts = settings.position_queries + settings.position_keys
    split = tables.unflatten(1, (parts, settings.heads, -1)).permute(1, 2, 0, 3).unbind()
    queries = split[0] if settings.position_queries else None
    return reference.Positions(queries, split[-1] if settings.position_keys else None, buckets)


def _fallback(
    qkv: Tensor,
    positions: reference.Positions,
    keys: Visibility,
    settings: Settings,
    maps: list[Tensor] | None,
) -> Tensor:
    def attend_padded(
        grid: packed_attention.Grid | None, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        padding, exists = keys.padding, None if grid is None else grid.real
        if grid is not None and padding is not None:
            padding = padding[0][grid.rows]
        weights = drop(
            reference.weights(q, k, positions, settings.scale, padding, exists), settings.dropout_p
        )
        if maps is not None:
            maps.append(weights)
        return weights.to(v.dtype) @ v

    heads = split_inputs(qkv, None, None, settings.heads, 0)
    if keys.sequences is None:
        return merge_heads(attend_padded(None, *heads), True, 0)
    return merge_heads(packed_attention.by_groups(*heads, keys.sequences, attend_padded), False, 0)


def attend(
    qkv: Tensor, tables: Tensor | None, buckets: Tensor | None, keys: Visibility,
    settings: Settings, seed: Tensor | None = None, maps: list[Tensor] | None = None,
) -> Tensor:  # fmt: skip
    """`maps` receives the weights, after their dropout."""
    check_rate(settings.dropout_p)
    qkv, inner = autocast(qkv), qkv.shape[-1] // 3
    parts = settings.position_queries + settings.position_keys
    if (width := 0 if tables is None else tables.shape[1]) != parts * inner:
        raise ValueError(
            f"the position tables have a width of {width}, expected {parts} of {inner}"
        )
    tables = None if tables is None else tables.to(qkv.dtype).contiguous()
    indexing, reason = (
        indexing_of(buckets, keys, tables),
        device_limit(qkv) or head_limit(inner // settings.heads),
    )
    if maps is not None:
        reason = "the weights were asked for, and no kernel stores them"
        routing.note("attention", "reference", reason)
    if maps is not None or not routing.use_kernel("attention", qkv, reason):
        return _fallback(qkv, split_tables(tables, buckets, settings), keys, settings, maps)
    longest = qkv.shape[1] if keys.sequences is None else keys.sequences.longest_query
    seed = seed_for(settings.dropout_p, seed, qkv.device)
    return _forward_op(qkv.contiguous(), tables, *indexing, seed, longest, *settings)[0]
