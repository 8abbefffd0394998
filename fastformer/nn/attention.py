"""The MultiheadAttention drop-in, and its description."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat import children, weight_and_bias
from ..engine.layout import padded
from ..engine.spec import Attention, Linear
from ..engine.stepwise import Projected, attend_heads, project, project_inputs
from ..ops import routing
from ..ops.attention import Visibility
from .drop_in import drop_in
from .masks import ATTENTION, Masks, describe_batch


def describe_attention(module: Any, cross: bool = False) -> Attention:
    weight, bias = module.in_proj_weight, module.in_proj_bias
    if weight is not None:
        inputs: tuple[Linear, ...] = (Linear(weight, bias),)
    else:
        weights = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        inputs = tuple(Linear(weight, bias) for weight, bias in zip(weights, biases))
    # Torch reads the weights of `out_proj` and never calls it, so nothing on it has any effect.
    out = Linear(*weight_and_bias(children(module)["out_proj"]))
    p = module.dropout if module.training else 0.0
    return Attention(module, inputs, out, module.num_heads, p, None, cross)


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
        attention, keys = describe_attention(self), padded(batch, query.device).keys
        projected = project_inputs(attention, query, key, value)
        if has_extra_keys(self):
            projected, keys = _add_extra_keys(self, projected, keys, need_weights)
        maps: list[Tensor] | None = [] if need_weights else None
        out = project(
            attention.out, attend_heads(attention, projected, keys, self.batch_first, maps)
        )
        if maps is None:
            return out, None
        weights = maps[0].mean(1) if average_attn_weights else maps[0]
        return out, weights if query.dim() == 3 else weights[0]
