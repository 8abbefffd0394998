"""Dropout masks that are a pure function of (seed, row, column), so none is ever stored.

One draw of Philox 2x32 with 7 rounds gives four 16-bit numbers, and an element is kept when its
number is at least `threshold = round(p * 2**16)`. The masks differ only in which four elements
share a draw: each picks four that one thread already holds, so no data moves between threads.
"""

import triton
import triton.language as tl


@triton.jit
def open_stream(Seed, index):
    """A key and two counter offsets, independent for each seed and each int64 `index`."""
    if Seed is not None:
        low = tl.cast(index, tl.uint32)
        high = tl.cast(index >> 32, tl.uint32)
        zero = low * 0
        key, row_offset, column_offset, _ = tl.philox(tl.load(Seed), low, high, zero, zero)
        stream = (key, row_offset, column_offset)
    else:
        stream = None
    return stream


@triton.jit
def only_stream(Seed):
    """For a kernel that needs one stream. A seed's 64 random bits are a key and offsets already."""
    stream = None
    if Seed is not None:
        seed = tl.load(Seed)
        high = tl.cast(seed >> 32, tl.uint32)
        stream = (tl.cast(seed, tl.uint32), high, high * 0x2C1B3C6D)
    return stream


@triton.jit
def _paired(first, second):
    """`tl.join`, which must not feed a matmul.

    Triton takes a join for unpacked operands, and doubles the run that a thread holds of each. If a
    boolean mask feeds the matmul too, that run outgrows a tile of 16, and 3.6 computes it wrongly.
    """
    return tl.where(tl.arange(0, 2) == 0, tl.expand_dims(first, -1), tl.expand_dims(second, -1))


@triton.jit
def _draw(stream, rows, columns, threshold):
    """Four keep flags for each (row, column) counter, on two new trailing axes of size 2."""
    key, row_offset, column_offset = stream
    # Broadcasting late leaves the first round's product one-dimensional.
    a = rows.to(tl.uint32) + row_offset
    b = columns.to(tl.uint32) + column_offset
    for _ in tl.static_range(7):
        product = a.to(tl.uint64) * 0xD256D193
        a = (product >> 32).to(tl.uint32) ^ key ^ b
        b = product.to(tl.uint32)
        key += 0x9E3779B9
    # Comparing whole words tests their upper halves without extracting them.
    words = _paired(a, b)
    words = _paired(words, words << 16)
    return words >= (tl.cast(threshold, tl.uint32) << 16)


@triton.jit
def keep_rows(stream, rows, threshold, FIRST: tl.constexpr, COLUMNS: tl.constexpr):
    """The mask of the columns from `FIRST` on. Four neighbouring columns share a draw."""
    draws = FIRST // 4 + tl.arange(0, COLUMNS // 4)
    keep = _draw(stream, rows[:, None], draws[None, :], threshold)
    return tl.reshape(keep, (rows.shape[0], COLUMNS))


@triton.jit
def keep_scores(
    stream,
    query_start,
    key_start,
    threshold,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    """The mask of a tile of attention scores whose corner lies on multiples of 16.

    The patch {i, i+8} x {j, j+8} shares a draw. A thread holds that patch of a tensor-core
    accumulator in both orientations, so the mask is the same for every tile shape and for the
    transposed scores of the dK and dV kernel.
    """
    queries = query_start // 2 + tl.arange(0, QUERIES // 2)
    keys = key_start // 2 + tl.arange(0, KEYS // 2)
    if TRANSPOSED:
        keep = _draw(stream, queries[None, :], keys[:, None], threshold)
        keep = tl.reshape(keep, (KEYS // 16, 8, QUERIES // 16, 8, 2, 2))
        keep = tl.reshape(tl.permute(keep, (0, 5, 1, 2, 4, 3)), (KEYS, QUERIES))
    else:
        keep = _draw(stream, queries[:, None], keys[None, :], threshold)
        keep = tl.reshape(keep, (QUERIES // 16, 8, KEYS // 16, 8, 2, 2))
        keep = tl.reshape(tl.permute(keep, (0, 4, 1, 2, 5, 3)), (QUERIES, KEYS))
    return keep
