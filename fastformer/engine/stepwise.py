"""Running steps op by op, under autograd. This route takes any device, part and tracer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import routing
from ..ops.activation import activate
from ..ops.arguments import autocast_dtype
from ..ops.attention import Visibility, attend, check_mask_heads, merge_heads, split_inputs
from ..ops.layer_norm import Norm, add_norm
from ..ops.rotary import rotate
from ..reference import activation as reference_activation
from ..reference import attention as reference_attention
from ..reference.dropout import dropout as drop
from .context import Context
from .layout import Layout
from .spec import Attention, Called, Dropout, FeedForward, Linear, Projection, input_projections
from .steps import Seeds, Step, draw_step_seeds
from .weights import without_gaps

Projected = tuple[Tensor, Tensor | None, Tensor | None]  # as `ops.attention` takes Q, K and V
Unbiased = tuple[Tensor, Tensor | None]  # a product, and the bias that is still to be added


def project(part: Projection, x: Tensor) -> Tensor:
    if isinstance(part, Linear):
        return F.linear(x, part.weight, part.bias)
    return _call(part, x, "linear", "projection") if isinstance(part, Called) else part(x)


def _is_ordinary(part: Projection) -> bool:
    return isinstance(part, Linear) and routing.is_ordinary(part.weight)


def _project_unbiased(part: Any, x: Tensor, leave_bias: bool) -> Unbiased:
    """`leave_bias` says that a kernel follows, which can add it at no cost."""
    if leave_bias and _is_ordinary(part):
        return F.linear(x, part.weight), part.bias
    return project(part, x), None


def _one_product(parts: Sequence[Any], x: Tensor) -> Tensor | None:
    """Several Linears of one input as one product, where joining their weights pays.

    On a GPU it does in training, whose backward saves four products and two adds, and whenever the
    input is larger than the weights. On the CPU it never does.
    """
    if routing.obstacle(x) or not (torch.is_grad_enabled() or x.numel() >= x.shape[-1] ** 2):
        return None
    for part in parts:
        if not _is_ordinary(part) or part.weight.shape != parts[0].weight.shape:
            return None
    (biases,) = without_gaps([[part.bias for part in parts]])
    bias = None if biases[0] is None else torch.cat([*biases])
    return F.linear(x, torch.cat([part.weight for part in parts]), bias)


def _split(stacked: Any, shares: list[int]) -> list[Linear]:
    sizes = [share * stacked.weight.shape[0] // 3 for share in shares]
    biases = [None] * len(sizes) if stacked.bias is None else stacked.bias.split(sizes)
    return [Linear(weight, bias) for weight, bias in zip(stacked.weight.split(sizes), biases)]


def project_inputs(attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Projected:
    """In as few matrix products as the inputs allow."""
    parts: Sequence[Any] = attention.inputs
    if all(isinstance(part, Linear) for part in parts):
        widths = [x.shape[-1] for x in (query, key, value)]
        if widths != (expected := [part.weight.shape[1] for part in parts] * (3 // len(parts))):
            raise ValueError(f"query, key and value have widths {widths}, expected {expected}")
    if len(parts) == 1:
        if query is key and key is value:
            return project(parts[0], query), None, None
        parts = _split(parts[0], [1, 2] if key is value else [1, 1, 1])
        if key is value:
            return project(parts[0], query), project(parts[1], key), None
    elif query is key and key is value:
        if (qkv := _one_product(parts, query)) is not None:
            return qkv, None, None
    elif key is value and (kv := _one_product(parts[1:], key)) is not None:
        return project(parts[0], query), kv, None
    return project(parts[0], query), project(parts[1], key), project(parts[2], value)


def with_positions(
    attention: Attention, projected: Projected, keys: Visibility, layout: Layout
) -> tuple[Projected, Visibility]:
    """With Q and K turned, and the keys narrowed to a window, if the attention has those."""
    if attention.rotation is not None and layout.angles is not None:
        projected = (
            rotate(projected[0], layout.angles, attention.rotation, attention.heads),
            None,
            None,
        )
    return projected, keys if attention.window is None else keys._replace(window=attention.window)


def attend_heads(
    attention: Attention,
    projected: Projected,
    keys: Visibility,
    batch_first: bool,
    maps: list[Tensor] | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    """Attention between its projections. The weights appended to `maps` include the dropout."""
    heads, p, scale = attention.heads, attention.dropout, attention.scale
    axis = 0 if batch_first else 1
    check_mask_heads(keys.mask, heads)
    if maps is None:
        return attend(
            *projected, keys, heads=heads, batch_axis=axis, dropout_p=p, scale=scale, seed=seed
        )
    routing.note("attention", "reference", "the weights were asked for, and no kernel stores them")
    q, k, v = split_inputs(*projected, heads, axis)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    mask = reference_attention.with_window_and_distances(
        q, k, keys.mask, keys.distances, keys.window
    )
    weights = reference_attention.weights(q, k, mask, keys.padding, keys.causal, scale)
    maps.append(F.dropout(weights, p) if p else weights)
    return merge_heads(maps[-1] @ v, projected[0].dim() == 3, axis)


def _widen(part: FeedForward, x: Tensor) -> Unbiased:
    """The input of the activation, with that of any gate beside it."""
    if part.gate is None:
        return _project_unbiased(part.up, x, not part.holds_gate)
    both = _one_product((part.up, part.gate), x)
    if both is None:
        both = torch.cat([project(part.up, x), project(part.gate, x)], -1)
    return both, None


def feed_forward(part: FeedForward, x: Tensor, seed: Tensor | None, leave_bias: bool) -> Unbiased:
    _, up, activation, dropout, out, gate, dtype, holds_gate = part
    if isinstance(out, Linear) and autocast_dtype(x) is not None:
        dtype = None  # the product would cast it back
    reason = routing.obstacle(x, cuda_cpp=True)
    if reason is None and isinstance(activation, str) and not isinstance(dropout, Called):
        hidden, bias = _widen(part, x)
        apply = partial(
            activate, hidden, bias, activation, dropout_p=dropout, seed=seed, gated=part.gated
        )
        if isinstance(out, Linear) and _is_ordinary(out) and dtype in (None, hidden.dtype):
            hidden = apply(weight=out.weight)
            return (hidden, out.bias) if leave_bias else (_with_bias(hidden, out.bias), None)
        return project(out, apply() if dtype is None else apply().to(dtype)), None
    custom = "activation" if isinstance(activation, Called) else "dropout"
    routing.note("bias_activation", "reference", reason or f"its {custom} is custom or has hooks")
    hidden = project(up, x)
    if holds_gate:
        hidden, own_gate = hidden.chunk(2, -1)
    if isinstance(activation, Called):
        hidden = activation.module(hidden)
    else:
        hidden = reference_activation.FUNCTIONS[activation](hidden)
    if part.gated:
        hidden = hidden * (own_gate if gate is None else project(gate, x))
    hidden = dropout.module(hidden) if isinstance(dropout, Called) else drop(hidden, dropout)
    return _project_unbiased(out, hidden if dtype is None else hidden.to(dtype), leave_bias)


def _with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.to(x.dtype)


def _branch(step: Step, x: Tensor, context: Context, seed: Any, leave_bias: bool) -> Unbiased:
    branch = step.branch
    if isinstance(branch, FeedForward):
        return feed_forward(branch, x, seed, leave_bias)
    if isinstance(branch, Called):
        return branch.module(x, context), None
    assert branch is not None
    if context.cache is not None:
        attended = context.cache.attend(branch, x)
    else:
        source, keys = context.source(x, branch.cross), context.keys(branch.cross)
        projected = project_inputs(branch, x, source, source)
        projected, keys = with_positions(branch, projected, keys, context.layout)
        attended = attend_heads(
            branch, projected, keys, context.layout.batch_first, context.maps, seed
        )
    if step.rows is not None:
        attended = attended.flatten(0, -2).index_select(0, step.rows)
    return _project_unbiased(branch.out, attended, leave_bias)


def _call(part: Called, x: Tensor, op: str, name: str) -> Tensor:
    routing.note(op, "module", f"the {name} is custom or has hooks")
    return part.module(x)


def _add_and_normalise(
    norm: Norm | Called | None, step: Step, output: Unbiased, residual: Tensor | None, seed: Any
) -> tuple[Tensor, Tensor]:
    """`ops.layer_norm.add_norm`, with those of its parts called that have to be."""
    x, bias = output
    p: Dropout = step.dropout
    if step.scale is not None:
        x, bias = _with_bias(x, bias) * step.scale, None
    if isinstance(p, Called):
        x, bias, p = _call(p, _with_bias(x, bias), "dropout", "dropout"), None, 0.0
    if step.clamp is not None:
        x = add_norm(x, residual, None, x_bias=bias, dropout_p=p, seed=seed)[0]
        x, residual, bias, p = step.clamp(x), None, None, 0.0
    fused = norm if isinstance(norm, Norm) else None
    if fused is not None or residual is not None:
        following = step.following
        for_matmul = isinstance(following, Attention | FeedForward) and all(
            isinstance(part, Linear) for part in input_projections(following)
        )
        x, residual = add_norm(
            x, residual, fused,
            x_bias=bias, dropout_p=p, seed=seed, pre_norm=step.pre_norm, for_matmul=for_matmul,
        )  # fmt: skip
    if not isinstance(norm, Called):
        return x, x if residual is None else residual
    normed = _call(norm, x, "add_norm", "norm")
    return normed, x if step.pre_norm else normed


def run(steps: Sequence[Step], x: Tensor, context: Context) -> Tensor:
    kernels = routing.obstacle(x) is None
    seeds: list[Seeds] = [(None, None)] * len(steps)
    if kernels:
        seeds = draw_step_seeds(steps, x.device)
    hidden = residual = x
    for step, (branch_seed, seed) in zip(steps, seeds):
        if step.branch is None:
            hidden, residual = _add_and_normalise(step.norm, step, (residual, None), None, None)
            continue
        output = _branch(step, hidden, context, branch_seed, kernels)
        if step.rows is not None:
            residual = residual.flatten(0, -2).index_select(0, step.rows)
        hidden, residual = _add_and_normalise(step.norm, step, output, residual, seed)
    return residual
