"""Launches of the disentangled kernels, on contiguous tensors.

Each takes its own tensors and then the inputs: Q, K and V side by side, the position tables side by
side, the int32 buckets, the int32 starts of packed sequences, the padding and the seed. All but the
first may be None.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from triton import JITFunction

from ...compat import empty_vector
from ...reference.rates import dropout_constants
from ..launching import Launch
from ..target import dot_precision
from .positions import count_splits, disentangled_backward_positions, disentangled_reduce_positions
from .tokens import (
    disentangled_backward_key_value,
    disentangled_backward_query,
    disentangled_forward,
)

_MOST_SPLITS = 16  # of one head's main diagonal, which with 12 heads fills a large GPU
_REDUCED_ROWS = 16
_SHORT_MEAN = 32  # up to this mean length, most sequences fit a few of the smallest tiles


class Problem(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    tokens: int
    sequences: int
    packed: bool
    longest: int  # at least the longest sequence's length
    heads: int
    dim: int
    position_queries: bool
    position_keys: bool
    positions: int  # the tables' rows
    reach: int
    dropout_p: float
    scale: float


def _tile(problem: Problem) -> tuple[int, int]:
    """Its side and its warps. They were chosen by their machine code, and none has been timed."""
    if problem.dtype.itemsize == 4:
        return 16, 4
    is_short = problem.tokens <= _SHORT_MEAN * problem.sequences
    return (16, 2) if is_short else (32, 4)


def _launch(kernel: JITFunction, problem: Problem, programs: int, *scalars: Hashable) -> Launch:
    tile, warps = _tile(problem)
    length = problem.tokens if problem.packed else problem.tokens // problem.sequences
    return Launch(
        kernel, (programs, 1), *scalars, problem.sequences, length, problem.tokens,
        problem.positions, problem.reach, *dropout_constants(problem.dropout_p), problem.scale,
        problem.heads, problem.dim, int(problem.position_queries), int(problem.position_keys),
        dot_precision(problem.dtype, problem.device), tile, warps=warps, stages=1, registers=255,
    )  # fmt: skip


def _tiles(problem: Problem) -> int:
    """Of one head, as `addressing.locate` counts them."""
    tile = _tile(problem)[0]
    if problem.packed:
        return problem.tokens // tile + problem.sequences + 1
    return problem.sequences * -(-problem.tokens // problem.sequences // tile)


def forward(problem: Problem, out: Tensor, stats: Tensor, *inputs: Tensor | None) -> None:
    """`stats` is float32 (heads, 2, tokens)."""
    _launch(disentangled_forward, problem, problem.heads * _tiles(problem))(out, stats, *inputs)


def backward(
    problem: Problem, d_qkv: Tensor, d_positions: Tensor | None,
    out: Tensor, d_out: Tensor, stats: Tensor, *inputs: Tensor | None,
) -> None:  # fmt: skip
    programs = problem.heads * _tiles(problem)
    deltas = empty_vector(problem.heads * problem.tokens, torch.float32)
    _launch(disentangled_backward_query, problem, programs)(
        d_qkv, deltas, out, d_out, stats, *inputs
    )
    _launch(disentangled_backward_key_value, problem, programs)(
        d_qkv, deltas, d_out, stats, *inputs
    )
    if d_positions is None:
        return

    tile, most_splits = _tile(problem)[0], min(_MOST_SPLITS, _tiles(problem))
    far = -(-problem.reach // tile) + 1
    schedule = (most_splits, min(far, max(problem.longest - 1, 0) // tile), far)
    splits = count_splits(*schedule)
    programs, parts = problem.heads * splits, problem.position_queries + problem.position_keys
    partials = empty_vector(programs * 2 * (2 * tile) * problem.dim, torch.float32)
    written = empty_vector(programs, torch.int32)
    walk = _launch(disentangled_backward_positions, problem, programs, splits, *schedule)
    walk(partials, written, deltas, d_out, stats, *inputs)
    grid = (-(-problem.positions // _REDUCED_ROWS), parts * problem.heads)
    sizes = (
        problem.positions,
        problem.reach,
        problem.heads,
        problem.dim,
        parts,
        tile,
        _REDUCED_ROWS,
    )
    reduce = Launch(disentangled_reduce_positions, grid, splits, *schedule, *sizes, stages=1)
    _, _, buckets, *_ = inputs
    reduce(d_positions, partials, written, buckets)
