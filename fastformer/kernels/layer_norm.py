"""norm(residual + dropout(x + x_bias) * x_scale) in one pass over the rows, each way.

Any of the steps may be absent, which a None pointer says. The sum is rounded to its storage type
before it is normalised, so that backward differentiates exactly what forward computed. With `RMS`
no mean is subtracted.

The normalised rows can be written twice. In a post-norm stack they feed both a matrix product and
the next residual add: under autocast those want different types, and in backward their two
gradients are added here at no extra pass.
"""

import torch
import triton
import triton.language as tl

from .dropout import keep_rows, open_stream
from .launching import Launch
from .rates import dropout_constants
from .target import processors

SUMS = 4  # the gradients of the weight, the bias, x_bias and x_scale


@triton.jit
def _load(X, strides, rows, columns, mask):
    pointers = X + rows[:, None] * strides[0] + columns.to(tl.int64)[None, :] * strides[1]
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_vector(X, columns, WIDTH: tl.constexpr):
    return tl.load(X + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["n_rows", "threshold"], do_not_specialize_on_alignment=["Seed"])
def add_norm_forward(
    Y, YCopy, Sum, Stats, X, x_strides, Residual, residual_strides, Weight, Bias, XBias, XScale,
    Seed, threshold, rescale, eps, n_rows, RMS: tl.constexpr,
    SUM_TYPE: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    mask = (rows < n_rows)[:, None] & (columns < WIDTH)[None, :]
    cells = rows[:, None] * WIDTH + columns[None, :]

    x = _load(X, x_strides, rows, columns, mask)
    if Residual is not None:
        residual = _load(Residual, residual_strides, rows, columns, mask)
    if XBias is not None:
        x += _load_vector(XBias, columns, WIDTH)
    if XScale is not None:
        x *= _load_vector(XScale, columns, WIDTH)
    if Seed is not None:
        keep = keep_rows(open_stream(Seed, tl.cast(0, tl.int64)), rows, threshold, COLUMNS)
        # A product, as in torch, so that dropping a NaN does not hide it.
        x *= tl.where(keep, tl.cast(rescale, tl.float32), 0.0)
    if Residual is not None:
        x += residual
    x = x.to(SUM_TYPE)
    if Sum is not None:
        tl.store(Sum + cells, x, mask=mask)

    if Y is not None:
        x = x.to(tl.float32)
        if not RMS:
            mean = tl.sum(x, 1) / WIDTH
            # Uncorrected, a constant row keeps a rounding error, which a tiny eps inflates.
            mean += tl.sum(tl.where(mask, x - mean[:, None], 0.0), 1) / WIDTH
            x = tl.where(mask, x - mean[:, None], 0.0)
            tl.store(Stats + 2 * rows, mean, mask=rows < n_rows)
        rstd = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + tl.cast(eps, tl.float32))
        tl.store(Stats + 2 * rows + 1, rstd, mask=rows < n_rows)
        y = x * rstd[:, None]
        if Weight is not None:
            y *= _load_vector(Weight, columns, WIDTH)
        if Bias is not None:
            y += _load_vector(Bias, columns, WIDTH)
        tl.store(Y + cells, y, mask=mask)
        if YCopy is not None:
            tl.store(YCopy + cells, y, mask=mask)


@triton.jit(do_not_specialize=["n_rows", "threshold"], do_not_specialize_on_alignment=["Seed"])
def add_norm_backward(
    DX, DResidual, Partials, DY, dy_strides, DYCopy, dy_copy_strides, DSum, d_sum_strides,
    Sum, sum_strides, Stats, Weight, Seed, X, XBias, XScale, threshold, rescale, n_rows,
    RMS: tl.constexpr,
    D_WEIGHT: tl.constexpr, D_BIAS: tl.constexpr, D_X_BIAS: tl.constexpr, D_X_SCALE: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each program walks over row blocks, and keeps its column sums in registers.

    `X` and `XBias` are read for the gradient of `XScale` alone.
    """
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    stream = open_stream(Seed, tl.cast(0, tl.int64))
    if Weight is not None:
        weight = _load_vector(Weight, columns, WIDTH)
    d_weight = tl.zeros((COLUMNS,), tl.float32)
    d_bias = tl.zeros((COLUMNS,), tl.float32)
    d_x_bias = tl.zeros((COLUMNS,), tl.float32)
    d_x_scale = tl.zeros((COLUMNS,), tl.float32)

    for block in tl.range(program, tl.cdiv(n_rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)
        mask = (rows < n_rows)[:, None] & (columns < WIDTH)[None, :]
        cells = rows[:, None] * WIDTH + columns[None, :]
        if DY is not None:
            dy = _load(DY, dy_strides, rows, columns, mask)
            if DYCopy is not None:
                dy += _load(DYCopy, dy_copy_strides, rows, columns, mask)
            total = _load(Sum, sum_strides, rows, columns, mask)
            if not RMS:
                total -= tl.load(Stats + 2 * rows, mask=rows < n_rows, other=0.0)[:, None]
            rstd = tl.load(Stats + 2 * rows + 1, mask=rows < n_rows, other=0.0)[:, None]
            normed = tl.where(mask, total * rstd, 0.0)
            if D_WEIGHT:
                d_weight += tl.sum(dy * normed, 0)
            if D_BIAS:
                d_bias += tl.sum(dy, 0)
            if Weight is not None:
                dy *= weight
            along = tl.sum(dy * normed, 1)[:, None] / WIDTH
            if not RMS:
                dy -= tl.sum(dy, 1)[:, None] / WIDTH
            dx = (dy - normed * along) * rstd
            if DSum is not None:
                dx += _load(DSum, d_sum_strides, rows, columns, mask)
        else:
            dx = _load(DSum, d_sum_strides, rows, columns, mask)
        if DResidual is not None:
            tl.store(DResidual + cells, dx, mask=mask)
        if Seed is not None:
            keep = keep_rows(stream, rows, threshold, COLUMNS)
            dx *= tl.where(keep, tl.cast(rescale, tl.float32), 0.0)
        if D_X_SCALE:
            x = tl.load(X + cells, mask=mask, other=0.0).to(tl.float32)
            if XBias is not None:
                x += _load_vector(XBias, columns, WIDTH)
            d_x_scale += tl.sum(dx * x, 0)
        if XScale is not None:
            dx *= _load_vector(XScale, columns, WIDTH)
        if DX is not None:
            tl.store(DX + cells, dx, mask=mask)
        if D_X_BIAS:
            d_x_bias += tl.sum(dx, 0)

    slots = program * 4 * WIDTH + columns
    if D_WEIGHT:
        tl.store(Partials + slots, d_weight, mask=columns < WIDTH)
    if D_BIAS:
        tl.store(Partials + slots + WIDTH, d_bias, mask=columns < WIDTH)
    if D_X_BIAS:
        tl.store(Partials + slots + 2 * WIDTH, d_x_bias, mask=columns < WIDTH)
    if D_X_SCALE:
        tl.store(Partials + slots + 3 * WIDTH, d_x_scale, mask=columns < WIDTH)


@triton.jit(do_not_specialize=["n_programs"])
def add_norm_reduce(
    Partials, DWeight, DBias, DXBias, DXScale, n_programs,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Add up the (programs, 4, width) partial sums, straight into the parameters' types."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    Outputs, own = (DWeight, DBias, DXBias, DXScale), tl.program_id(1)
    unwanted = False
    for which in tl.static_range(4):
        if Outputs[which] is None:
            unwanted = unwanted | (own == which)
    if unwanted:
        return
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, n_programs, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        mask = (rows < n_programs) & (columns < WIDTH)[None, :]
        total += tl.load(Partials + (rows * 4 + own) * WIDTH + columns, mask=mask, other=0.0)
    sums = tl.sum(total, 0)
    for which in tl.static_range(4):
        if Outputs[which] is not None:
            tl.store(Outputs[which] + columns, sums, mask=(columns < WIDTH) & (own == which))


_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def _shape(width: int, elements: int) -> tuple[int, int, int]:
    """(columns, rows, warps) of a block of about `elements`, with at most 32 per thread."""
    columns = max(16, 1 << (width - 1).bit_length())
    return columns, max(1, elements // columns), min(16, max(4, columns // 512))


Strides = tuple[int, ...] | None  # of a (rows, width) matrix, or None if it is absent


def forward_launch(
    n_rows: int, width: int, x: Strides, residual: Strides,
    dropout_p: float, eps: float, sum_dtype: torch.dtype, rms: bool,
) -> Launch:  # fmt: skip
    """Fills y, y_copy, sum and stats, from x, residual, weight, bias, x_bias, x_scale and seed."""
    columns, rows, warps = _shape(width, 2048)
    return Launch(
        add_norm_forward, (-(-n_rows // rows), 1), x, residual, *dropout_constants(dropout_p),
        float(eps), n_rows, rms, _TYPES[sum_dtype], width, columns, rows, warps=warps,
    )  # fmt: skip


def backward_launches(
    device: torch.device, n_rows: int, width: int,
    strides: tuple[Strides, ...], dropout_p: float, vectors: tuple[bool, ...], rms: bool,
) -> tuple[Launch, Launch | None, int]:  # fmt: skip
    """Two launches, and the rows of the float32 (rows, SUMS, width) partial sums between them.

    The first takes dx, d_residual, partials, dy, dy_copy, d_sum, sum, stats, weight, seed, a
    contiguous x, x_bias and x_scale. The second takes partials, d_weight, d_bias, d_x_bias and
    d_x_scale, if `vectors` wants any of those. `strides` are those of dy, dy_copy, d_sum and sum.
    """
    columns, rows, warps = _shape(width, 2048)
    # Enough programs to keep the memory busy, and few enough for the partial sums to be small.
    programs = min(-(-n_rows // rows), processors(device) * max(1, 12 // warps))
    stages = 3 if columns <= 2048 else 1  # wider rows would not fit in shared memory
    launch = Launch(
        add_norm_backward, (programs, 1), *strides, *dropout_constants(dropout_p),
        n_rows, rms, *vectors, width, columns, rows, stages, warps=warps,
    )  # fmt: skip
    if not any(vectors):
        return launch, None, programs
    grid = (-(-width // 32), SUMS if vectors[-1] else SUMS - 1)
    return launch, Launch(add_norm_reduce, grid, programs, width, 32, 128), programs
