"""norm(residual + dropout(x + x_bias) * x_scale) in one pass over the rows, each way.

Each of the steps may be absent, which a None pointer says. The sum is rounded to its storage type
before it is normalised, so that backward differentiates exactly what forward computed. With `RMS`
no mean is subtracted, and with `OFFSET` one is added to the weight. `Places` gives each row the
dropout mask of another row: that of the same token in the padded batch.

The normalised rows can be written twice. In a post-norm stack they feed both a matmul and
the next residual add: under autocast those want different types, and in backward their two
gradients are added here at no extra pass.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..reference.rates import dropout_constants
from . import row_parts as parts
from . import tuned
from .dropout import only_stream
from .launching import Launch
from .target import architecture, processors

SUMS = 4  # the gradients of the weight, the bias, x_bias and x_scale


@triton.jit
def _load_weight(
    Weight, OFFSET: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    weight = parts.load_vector(Weight, ROWS, WIDTH, COLUMNS)
    if OFFSET:
        weight = [part + 1.0 for part in weight]
    return weight


@triton.jit(
    do_not_specialize=["n_rows", "threshold"], do_not_specialize_on_alignment=["Seed", "Places"]
)
def add_norm_forward(
    Y, YCopy, Sum, Stats, X, x_strides, Residual, residual_strides, Weight, Bias, XBias, XScale,
    Seed, Places, threshold, rescale, eps, n_rows, RMS: tl.constexpr, OFFSET: tl.constexpr,
    SUM_TYPE: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    block = (rows, rows < n_rows)
    x = parts.load(X, x_strides, block, WIDTH, COLUMNS)
    residual = parts.load(Residual, residual_strides, block, WIDTH, COLUMNS)
    x = parts.plus(x, parts.load_vector(XBias, ROWS, WIDTH, COLUMNS))
    x = parts.times(x, parts.load_vector(XScale, ROWS, WIDTH, COLUMNS))
    x = parts.dropped(x, only_stream(Seed), parts.mask_rows(Places, block), threshold, rescale)
    x = parts.rounded(parts.plus(x, residual), SUM_TYPE)
    parts.store(Sum, x, block, WIDTH)

    if Y is not None:
        if not RMS:
            mean = parts.mean(x, WIDTH)
            # Uncorrected, a constant row keeps a rounding error, which a tiny eps inflates.
            mean += parts.mean(parts.centred(x, mean, WIDTH), WIDTH)
            x = parts.centred(x, mean, WIDTH)
            tl.store(Stats + 2 * rows, mean, mask=rows < n_rows)
        rstd = tl.rsqrt(parts.mean(parts.times(x, x), WIDTH) + tl.cast(eps, tl.float32))
        tl.store(Stats + 2 * rows + 1, rstd, mask=rows < n_rows)
        y = parts.times(parts.scaled(x, rstd), _load_weight(Weight, OFFSET, ROWS, WIDTH, COLUMNS))
        y = parts.plus(y, parts.load_vector(Bias, ROWS, WIDTH, COLUMNS))
        parts.store(Y, y, block, WIDTH)
        parts.store(YCopy, y, block, WIDTH)


@triton.jit(
    do_not_specialize=["n_rows", "threshold"], do_not_specialize_on_alignment=["Seed", "Places"]
)
def add_norm_backward(
    DX, DResidual, Partials, DY, dy_strides, DYCopy, dy_copy_strides, DSum, d_sum_strides,
    Sum, sum_strides, Stats, Weight, Seed, X, XBias, XScale, Places, threshold, rescale, n_rows,
    RMS: tl.constexpr, OFFSET: tl.constexpr,
    D_WEIGHT: tl.constexpr, D_BIAS: tl.constexpr, D_X_BIAS: tl.constexpr, D_X_SCALE: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each program walks over row blocks, and keeps its column sums in registers.

    `X` and `XBias` are read for the gradient of `XScale` alone.
    """
    program = tl.program_id(0).to(tl.int64)
    stream = only_stream(Seed)
    weight = _load_weight(Weight, OFFSET, ROWS, WIDTH, COLUMNS)
    zeros = parts.zeros(ROWS, WIDTH, COLUMNS)
    d_weight, d_bias, d_x_bias, d_x_scale = zeros, zeros, zeros, zeros

    for index in tl.range(program, tl.cdiv(n_rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS)
        block = (rows, rows < n_rows)
        dx = parts.load(DSum, d_sum_strides, block, WIDTH, COLUMNS)
        if DY is not None:
            dy = parts.load(DY, dy_strides, block, WIDTH, COLUMNS)
            dy = parts.plus(dy, parts.load(DYCopy, dy_copy_strides, block, WIDTH, COLUMNS))
            total = parts.load(Sum, sum_strides, block, WIDTH, COLUMNS)
            if not RMS:
                mean = tl.load(Stats + 2 * rows, mask=rows < n_rows, other=0.0)
                total = parts.centred(total, mean, WIDTH)
            rstd = tl.load(Stats + 2 * rows + 1, mask=rows < n_rows, other=0.0)
            normed = parts.scaled(total, rstd)
            if D_WEIGHT:
                d_weight = parts.plus(d_weight, parts.times(dy, normed))
            if D_BIAS:
                d_bias = parts.plus(d_bias, dy)
            dy = parts.times(dy, weight)
            along = parts.mean(parts.times(dy, normed), WIDTH)
            if not RMS:
                dy = parts.centred(dy, parts.mean(dy, WIDTH), WIDTH)
            dx = parts.plus(parts.scaled(parts.plus(dy, parts.scaled(normed, -along)), rstd), dx)
        parts.store(DResidual, dx, block, WIDTH)
        dx = parts.dropped(dx, stream, parts.mask_rows(Places, block), threshold, rescale)
        if D_X_SCALE:
            x = parts.load(X, (WIDTH, 1), block, WIDTH, COLUMNS)
            x = parts.plus(x, parts.load_vector(XBias, ROWS, WIDTH, COLUMNS))
            d_x_scale = parts.plus(d_x_scale, parts.times(dx, x))
        dx = parts.times(dx, parts.load_vector(XScale, ROWS, WIDTH, COLUMNS))
        parts.store(DX, dx, block, WIDTH)
        if D_X_BIAS:
            d_x_bias = parts.plus(d_x_bias, dx)

    if D_WEIGHT:
        parts.store_column_sums(Partials + program * 4 * WIDTH, d_weight, WIDTH)
    if D_BIAS:
        parts.store_column_sums(Partials + (program * 4 + 1) * WIDTH, d_bias, WIDTH)
    if D_X_BIAS:
        parts.store_column_sums(Partials + (program * 4 + 2) * WIDTH, d_x_bias, WIDTH)
    if D_X_SCALE:
        parts.store_column_sums(Partials + (program * 4 + 3) * WIDTH, d_x_scale, WIDTH)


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


_PIPELINE_BYTES = 80 * 1024  # of shared memory, of which consumer cards have 99 KiB


class Shape(NamedTuple):
    columns: int  # of one part of a row
    rows: int
    warps: int
    programs: int = 0  # per SM, of the backward kernel


def default_shape(width: int, most_parts: int) -> Shape:
    """A thread holds eight elements of each part, which in half precision is one access."""
    whole = triton.next_power_of_2(width)
    columns = max(triton.next_power_of_2(-(-width // most_parts)), min(max(whole, 16), 128))
    warps = min(16, max(4, columns // 256))
    # Enough programs to keep the memory busy, and few enough for the partial sums to be small.
    return Shape(columns, max(1, warps * 256 // columns), warps, max(1, 8 // warps))


def choice_name(width: int, backward: bool) -> str:
    return f"add and norm, width {width}, {'backward' if backward else 'forward'}"


def choose_shape(device: torch.device, width: int, backward: bool) -> Shape:
    if chosen := tuned.choice(device.index, choice_name(width, backward)):
        return Shape(*chosen)
    # Backward also keeps three sums for each column in registers.
    return default_shape(width, 3 if backward else 4)


class Rows(NamedTuple):
    """The matrix that a launch covers."""

    device: torch.device
    height: int
    width: int


Strides = tuple[int, ...] | None  # of a (rows, width) matrix, or None if it is absent


def forward_launch(
    matrix: Rows, x: Strides, residual: Strides,
    dropout_p: float, eps: float, sum_dtype: torch.dtype, rms: bool, offset: bool = False,
) -> Launch:  # fmt: skip
    """Takes y, y_copy, sum, stats, x, residual, weight, bias, x_bias, x_scale, seed and places.

    It fills the first four.
    """
    device, n_rows, width = matrix
    columns, rows, warps, _ = choose_shape(device, width, backward=False)
    return Launch(
        add_norm_forward, (-(-n_rows // rows), 1), x, residual, *dropout_constants(dropout_p),
        float(eps), n_rows, rms, offset, _TYPES[sum_dtype], width, columns, rows, warps=warps,
    )  # fmt: skip


def backward_launches(
    matrix: Rows,
    strides: tuple[Strides, ...],
    dropout_p: float,
    vectors: tuple[bool, ...],
    rms: bool,
    offset: bool = False,
) -> tuple[Launch, Launch | None, int]:
    """Two launches, and the rows of the float32 (rows, SUMS, width) partial sums between them.

    The first takes dx, d_residual, partials, dy, dy_copy, d_sum, sum, stats, weight, seed, a
    contiguous x, x_bias, x_scale and places. The second takes partials, d_weight, d_bias, d_x_bias
    and d_x_scale, if `vectors` wants any. `strides` are those of dy, dy_copy, d_sum and sum.
    """
    device, n_rows, width = matrix
    # A fourth sum leaves registers for fewer parts.
    shape = default_shape(width, 2) if vectors[-1] else choose_shape(device, width, backward=True)
    columns, rows, warps, per_processor = shape
    programs = min(-(-n_rows // rows), processors(device) * per_processor)
    operands = sum(s is not None for s in strides) + vectors[-1]
    stages = min(3, 1 + _PIPELINE_BYTES // (4 * operands * rows * -(-width // columns) * columns))
    stages = stages if architecture(device) >= 80 else 1  # the pipeline needs asynchronous copies
    launch = Launch(
        add_norm_backward, (programs, 1), *strides, *dropout_constants(dropout_p),
        n_rows, rms, offset, *vectors, width, columns, rows, stages, warps=warps,
    )  # fmt: skip
    if not any(vectors):
        return launch, None, programs
    grid = (-(-width // 32), SUMS if vectors[-1] else SUMS - 1)
    return launch, Launch(add_norm_reduce, grid, programs, width, 32, 128), programs
