"""norm(residual + dropout(x + x_bias)) in one pass over the rows, each way.

Any of the steps may be absent, which a None pointer says. The sum is rounded to its storage type
before it is normalised, so that backward differentiates exactly what forward computed.

The normalised rows can be written twice. In a post-norm stack they feed both a matrix product and
the next residual add: under autocast those want different types, and in backward their two
gradients are added here at no extra pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dropout import keep_rows, open_stream
from .launching import launch
from .rates import dropout_constants
from .target import processors


@triton.jit
def _load(X, strides, rows, columns, mask):
    pointers = X + rows[:, None] * strides[0] + columns.to(tl.int64)[None, :] * strides[1]
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_vector(X, columns, WIDTH: tl.constexpr):
    return tl.load(X + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["n_rows", "threshold"], do_not_specialize_on_alignment=["Seed"])
def add_norm_forward(
    Y, Twin, Sum, Stats, X, x_strides, Residual, residual_strides, Weight, Bias, XBias,
    Seed, threshold, rescale, eps, n_rows,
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
        mean = tl.sum(x, 1) / WIDTH
        # Without this correction a constant row keeps a rounding error, which a tiny eps inflates.
        mean += tl.sum(tl.where(mask, x - mean[:, None], 0.0), 1) / WIDTH
        x = tl.where(mask, x - mean[:, None], 0.0)
        rstd = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + tl.cast(eps, tl.float32))
        tl.store(Stats + 2 * rows, mean, mask=rows < n_rows)
        tl.store(Stats + 2 * rows + 1, rstd, mask=rows < n_rows)
        y = x * rstd[:, None]
        if Weight is not None:
            y *= _load_vector(Weight, columns, WIDTH)
        if Bias is not None:
            y += _load_vector(Bias, columns, WIDTH)
        tl.store(Y + cells, y, mask=mask)
        if Twin is not None:
            tl.store(Twin + cells, y, mask=mask)


@triton.jit(do_not_specialize=["n_rows", "threshold"], do_not_specialize_on_alignment=["Seed"])
def add_norm_backward(
    DX, DResidual, Partials, DY, dy_strides, DTwin, d_twin_strides, DSum, d_sum_strides,
    Sum, sum_strides, Stats, Weight, Seed, threshold, rescale, n_rows,
    D_WEIGHT: tl.constexpr, D_BIAS: tl.constexpr, D_X_BIAS: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each program walks over row blocks, and keeps its three column sums in registers."""
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    stream = open_stream(Seed, tl.cast(0, tl.int64))
    if Weight is not None:
        weight = _load_vector(Weight, columns, WIDTH)
    d_weight = tl.zeros((COLUMNS,), tl.float32)
    d_bias = tl.zeros((COLUMNS,), tl.float32)
    d_x_bias = tl.zeros((COLUMNS,), tl.float32)

    for block in tl.range(program, tl.cdiv(n_rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)
        mask = (rows < n_rows)[:, None] & (columns < WIDTH)[None, :]
        cells = rows[:, None] * WIDTH + columns[None, :]
        if DY is not None:
            dy = _load(DY, dy_strides, rows, columns, mask)
            if DTwin is not None:
                dy += _load(DTwin, d_twin_strides, rows, columns, mask)
            mean = tl.load(Stats + 2 * rows, mask=rows < n_rows, other=0.0)[:, None]
            rstd = tl.load(Stats + 2 * rows + 1, mask=rows < n_rows, other=0.0)[:, None]
            normed = tl.where(
                mask, (_load(Sum, sum_strides, rows, columns, mask) - mean) * rstd, 0.0
            )
            if D_WEIGHT:
                d_weight += tl.sum(dy * normed, 0)
            if D_BIAS:
                d_bias += tl.sum(dy, 0)
            if Weight is not None:
                dy *= weight
            along = tl.sum(dy * normed, 1)[:, None] / WIDTH
            dx = (dy - tl.sum(dy, 1)[:, None] / WIDTH - normed * along) * rstd
            if DSum is not None:
                dx += _load(DSum, d_sum_strides, rows, columns, mask)
        else:
            dx = _load(DSum, d_sum_strides, rows, columns, mask)
        if DResidual is not None:
            tl.store(DResidual + cells, dx, mask=mask)
        if Seed is not None:
            keep = keep_rows(stream, rows, threshold, COLUMNS)
            dx *= tl.where(keep, tl.cast(rescale, tl.float32), 0.0)
        if DX is not None:
            tl.store(DX + cells, dx, mask=mask)
        if D_X_BIAS:
            d_x_bias += tl.sum(dx, 0)

    if D_WEIGHT:
        tl.store(Partials + program * 3 * WIDTH + columns, d_weight, mask=columns < WIDTH)
    if D_BIAS:
        tl.store(Partials + (program * 3 + 1) * WIDTH + columns, d_bias, mask=columns < WIDTH)
    if D_X_BIAS:
        tl.store(Partials + (program * 3 + 2) * WIDTH + columns, d_x_bias, mask=columns < WIDTH)


@triton.jit(do_not_specialize=["n_programs"])
def add_norm_reduce(
    Partials, DWeight, DBias, DXBias, n_programs,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Add up the (programs, 3, width) partial sums, straight into the parameters' types."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    Outputs = (DWeight, DBias, DXBias)
    for which in tl.static_range(3):
        if Outputs[which] is not None:
            if tl.program_id(1) == which:
                total = tl.zeros((ROWS, COLUMNS), tl.float32)
                for start in range(0, n_programs, ROWS):
                    rows = start + tl.arange(0, ROWS)[:, None]
                    mask = (rows < n_programs) & (columns < WIDTH)[None, :]
                    cells = (rows * 3 + which) * WIDTH + columns[None, :]
                    total += tl.load(Partials + cells, mask=mask, other=0.0)
                tl.store(Outputs[which] + columns, tl.sum(total, 0), mask=columns < WIDTH)


_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def _shape(width: int, elements: int) -> tuple[int, int, int]:
    """(columns, rows, warps) of a block of about `elements`, with at most 32 per thread."""
    columns = max(16, 1 << (width - 1).bit_length())
    return columns, max(1, elements // columns), min(16, max(4, columns // 512))


def _rows(tensor: Tensor | None, width: int) -> tuple[Tensor | None, tuple[int, ...] | None]:
    """A tensor and its strides as a matrix. Only leading axes that do not merge cost a copy."""
    if tensor is None:
        return None, None
    if tensor.is_contiguous():
        return tensor, (width, 1)
    tensor = tensor.reshape(-1, width)
    return tensor, tensor.stride()


def forward(
    outputs: tuple[Tensor | None, ...],
    x: Tensor,
    residual: Tensor | None,
    vectors: tuple[Tensor | None, ...],
    seed: Tensor | None,
    dropout_p: float,
    eps: float,
    sum_dtype: torch.dtype,
) -> None:
    """Fill `outputs` = (y, twin, sum, stats), given `vectors` = (weight, bias, x_bias)."""
    width = x.shape[-1]
    n_rows = x.numel() // width
    columns, rows, warps = _shape(width, 2048)
    launch(
        add_norm_forward, (-(-n_rows // rows), 1),
        *outputs, *_rows(x, width), *_rows(residual, width), *vectors,
        seed, *dropout_constants(dropout_p), eps, n_rows,
        _TYPES[sum_dtype], width, columns, rows, warps=warps,
    )  # fmt: skip


def backward(
    row_grads: tuple[Tensor | None, ...],
    vector_grads: tuple[Tensor | None, ...],
    incoming: tuple[Tensor | None, ...],
    total: Tensor | None,
    stats: Tensor | None,
    weight: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
) -> None:
    """Fill (dx, d_residual) and (d_weight, d_bias, d_x_bias) from (dy, d_twin, d_sum)."""
    dy, d_twin, d_sum = incoming
    first = d_sum if dy is None else dy
    assert first is not None
    width = first.shape[-1]
    n_rows = first.numel() // width
    columns, rows, warps = _shape(width, 2048)
    # Enough programs to keep the memory busy, and few enough for the partial sums to be small.
    programs = min(-(-n_rows // rows), processors(first.device) * max(1, 12 // warps))
    wanted = [grad is not None for grad in vector_grads]
    partials = first.new_empty((programs, 3, width), dtype=torch.float32) if any(wanted) else None
    stages = 3 if columns <= 2048 else 1  # wider rows would not fit in shared memory
    launch(
        add_norm_backward, (programs, 1),
        *row_grads, partials, *_rows(dy, width), *_rows(d_twin, width), *_rows(d_sum, width),
        *_rows(total, width), stats, weight, seed, *dropout_constants(dropout_p), n_rows,
        *wanted, width, columns, rows, stages, warps=warps,
    )  # fmt: skip
    if partials is not None:
        grid = (-(-width // 32), 3)
        launch(add_norm_reduce, grid, partials, *vector_grads, programs, width, 32, 128)
