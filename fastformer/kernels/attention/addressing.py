"""Which rows a program owns, and how it reads and writes them.

Every tensor is seen as (batch, heads, rows, dim) with any strides. Packed sequences are a batch
of one whose rows are cut up by an array of starts.
"""

import triton
import triton.language as tl

_PROBES = tl.constexpr(128)


@triton.jit
def uniform(value):
    """The same int32, in a form that ptxas knows to be equal across a warp.

    Triton 3.8 ends a block-wide reduction with shuffles, which hide that. A loop bounded by such a
    value loses the uniform registers, and pays some 45 instructions per tile for its descriptors.
    """
    return tl.sum(tl.where(tl.arange(0, 32) == 0, value, 0))


@triton.jit
def _find_sequence(Starts, n_sequences, slot, BLOCK: tl.constexpr):
    """The last sequence whose first slot is at most `slot`, by a 128-way search."""
    found = 0
    span = n_sequences + 1
    while span > 1:
        step = tl.cdiv(span, _PROBES)
        probes = found + tl.arange(0, _PROBES) * step
        exists = probes <= n_sequences
        first_slots = tl.load(Starts + probes, mask=exists, other=0) // BLOCK + probes
        reached = uniform(tl.sum((exists & (first_slots <= slot)).to(tl.int32)))
        found += tl.maximum(reached - 1, 0) * step
        span = step
    return found


@triton.jit
def extent(Starts, sequence, n_sequences, n_rows):
    """A sequence's first row and length, clamped so that bad starts stay inside the tensor."""
    first = tl.minimum(tl.maximum(tl.load(Starts + sequence), 0), n_rows)
    end = tl.load(Starts + sequence + 1, mask=sequence < n_sequences, other=n_rows)
    return first, tl.maximum(tl.minimum(end, n_rows) - first, 0)


@triton.jit
def locate(Starts, OtherStarts, n_sequences, n_heads, n_rows, n_other, BLOCK: tl.constexpr):
    """Find this program's tile of its own side (queries or keys), and the side it loops over.

    Returns (batch, sequence, head, tile start, (first row, length), the other side's pair).

    Packed sequence s owns the slots from `Starts[s] // BLOCK + s` on, which is enough for its
    tiles. So the grid depends on the token and sequence counts alone, and at most one program per
    sequence and head is idle. Rows after the last sequence form one more, with nothing on the
    other side, which makes their outputs and gradients zero.
    """
    program = tl.program_id(0)
    if Starts is not None:
        n_slots = n_rows // BLOCK + n_sequences + 1
        slot = program % n_slots
        head = program // n_slots
        batch = 0
        sequence = _find_sequence(Starts, n_sequences, slot, BLOCK)
        first, length = extent(Starts, sequence, n_sequences, n_rows)
        other_first, other_length = extent(OtherStarts, sequence, n_sequences, n_other)
        other_length = tl.where(sequence < n_sequences, other_length, 0)
        start = tl.maximum(slot - first // BLOCK - sequence, 0) * BLOCK
    else:
        n_tiles = tl.cdiv(n_rows, BLOCK)
        start = program % n_tiles * BLOCK
        head = program // n_tiles % n_heads
        batch = program // n_tiles // n_heads
        sequence = batch
        first, length, other_first, other_length = 0, n_rows, 0, n_other
    return (
        tl.cast(batch, tl.int64),
        tl.cast(sequence, tl.int64),
        tl.cast(head, tl.int64),
        start,
        (tl.cast(first, tl.int64), length),
        (tl.cast(other_first, tl.int64), other_length),
    )


@triton.jit
def matrix(X, strides, batch, head, first_row, ALIGN: tl.constexpr):
    """One head of one sequence, as (address, row stride, column stride).

    `ALIGN` divides the three outer strides. Triton only notices multiples of 16, so without it a
    head dimension such as 40 would lose its 16-byte accesses.
    """
    row_stride = strides[2] // ALIGN * ALIGN
    offset = batch * (strides[0] // ALIGN * ALIGN) + head * (strides[1] // ALIGN * ALIGN)
    return X + offset + first_row * row_stride, row_stride, strides[3]


@triton.jit
def _pointers(source, start, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    address, row_stride, column_stride = source
    rows = tl.arange(0, ROWS).to(tl.int64)[:, None] * row_stride
    columns = tl.arange(0, WIDTH).to(tl.int64)[None, :] * column_stride
    return address + tl.cast(start, tl.int64) * row_stride + (rows + columns)


@triton.constexpr_function
def padded(dim):
    """The tile width that holds a head dimension. A dot needs at least 16."""
    return max(16, triton.next_power_of_2(dim))


@triton.jit
def load_tile(source, start, wanted, ROWS: tl.constexpr, DIM: tl.constexpr):
    """`ROWS` rows from `start` on, with zeros where `wanted` is false. None wants them all."""
    mask = tl.arange(0, padded(DIM))[None, :] < DIM
    if wanted is not None:
        mask = mask & wanted[:, None]
    return tl.load(_pointers(source, start, ROWS, padded(DIM)), mask=mask, other=0.0)


@triton.jit
def store_tile(target, start, wanted, tile, DIM: tl.constexpr):
    mask = wanted[:, None] & (tl.arange(0, tile.shape[1])[None, :] < DIM)
    tl.store(_pointers(target, start, tile.shape[0], tile.shape[1]), tile, mask=mask)
