"""Launches of the attention kernels, on (batch, heads, rows, dim) operands with any strides.

Each takes its own tensors and then the inputs: q, k, v, the int32 starts of packed queries and of
packed keys, the padding, the mask, the seed and the contiguous float32 bias by distance. All but
the first three may be None.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from triton import JITFunction

from ...compat import empty_vector
from ...reference.rates import dropout_constants
from ..launching import Launch, Pointer
from ..target import dot_precision
from . import tiles
from .backward_joint import attention_backward_joint
from .backward_key_value import attention_backward_key_value
from .backward_query import attention_backward_query
from .forward import attention_forward

Sizes = tuple[int, ...]


class Problem(NamedTuple):
    """What the forward and backward kernels must agree on."""

    device: torch.device
    dtype: torch.dtype
    q_shape: Sizes
    v_shape: Sizes
    strides: tuple[Sizes, Sizes, Sizes]  # of q, k and v
    sequences: int | None  # how many, if they are packed
    padding_stride: int  # of the contiguous (batch, keys) padding, in which True hides
    mask_strides: Sizes | None  # broadcast to the scores; True keeps, a float is added
    dropout_p: float
    causal: bool
    scale: float
    reach: int = 0  # of the (heads, 2 * reach + 1) bias by distance
    window: int | None = None  # how far from its query a key may lie
    same_tokens: bool = False  # whether the keys are cut into sequences just as the queries are


def _shared_arguments(problem: Problem, *others: Sizes) -> tuple[tuple[Hashable, ...], tiles.Plan]:
    batch, heads, n_queries, dim = problem.q_shape
    _, key_heads, n_keys, value_dim = problem.v_shape
    # Multiples of 16 need no hint, and looking no further saves host time in the usual case.
    align = 1
    if (dim | value_dim) % 16:
        align = math.gcd(8, *(s for strides in (*problem.strides, *others) for s in strides[:3]))
    length = max(n_queries, n_keys)
    if problem.sequences is not None:
        # The longest sequence is no guide, since most are far shorter. Most tokens lie in
        # sequences of up to about one and a half times the mean.
        batch = problem.sequences
        length = min(length, 3 * length // max(2 * batch, 1))
    if problem.window is not None:  # tall tiles would mostly hold scores outside it
        length = min(length, 2 * problem.window + 1)
    arguments = (
        *problem.strides, batch, heads, heads // key_heads, n_queries, n_keys,
        problem.padding_stride, *(problem.mask_strides or (0, 0, 0, 1)),
        *dropout_constants(problem.dropout_p), problem.scale, problem.reach,
        dim, value_dim, align, problem.causal, problem.window,
        dot_precision(problem.dtype, problem.device),
    )  # fmt: skip
    dense = problem.mask_strides is not None or problem.reach > 0
    return arguments, tiles.choose(problem.device, problem.dtype, (dim, value_dim), length, dense)


def _launch(
    kernel: JITFunction, problem: Problem, tile: tiles.Tile, owns_keys: bool, *scalars: Hashable
) -> Launch:
    """The grid has one axis, as the other two stop at 65,535. `addressing.locate` inverts it."""
    batch, heads, rows, dim = problem.v_shape if owns_keys else problem.q_shape
    block = tile.keys if owns_keys else tile.queries
    programs = batch * heads * -(-rows // block)
    if problem.sequences is not None:
        programs = heads * (rows // block + problem.sequences + 1)
    # Left alone, ptxas aims small tiles at 128 or 168 registers, and these variants then spill.
    heavy = problem.window is not None or problem.reach or problem.causal
    heavy = heavy or (owns_keys and dim > 64)
    options = {"registers": 255} if heavy and tile.queries == 16 and tile.warps <= 4 else {}
    return Launch(
        kernel, (programs, 1), *scalars, *tile[:2], warps=tile.warps, stages=tile.stages, **options
    )


def forward_launch(problem: Problem, out: Sizes) -> Launch:
    """Takes the output, with the strides `out`, and contiguous (batch, heads, 2, queries) stats."""
    shared, plan = _shared_arguments(problem, out)
    return _launch(attention_forward, problem, plan.forward, False, out, *shared)


class Backward(NamedTuple):
    """The dQ kernel and then the keys', or the joint kernel alone."""

    first: Launch
    second: Launch | None

    def __call__(
        self, dq: Pointer, dk: Pointer, dv: Pointer, d_mask: Tensor | None, sums: Tensor | None,
        out: Tensor, stats: Tensor, d_out: Tensor, *inputs: Pointer | None,
    ) -> None:  # fmt: skip
        """`d_mask` is None, or zeroed and contiguous. `sums` is None, or from `distance_sums`."""
        if self.second is None:
            return self.first(dq, dk, dv, out, stats, d_out, *inputs)
        row_terms = empty_vector(2 * stats.numel(), torch.float32)
        self.first(dq, d_mask, sums, out, stats, d_out, row_terms, *inputs)
        self.second(dk, dv, d_out, row_terms, *inputs)

    def distance_sums(self, distances: Tensor, batch: int) -> Tensor:
        """Room for the bias's gradient, which is then the sum over axes 0 and 2.

        `batch` is 1 for packed sequences.
        """
        heads, entries = distances.shape
        programs = self.first.grid[0] // max(batch * heads, 1)
        return distances.new_empty(batch, heads, programs, entries)


def _can_be_joint(problem: Problem) -> bool:
    plain = problem.mask_strides is None and not problem.reach and problem.dtype.itemsize == 2
    return plain and problem.same_tokens and problem.q_shape == problem.v_shape


def backward_launches(
    problem: Problem, out: Sizes, d_out: Sizes, dq: Sizes, dk: Sizes, dv: Sizes
) -> Backward:
    """From those tensors' strides."""
    shared, plan = _shared_arguments(problem, out, d_out, dq, dk, dv)
    if plan.joint is not None and _can_be_joint(problem):
        strides = (dq, dk, dv, out, d_out)
        joint = _launch(attention_backward_joint, problem, plan.joint, True, *strides, *shared)
        return Backward(joint, None)
    return Backward(
        _launch(attention_backward_query, problem, plan.query, False, dq, out, d_out, *shared),
        _launch(
            attention_backward_key_value, problem, plan.key_value, True, dk, dv, d_out, *shared
        ),
    )
