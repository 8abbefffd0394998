"""The MultiheadAttention drop-in, and its description."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat import children
from ..engine import fusable, weights
from ..engine.backends.torch_ops import attend_heads
from ..engine.context import Context, Projected, Request
from ..engine.layout import padded
from ..engine.lower import attend_op
from ..engine.spec import Attention, Linear, Projection, Weight
from ..engine.weights import Matrix
from ..ops import routing
from ..ops.attention import Visibility
from .drop_in import drop_in
from .masks import ATTENTION, Masks, describe_batch


def describe_attention(module: nn.MultiheadAttention, cross: bool = False) -> Attention:
    weight, bias = (fusable.optional_weight(module, f"in_proj_{n}") for n in ("weight", "bias"))
    if weight is not None:
        inputs: tuple[Linear, ...] = (Linear(weight, bias),)
    else:
        inputs = tuple(
            Linear(Weight(module, f"{name}_proj_weight"), bias and bias._replace(third=index))
            for index, name in enumerate("qkv")
        )
    # Torch reads the weights of `out_proj` and never calls it, so nothing on it has any effect.
    out = fusable.weights_of_linear(children(module)["out_proj"])
    heads, rate = module.num_heads, module.dropout if module.training else 0.0
    return Attention(
        module, inputs, out, heads, heads, module.embed_dim // heads, rate, cross=cross
    )


def apply(part: Projection, x: Tensor) -> Tensor:
    if isinstance(part, Linear):
        return F.linear(x, *fusable.read(part))
    routing.note("linear", "module", "the projection is custom or has hooks")
    return part.function(x)


def _unstacked(stacked: Matrix, thirds: Sequence[int]) -> list[Matrix]:
    sizes = [count * stacked.weight.shape[0] // 3 for count in thirds]
    biases = [None] * len(sizes) if stacked.bias is None else stacked.bias.split(sizes)
    return [Matrix(weight, bias) for weight, bias in zip(stacked.weight.split(sizes), biases)]


def project_inputs(attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Projected:
    """For a lone attention, whose three inputs may all differ, in as few matmuls as they allow."""
    parts = attention.inputs
    linears = [fusable.read(part) for part in parts if isinstance(part, Linear)]
    if len(linears) < len(parts):
        return apply(parts[0], query), apply(parts[1], key), apply(parts[2], value)
    widths = [x.shape[-1] for x in (query, key, value)]
    if widths != (expected := [one.weight.shape[1] for one in linears] * (3 // len(linears))):
        raise ValueError(f"query, key and value have widths {widths}, expected {expected}")
    if query is key and key is value:
        results = weights.project(linears, query)
    elif key is value:
        first, *rest = _unstacked(linears[0], [1, 2]) if len(linears) == 1 else linears
        results = [F.linear(query, *first), *weights.project(rest, key)]
    else:
        linears = _unstacked(linears[0], [1, 1, 1]) if len(linears) == 1 else linears
        results = [F.linear(x, *one) for x, one in zip((query, key, value), linears)]
    q, k, v = (*results, None, None)[:3]
    assert q is not None
    return q, k, v


def has_extra_keys(module: nn.MultiheadAttention) -> bool:
    return module.bias_k is not None or module.add_zero_attn


def _add_extra_keys(
    module: nn.MultiheadAttention, projections: Projected, seen: Visibility, need_weights: bool
) -> tuple[Projected, Visibility]:
    """Append the keys and values of `add_bias_kv` and `add_zero_attn`, which every query sees."""
    q, k, v = projections
    if k is None:
        q, k, v = q.chunk(3, -1)
    elif v is None:
        k, v = k.chunk(2, -1)
    axis = int(module.batch_first and q.dim() == 3)
    n_queries, n_keys = q.shape[axis], k.shape[axis]
    row = [1 if i == axis else size for i, size in enumerate(k.shape)]

    def extend(x: Tensor, bias: Tensor | None) -> Tensor:
        rows = [] if bias is None else [bias.flatten().to(x.dtype).expand(row)]
        return torch.cat([x, *rows, *[x.new_zeros(row)] * module.add_zero_attn], axis)

    k, v = extend(k, module.bias_k), extend(v, module.bias_v)
    extra = (0, k.shape[axis] - n_keys)
    mask, padding, causal = seen.mask, seen.padding, seen.causal
    # Torch hides the extra keys from a causal query only when it can drop the mask for the hint.
    if causal and (padding is not None or mask is not None or need_weights):
        lower = torch.ones(n_queries, n_keys, dtype=torch.bool, device=q.device).tril()
        mask = lower[None, None] if mask is None else torch.where(lower, mask, -torch.inf)
        causal = False
    if mask is not None:
        mask = F.pad(mask, extra, value=mask.dtype == torch.bool)
    return (q, k, v), Visibility(mask, None if padding is None else F.pad(padding, extra), causal)


@drop_in
class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention` on the fused kernel, which needs `need_weights=False`.

    Unlike torch's, it also takes `is_causal=True` without a mask.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested:
            routing.note("attention", "torch", "the input is a nested tensor")
            options = (need_weights, attn_mask, average_attn_weights, is_causal)
            return super().forward(query, key, value, key_padding_mask, *options)
        if key.shape[:-1] != value.shape[:-1]:
            raise ValueError(
                f"key {tuple(key.shape)} and value {tuple(value.shape)} may differ in width only"
            )
        masks = Masks(attn_mask, key_padding_mask, is_causal)
        batch = describe_batch(masks, ATTENTION, query, key, self.batch_first)
        attention, layout = describe_attention(self), padded(batch, query.device)
        projected, keys = project_inputs(attention, query, key, value), layout.keys
        if has_extra_keys(self):
            projected, keys = _add_extra_keys(self, projected, keys, need_weights)
        maps: list[Tensor] | None = [] if need_weights else None
        context = Context(layout, request=Request(maps=maps))
        out = apply(attention.out, attend_heads(attend_op(attention), projected, keys, context))
        if maps is None:
            return out, None
        weights = maps[0].mean(1) if average_attn_weights else maps[0]
        return out, weights if query.dim() == 3 else weights[0]
