"""A block of rows held as a tuple of (ROWS, COLUMNS) tiles, side by side.

A tile's width is a power of two, so one tile for a row of 768 would leave a quarter of the lanes
idle. Three of 256 leave none, and give each warp a row of its own, whose sums need no barrier.

A `block` is (row indices, which of them exist). An operand that is None is left out.
"""

import triton
import triton.language as tl

from .dropout import keep_rows


@triton.constexpr_function
def _count(width, columns):
    return -(-width // columns)


@triton.jit
def _columns(PART: tl.constexpr, COLUMNS: tl.constexpr):
    return (PART * COLUMNS + tl.arange(0, COLUMNS))[None, :]


@triton.jit
def load(X, strides, block, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """As float32, with zeros past the ends."""
    parts = None
    if X is not None:
        parts = ()
        for part in tl.static_range(_count(WIDTH, COLUMNS)):
            columns = _columns(part, COLUMNS)
            pointers = X + block[0][:, None] * strides[0] + columns.to(tl.int64) * strides[1]
            x = tl.load(pointers, mask=block[1][:, None] & (columns < WIDTH), other=0.0)
            parts += (x.to(tl.float32),)
    return parts


@triton.jit
def load_vector(X, ROWS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Once for each row, from L1. Loaded once, it would pass through shared memory."""
    rows = tl.arange(0, ROWS)
    return load(X, (0, 1), (rows, rows < ROWS), WIDTH, COLUMNS)


@triton.jit
def store(X, parts, block, WIDTH: tl.constexpr):
    """Into a contiguous matrix."""
    if X is not None:
        for part in tl.static_range(len(parts)):
            columns = _columns(part, parts[0].shape[1])
            mask = block[1][:, None] & (columns < WIDTH)
            tl.store(X + block[0][:, None] * WIDTH + columns, parts[part], mask=mask)


@triton.jit
def _column_sums(x):
    """By halving. Across warps, `tl.sum` takes several times the instructions and barriers."""
    if x.shape[0] > 1:
        halves = tl.permute(tl.reshape(x, (2, x.shape[0] // 2, x.shape[1])), (1, 2, 0))
        upper, lower = tl.split(halves)
        sums = _column_sums(upper + lower)
    else:
        sums = x
    return sums


@triton.jit
def store_column_sums(X, parts, WIDTH: tl.constexpr):
    for part in tl.static_range(len(parts)):
        columns = _columns(part, parts[0].shape[1])
        tl.store(X + columns, _column_sums(parts[part]), mask=columns < WIDTH)


@triton.jit
def zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    parts = ()
    for _ in tl.static_range(_count(WIDTH, COLUMNS)):
        parts += (tl.zeros((ROWS, COLUMNS), tl.float32),)
    return parts


@triton.jit
def plus(parts, others):
    results = parts
    if others is not None:
        results = ()
        for part in tl.static_range(len(parts)):
            results += (parts[part] + others[part],)
    return results


@triton.jit
def times(parts, others):
    results = parts
    if others is not None:
        results = ()
        for part in tl.static_range(len(parts)):
            results += (parts[part] * others[part],)
    return results


@triton.jit
def scaled(parts, factors):
    """Each row by its factor."""
    return [x * factors[:, None] for x in parts]


@triton.jit
def rounded(parts, DTYPE: tl.constexpr):
    return [x.to(DTYPE).to(tl.float32) for x in parts]


@triton.jit
def centred(parts, means, WIDTH: tl.constexpr):
    """Each row less its mean, and still zero past its end."""
    results = ()
    for part in tl.static_range(len(parts)):
        x = parts[part] - means[:, None]
        if (part + 1) * x.shape[1] > WIDTH:
            x = tl.where(_columns(part, x.shape[1]) < WIDTH, x, 0.0)
        results += (x,)
    return results


@triton.jit
def mean(parts, WIDTH: tl.constexpr):
    total = parts[0]
    for part in tl.static_range(1, len(parts)):
        total += parts[part]
    return tl.sum(total, 1) / WIDTH


@triton.jit
def mask_rows(Places, block):
    """The rows whose dropout masks the block's rows take: their own, unless `Places` says."""
    rows = block[0]
    if Places is not None:
        rows = tl.load(Places + rows, mask=block[1], other=0)
    return rows


@triton.jit
def dropped(parts, stream, rows, threshold, rescale):
    results = parts
    if stream is not None:
        results = ()
        COLUMNS: tl.constexpr = parts[0].shape[1]
        for part in tl.static_range(len(parts)):
            keep = keep_rows(stream, rows, threshold, part * COLUMNS, COLUMNS)
            # A multiplication, as in torch, so that dropping a NaN does not hide it.
            results += (parts[part] * tl.where(keep, tl.cast(rescale, tl.float32), 0.0),)
    return results
