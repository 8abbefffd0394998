"""Moving packed tokens into a padded batch and back, around an attention that is torch's.

Sequence s has the slots from `s * length` on, and those past its own tokens hold zeros.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..compat import empty_matrix
from .launching import Launch

_BLOCK = 1024


@triton.jit
def _token_of(Starts, slot, length):
    """A slot's row among the packed tokens, and whether it has one."""
    row = tl.load(Starts + slot // length).to(tl.int64) + slot % length
    return row, row < tl.load(Starts + slot // length + 1)


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["Starts"])
def pad_tokens(Padded, Packed, Starts, length, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    slot, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, is_real = _token_of(Starts, slot, length)
    values = tl.load(Packed + row * WIDTH + columns, mask=is_real & (columns < WIDTH), other=0.0)
    tl.store(Padded + slot.to(tl.int64) * WIDTH + columns, values, mask=columns < WIDTH)


@triton.jit(do_not_specialize=["sequences", "length"], do_not_specialize_on_alignment=["Starts"])
def pack_heads(
    Packed, A, a_strides, B, b_strides, C, c_strides, Starts, sequences, length,
    HEADS: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The programs past the last slot each zero a row of a graph's filler, if it is one."""
    slot, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_slot = slot < sequences * length
    row, is_real = _token_of(Starts, tl.where(is_slot, slot, 0), length)
    row = tl.where(is_slot, row, slot - sequences * length)
    writes = tl.where(is_slot, is_real, row >= tl.load(Starts + sequences))
    writes = writes & (columns < HEADS * DIM)
    sequence, position = (slot // length).to(tl.int64), (slot % length).to(tl.int64)
    Parts, strides = (A, B, C), (a_strides, b_strides, c_strides)
    for part in tl.static_range(PARTS):
        cells = sequence * strides[part][0] + position * strides[part][2]
        cells += (columns // DIM).to(tl.int64) * strides[part][1] + columns % DIM * strides[part][3]
        values = tl.load(Parts[part] + cells, mask=writes & is_slot, other=0.0)
        tl.store(Packed + (row * PARTS + part) * HEADS * DIM + columns, values, mask=writes)


def pad(x: Tensor, starts: Tensor, length: int) -> Tensor:
    """From contiguous (tokens, width) to (sequences * length, width)."""
    slots, width = (starts.shape[0] - 1) * length, x.shape[1]
    padded = empty_matrix(slots, width, x.dtype)
    Launch(pad_tokens, (slots, -(-width // _BLOCK)), length, width, _BLOCK)(padded, x, starts)
    return padded


def pack(parts: Sequence[Tensor], starts: Tensor, tokens: int, has_filler: bool) -> Tensor:
    """From up to three of (sequences, heads, length, dim), side by side in (tokens, width)."""
    (sequences, heads, length, dim), absent = parts[0].shape, [None] * (3 - len(parts))
    packed = empty_matrix(tokens, len(parts) * heads * dim, parts[0].dtype)
    grid = (sequences * length + tokens * has_filler, -(-heads * dim // _BLOCK))
    strides = [*[part.stride() for part in parts], *absent]
    launch = Launch(pack_heads, grid, *strides, sequences, length, heads, dim, len(parts), _BLOCK)
    launch(packed, *parts, *absent, starts)
    return packed
