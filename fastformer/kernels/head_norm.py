"""An RMSNorm over each head of Q and K, and then their rotary positions, in one pass each way.

A unit is one head of one row, held as its two halves, which `rotary.py` turns against each other.
The statistics are cheaper to compute again than to keep.
"""

import torch
import triton
import triton.language as tl

from .launching import Launch
from .target import processors

_PROGRAMS_PER_PROCESSOR = 8


@triton.jit
def _units(
    block,
    n_rows,
    VISITED: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    UNITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A block's (rows, heads, offsets, mask), if the first VISITED of a row's HEADS are visited."""
    first = tl.cast(block, tl.int64) * UNITS
    units = (first % VISITED).to(tl.int32) + tl.arange(0, UNITS)[:, None]
    rows, heads = first // VISITED + units // VISITED, units % VISITED
    columns = tl.arange(0, COLUMNS)[None, :]
    return (
        rows,
        heads,
        (rows * HEADS + heads) * (2 * HALF) + columns,
        (rows < n_rows) & (columns < HALF),
    )


@triton.jit
def _halves(pointers, mask, HALF: tl.constexpr):
    first = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    return first, tl.load(pointers + HALF, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _weights(QueryWeight, KeyWeight, is_query, mask, OFFSET: tl.constexpr, HALF: tl.constexpr):
    columns = tl.arange(0, mask.shape[1])[None, :]
    first, second = _halves(tl.where(is_query, QueryWeight, KeyWeight) + columns, mask, HALF)
    return first + OFFSET, second + OFFSET


@triton.jit
def _inverse_rms(a, b, eps, HALF: tl.constexpr):
    return tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + tl.cast(eps, tl.float32))[:, None]


@triton.jit(do_not_specialize=["n_rows"])
def norm_and_rotate_forward(
    Out, X, Table, QueryWeight, KeyWeight, n_rows, eps, OFFSET: tl.constexpr,
    TABLE_WIDTH: tl.constexpr, FIRST_COLUMN: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, HALF: tl.constexpr, UNITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = QUERIES + 2 * KEYS
    rows, heads, cells, mask = _units(tl.program_id(0), n_rows, HEADS, HEADS, HALF, UNITS, COLUMNS)
    a, b = _halves(X + cells, mask, HALF)
    entries = Table + rows * TABLE_WIDTH + FIRST_COLUMN + tl.arange(0, COLUMNS)[None, :]
    cos, sin = _halves(entries, mask, HALF)
    weight_a, weight_b = _weights(QueryWeight, KeyWeight, heads < QUERIES, mask, OFFSET, HALF)
    rstd, is_value = _inverse_rms(a, b, eps, HALF), heads >= QUERIES + KEYS
    y_a, y_b = a * rstd * weight_a, b * rstd * weight_b
    tl.store(Out + cells, tl.where(is_value, a, y_a * cos - y_b * sin), mask=mask)
    tl.store(Out + cells + HALF, tl.where(is_value, b, y_b * cos + y_a * sin), mask=mask)


@triton.jit(do_not_specialize=["n_rows"])
def norm_and_rotate_backward(
    Grad, Partials, X, Table, QueryWeight, KeyWeight, n_rows, eps, OFFSET: tl.constexpr,
    TABLE_WIDTH: tl.constexpr, FIRST_COLUMN: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, HALF: tl.constexpr, UNITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """In place. Each program walks over blocks, and keeps the weights' gradients in registers."""
    TURNED: tl.constexpr = QUERIES + KEYS
    program, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    zeros = tl.zeros((UNITS, COLUMNS), tl.float32)
    queries_a, queries_b, keys_a, keys_b = zeros, zeros, zeros, zeros
    blocks = tl.cdiv(tl.cast(n_rows, tl.int64) * TURNED, UNITS)
    for block in range(program.to(tl.int64), blocks, tl.num_programs(0)):
        rows, heads, cells, mask = _units(
            block, n_rows, TURNED, TURNED + KEYS, HALF, UNITS, COLUMNS
        )
        a, b = _halves(X + cells, mask, HALF)
        turned_a, turned_b = _halves(Grad + cells, mask, HALF)
        cos, sin = _halves(Table + rows * TABLE_WIDTH + FIRST_COLUMN + columns[None, :], mask, HALF)
        d_a, d_b = turned_a * cos + turned_b * sin, turned_b * cos - turned_a * sin
        rstd, is_query = _inverse_rms(a, b, eps, HALF), heads < QUERIES
        a, b = tl.where(mask, a * rstd, 0.0), tl.where(mask, b * rstd, 0.0)
        queries_a += tl.where(is_query, d_a * a, 0.0)
        queries_b += tl.where(is_query, d_b * b, 0.0)
        keys_a += tl.where(is_query, 0.0, d_a * a)
        keys_b += tl.where(is_query, 0.0, d_b * b)
        weight_a, weight_b = _weights(QueryWeight, KeyWeight, is_query, mask, OFFSET, HALF)
        d_a, d_b = d_a * weight_a, d_b * weight_b
        along = (tl.sum(d_a * a + d_b * b, 1) / (2 * HALF))[:, None]
        tl.store(Grad + cells, (d_a - a * along) * rstd, mask=mask)
        tl.store(Grad + cells + HALF, (d_b - b * along) * rstd, mask=mask)
    if Partials is not None:
        sums = (queries_a, queries_b, keys_a, keys_b)
        for part in tl.static_range(4):
            target = Partials + (program * 4 + part) * HALF + columns
            tl.store(target, tl.sum(sums[part], 0), mask=columns < HALF)


def launch(
    device: torch.device, n_rows: int, heads: int, kv_heads: int, table_shape: tuple[int, ...],
    kind: int, eps: float, offset: bool, backward: bool,
) -> Launch:  # fmt: skip
    """Its last tensors are Q, K and V side by side, the (rows, kinds, dim) table and two weights.

    Ahead of those, forward takes its output. Backward takes the gradient, and float32
    (programs, 2, dim) partial sums for the weights or None. All are contiguous.
    """
    kinds, dim = table_shape[-2:]
    columns = triton.next_power_of_2(dim // 2)
    units = max(1, 1024 // columns)
    blocks = -(-n_rows * (heads + kv_heads * (1 if backward else 2)) // units)
    programs = min(blocks, processors(device) * _PROGRAMS_PER_PROCESSOR) if backward else blocks
    kernel = norm_and_rotate_backward if backward else norm_and_rotate_forward
    sizes = (kinds * dim, kind * dim, heads, kv_heads, dim // 2, units, columns)
    return Launch(kernel, (programs, 1), n_rows, eps, float(offset), *sizes)
