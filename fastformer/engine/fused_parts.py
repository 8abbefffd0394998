"""Attention, feed-forward and add-and-norm, forward and backward by hand, on the launchers.

Every microsecond here is paid once per layer. So activations are contiguous (rows, width) matrices
whatever the layout, a launch is worked out once per run of layers, and nothing is checked again
that the layer's `Operands` vouch for. A branch stops short of its last bias.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ..compat import empty_matrix, empty_vector
from ..kernels import extension
from ..ops.attention import Visibility, mask_strides, merge_heads, reach_of, split_inputs
from .layout import Layout
from .spec import Attention


class Run:
    """What the layers of one call share, forward and backward. It holds no tensor."""

    def __init__(self, device: torch.device, dtype: torch.dtype, stored: torch.dtype) -> None:
        self.device, self.dtype, self.stored = device, dtype, stored  # of products, of parameters
        self.once: Callable[..., Any] = cache(lambda function, *args: function(*args))

    def gradient(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """`a @ b`, which under autocast leaves the accumulators as float32, with no cast."""
        if self.dtype is self.stored:
            return torch.mm(a, b) if out is None else torch.mm(a, b, out=out)
        return torch.mm(a, b, self.stored) if out is None else torch.mm(a, b, self.stored, out=out)


class Keys(NamedTuple):
    """A `Visibility` without its tensors."""

    sequences: int
    packed: bool
    batch_first: bool
    causal: bool
    padding_stride: int
    reach: int


def split_visibility(keys: Visibility, layout: Layout) -> tuple[Keys, Any]:
    """Also returns the tensors, in the kernels' order, and then the layout's angles."""
    padding = None if keys.padding is None else keys.padding.contiguous()
    starts = (None, None) if keys.sequences is None else keys.sequences[:2]
    stride = 0 if padding is None else padding.shape[1]
    sequences = layout.sequences if starts[0] is None else starts[0].shape[0] - 1
    packed, reach = keys.sequences is not None, reach_of(keys.distances)
    plain = Keys(sequences, packed, layout.batch_first, keys.causal, stride, reach)
    return plain, (*starts, padding, keys.mask, keys.distances, layout.angles)


def _attention_launches(
    forward: bool, device: torch.device, dtype: torch.dtype, keys: Keys, q_shape: Any,
    kv_shape: Any, heads: int, dropout_p: float, scale: float | None, mask_steps: Any,
    window: int | None,
) -> Any:  # fmt: skip
    """`q_shape` is that of Q, K and V side by side, unless there is a `kv_shape`."""
    batch = 1 if keys.packed else keys.sequences
    inner = q_shape[1] // 3 if kv_shape is None else q_shape[1]
    same_tokens, kv_shape, dim = kv_shape is None, kv_shape or q_shape, inner // heads

    def strides(rows: int, width: int) -> tuple[int, ...]:
        if batch == 1:  # a stride that followed the length would miss the cache of binaries
            return 0, dim, width, 1
        if keys.batch_first:
            return rows // batch * width, dim, width, 1
        return width, dim, batch * width, 1

    q, kv, out = strides(*q_shape), strides(*kv_shape), strides(q_shape[0], inner)
    shapes = [(batch, heads, rows // batch, dim) for rows, _ in (q_shape, kv_shape)]
    problem = kernels.attention.Problem(
        device, dtype, shapes[0], shapes[1], (q, kv, kv),
        keys.sequences if keys.packed else None, keys.padding_stride, mask_steps,
        dropout_p, keys.causal, dim**-0.5 if scale is None else float(scale), keys.reach,
        window, same_tokens,
    )  # fmt: skip
    if forward:
        return kernels.attention.forward_launch(problem, out)
    return kernels.attention.backward_launches(problem, out, out, q, kv, kv)


def _launches(
    forward: bool, run: Run, part: Attention, keys: Keys, q: Any, kv: Any, mask: Any
) -> Any:
    shapes = (q.shape, None if kv is None else kv.shape)
    settings = (part.heads, part.dropout, part.scale, mask_strides(mask, part.heads), part.window)
    return run.once(_attention_launches, forward, run.device, run.dtype, keys, *shapes, *settings)


def _rotate(run: Run, part: Attention, qkv: Tensor, angles: Tensor, backward: bool) -> None:
    settings = (qkv.shape[0], part.heads, angles.shape, part.rotation, backward, True)
    run.once(kernels.rotary.launch, *settings)(qkv, qkv, angles)


class _ColumnPointer:
    """The columns of a matrix from `first` on. To a launch it is a tensor, at far less cost."""

    __slots__ = ("address", "dtype")

    def __init__(self, matrix: Tensor, first: int) -> None:
        self.address, self.dtype = matrix.data_ptr() + first * matrix.itemsize, matrix.dtype

    def data_ptr(self) -> int:
        return self.address


def _qkv(q: Tensor, kv: Tensor | None, inner: int) -> tuple[Any, ...]:
    if kv is None:
        return q, _ColumnPointer(q, inner), _ColumnPointer(q, 2 * inner)
    return q, kv, _ColumnPointer(kv, inner)


def _torchs_attention(part: Attention, keys: Keys, q: Tensor, kv: Tensor | None) -> Tensor:
    axis, sizes = (0, (keys.sequences, -1)) if keys.batch_first else (1, (-1, keys.sequences))
    q, kv = q.unflatten(0, sizes), None if kv is None else kv.unflatten(0, sizes)
    heads = split_inputs(q, kv, None, part.heads, axis)
    out = F.scaled_dot_product_attention(*heads, scale=part.scale)
    return merge_heads(out, True, axis).flatten(0, 1)


class Wanted(NamedTuple):
    """Which gradients a branch has to give."""

    x: bool
    memory: bool
    weight: bool  # of Q, K and V stacked, or of the feed-forward's way up
    bias: bool
    out_weight: bool
    distances: bool


class Gradients(NamedTuple):
    x: Tensor | None = None
    memory: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    out_weight: Tensor | None = None
    distances: Tensor | None = None


class SavedAttention(NamedTuple):
    x: Any  # None, like the memory, if the weight is frozen
    memory: Any
    weight: Tensor
    out_weight: Tensor
    q: Tensor  # or Q, K and V side by side
    kv: Tensor | None
    attended: Tensor
    stats: Tensor
    rows: Tensor | None
    angles: Tensor | None
    query_starts: Tensor | None
    key_starts: Tensor | None
    padding: Tensor | None
    mask: Tensor | None
    seed: Tensor | None
    distances: Tensor | None


class SavedFeedForward(NamedTuple):
    x: Any
    weight: Tensor
    bias: Tensor | None
    out_weight: Tensor
    up: Tensor
    seed: Tensor | None


class SavedNorm(NamedTuple):
    total: Tensor | None
    stats: Tensor | None
    weight: Tensor | None
    seed: Tensor | None
    x: Tensor | None = None  # with its bias, for the gradient of its scale
    x_bias: Tensor | None = None
    x_scale: Tensor | None = None


def attention_forward(
    run: Run, part: Attention, keys: Keys, masks: Any, weight: Tensor, bias: Tensor | None,
    out_weight: Tensor, x: Tensor, memory: Tensor | None, rows: Tensor | None, seed: Tensor | None,
    wanted: Wanted | None, handed_off: bool,
) -> tuple[Tensor, SavedAttention | None]:  # fmt: skip
    """Returns the output's `rows`. Nothing is saved unless gradients are `wanted`."""
    query_starts, key_starts, padding, mask, distances, angles = masks
    shared = (query_starts, key_starts, padding, mask, seed, distances)
    inner = weight.shape[0] // 3
    if memory is None:
        q, kv = F.linear(x, weight, bias), None
    else:
        sizes = (inner, 2 * inner)
        q_weight, kv_weight = weight.split_with_sizes(sizes)
        q_bias, kv_bias = (None, None) if bias is None else bias.split_with_sizes(sizes)
        q, kv = F.linear(x, q_weight, q_bias), F.linear(memory, kv_weight, kv_bias)
    if part.rotation is not None:
        if angles.shape[-1] * part.heads != inner:
            raise ValueError(f"the rotary angles do not fit heads of {inner // part.heads}")
        _rotate(run, part, q, angles, backward=False)
    if handed_off:
        attended = _torchs_attention(part, keys, q, kv)
    else:
        attended = empty_matrix(x.shape[0], inner, run.dtype)
        stats = empty_matrix(x.shape[0], 2 * part.heads, torch.float32)
        launch = _launches(True, run, part, keys, q, kv, mask)
        launch(attended, stats, *_qkv(q, kv, inner), *shared)
    out = F.linear(attended if rows is None else attended.index_select(0, rows), out_weight)
    if wanted is None:
        return out, None
    kept_x, kept_memory = (x, memory) if wanted.weight else (None, None)
    return out, SavedAttention(
        kept_x, kept_memory, weight, out_weight, q, kv, attended, stats, rows, angles, *shared
    )


def attention_backward(
    run: Run, part: Attention, keys: Keys, wanted: Wanted, saved: SavedAttention, d_out: Tensor
) -> Gradients:
    x, memory, weight, out_weight, q, kv, attended, stats, rows, angles, *shared = saved
    d_weight = d_bias = d_out_weight = sums = None
    if wanted.out_weight:
        chosen = attended if rows is None else attended.index_select(0, rows)
        d_out_weight = run.gradient(d_out.T, chosen)
    if not (wanted.x or wanted.memory or wanted.weight or wanted.bias or wanted.distances):
        return Gradients(out_weight=d_out_weight)
    d_attended = d_out.mm(out_weight)
    if rows is not None:
        d_attended = torch.zeros_like(attended).index_copy_(0, rows, d_attended)

    inner = attended.shape[1]
    dq, dkv = torch.empty_like(q), None if kv is None else torch.empty_like(kv)
    launch = _launches(False, run, part, keys, q, kv, saved.mask)
    if wanted.distances and saved.distances is not None:
        sums = launch.distance_sums(saved.distances, 1 if keys.packed else keys.sequences)
    grads = _qkv(dq, dkv, inner)
    launch(*grads, None, sums, attended, stats, d_attended, *_qkv(q, kv, inner), *shared)
    if part.rotation is not None and angles is not None:
        _rotate(run, part, dq, angles, backward=True)

    if dkv is None:
        d_weight = run.gradient(dq.T, x) if wanted.weight else None
        d_bias = dq.sum(0, dtype=run.stored) if wanted.bias else None
        dx = dq.mm(weight) if wanted.x else None
        d_distances = None if sums is None else sums.sum((0, 2))
        return Gradients(dx, None, d_weight, d_bias, d_out_weight, d_distances)
    sizes = (inner, 2 * inner)
    if wanted.weight:
        d_weight = empty_matrix(3 * inner, weight.shape[1], run.stored)
        for grad, source, share in zip((dq, dkv), (x, memory), d_weight.split_with_sizes(sizes)):
            run.gradient(grad.T, source, share)
    if wanted.bias:
        d_bias = empty_vector(3 * inner, run.stored)
        for grad, share in zip((dq, dkv), d_bias.split_with_sizes(sizes)):
            torch.sum(grad, 0, dtype=run.stored, out=share)
    q_weight, kv_weight = weight.split_with_sizes(sizes)
    # Every layer adds to the memory's gradient, so that stays as wide as the parameters.
    d_memory = run.gradient(dkv, kv_weight) if wanted.memory else None
    dx = dq.mm(q_weight) if wanted.x else None
    return Gradients(dx, d_memory, d_weight, d_bias, d_out_weight)


def feed_forward_forward(
    run: Run,
    part: Any,
    weight: Tensor,
    joined_bias: Tensor | None,
    out_weight: Tensor,
    x: Tensor,
    seed: Tensor | None,
    wanted: Wanted | None,
) -> tuple[Tensor, SavedFeedForward | None]:
    """The activation's output is a layer's widest tensor, so its backward kernel makes it again."""
    up, bias = F.linear(x, weight, joined_bias), None
    if not part.gated:
        activated, bias = empty_matrix(x.shape[0], weight.shape[0], run.dtype), part.up.bias
        extension.bias_activation(activated, up, bias, seed, part.activation, part.dropout)
    else:
        activated = empty_matrix(x.shape[0], weight.shape[0] // 2, run.dtype)
        extension.gated_activation(activated, up, seed, part.activation, part.dropout)
    out = F.linear(activated, out_weight)
    if wanted is None:
        return out, None
    return out, SavedFeedForward(x if wanted.weight else None, weight, bias, out_weight, up, seed)


def feed_forward_backward(
    run: Run, part: Any, wanted: Wanted, saved: SavedFeedForward, d_out: Tensor
) -> Gradients:
    x, weight, bias, out_weight, up, seed = saved
    n_rows, inner = up.shape
    d_up = empty_matrix(n_rows, inner, run.dtype)
    activated = empty_matrix(n_rows, out_weight.shape[1], run.dtype) if wanted.out_weight else None
    options, d_activated = (seed, part.activation, part.dropout), d_out.mm(out_weight)
    if not part.gated:
        d_bias = empty_vector(inner, run.stored) if wanted.bias else None
        extension.bias_activation(activated, up, bias, *options, (d_activated, d_up, d_bias))
    else:
        extension.gated_activation(activated, up, *options, (d_activated, d_up))
        d_bias = d_up.sum(0, dtype=run.stored) if wanted.bias else None
    d_out_weight = None if activated is None else run.gradient(d_out.T, activated)
    del activated, d_activated
    d_weight = run.gradient(d_up.T, x) if wanted.weight else None
    return Gradients(d_up.mm(weight) if wanted.x else None, None, d_weight, d_bias, d_out_weight)


def add_norm_forward(
    run: Run, x: Tensor, x_bias: Any, x_scale: Any, p: float, seed: Any, residual: Any, norm: Any,
    y_dtype: Any, copy_dtype: Any, keep_sum: bool,
) -> tuple[Any, Any, Any, Any]:  # fmt: skip
    """Returns what `ops.layer_norm.forward` does."""
    n_rows, width = x.shape
    strides = (width, 1)
    sum_dtype = x.dtype if residual is None or residual.dtype is x.dtype else torch.float32
    y = y_dtype and empty_matrix(n_rows, width, y_dtype)
    y_copy = copy_dtype and empty_matrix(n_rows, width, copy_dtype)
    total = empty_matrix(n_rows, width, sum_dtype) if keep_sum else None
    stats = None if y is None else empty_matrix(n_rows, 2, torch.float32)
    settings = (strides, None if residual is None else strides, p, norm.eps, sum_dtype, norm.rms)
    launch = run.once(kernels.layer_norm.forward_launch, run.device, n_rows, width, *settings)
    launch(
        y, y_copy, total, stats, x, residual, norm.weight, norm.bias, x_bias, x_scale, seed, None
    )
    return y, y_copy, total, stats


def add_norm_backward(
    run: Run, shape: Any, incoming: Any, saved: SavedNorm, p: float, rms: bool,
    x_dtype: Any, residual_dtype: Any, vectors: tuple[bool, ...],
) -> tuple[Any, ...]:  # fmt: skip
    """From the gradients of `y`, its copy and the sum, `ops.layer_norm.backward` and x_scale's."""
    n_rows, width = shape
    dx = x_dtype and empty_matrix(n_rows, width, x_dtype)
    # Then one tensor is both gradients.
    alike = saved.seed is None and saved.x_scale is None and residual_dtype is x_dtype
    d_residual = None if alike else residual_dtype and empty_matrix(n_rows, width, residual_dtype)
    strides = tuple([None if t is None else (width, 1) for t in (*incoming, saved.total)])
    launch, reduce, programs = run.once(
        kernels.layer_norm.backward_launches, run.device, n_rows, width, strides, p, vectors, rms
    )
    partials = reduce and empty_matrix(programs, len(vectors) * width, torch.float32)
    launch(dx, d_residual, partials, *incoming, *saved, None)
    grads = [empty_vector(width, run.stored) if wanted else None for wanted in vectors]
    if reduce is not None:
        reduce(partials, *grads)
    return dx, dx if alike else d_residual, *grads
