"""Rotary positions: element i of a head turns with element i + dim / 2, by its token's angle.

Doing this inside attention would turn every key once for each tile of queries. The rotary table
has a row per token, so packing and a graph's replay need nothing of their own.
"""

import triton
import triton.language as tl

from .launching import Launch


@triton.jit(do_not_specialize=["n_rows"])
def rotate_heads(
    Out, X, Table, n_rows, TABLE_WIDTH: tl.constexpr, FIRST_COLUMN: tl.constexpr,
    HEADS: tl.constexpr, TURNED: tl.constexpr, VISITED: tl.constexpr, HALF: tl.constexpr,
    BACKWARD: tl.constexpr, UNITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A unit is one head of one row. Of a row's HEADS, the first VISITED are written."""
    first_unit = tl.program_id(0).to(tl.int64) * UNITS
    units = (first_unit % VISITED).to(tl.int32) + tl.arange(0, UNITS)[:, None]
    rows, heads = first_unit // VISITED + units // VISITED, units % VISITED
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (rows < n_rows) & (columns < HALF)
    cells = (rows * HEADS + heads) * (2 * HALF) + columns
    a = tl.load(X + cells, mask=mask).to(tl.float32)
    b = tl.load(X + cells + HALF, mask=mask).to(tl.float32)
    entries = Table + rows * TABLE_WIDTH + FIRST_COLUMN + columns
    cos = tl.load(entries, mask=mask).to(tl.float32)
    sin = tl.load(entries + HALF, mask=mask).to(tl.float32)
    if BACKWARD:
        sin = -sin
    turns = heads < TURNED
    tl.store(Out + cells, tl.where(turns, a * cos - b * sin, a), mask=mask)
    tl.store(Out + cells + HALF, tl.where(turns, b * cos + a * sin, b), mask=mask)


def launch(
    n_rows: int,
    heads: int,
    table_shape: tuple[int, ...],
    kind: int,
    backward: bool,
    in_place: bool,
    kv_heads: int,
) -> Launch:
    """Takes the output, Q, K and V side by side, and the (rows, kinds, dim) table, all contiguous.

    In place, V is not touched.
    """
    kinds, dim = table_shape[-2:]
    turned, in_a_row = heads + kv_heads, heads + 2 * kv_heads
    visited, columns = turned if in_place else in_a_row, triton.next_power_of_2(dim // 2)
    units = max(1, 1024 // columns)
    sizes = (kinds * dim, kind * dim, in_a_row, turned, visited, dim // 2, backward, units, columns)
    return Launch(rotate_heads, (-(-n_rows * visited // units), 1), n_rows, *sizes)
