"""The attention sublayer, and the MultiheadAttention drop-in."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import routing
from ..ops.attention import Visibility, attend, merge_heads, split_inputs
from ..reference import attention as reference
from .children import linear_parameters, plain
from .masks import Masks, read_masks
from .sublayers import Branch, project_out

Projections = tuple[Tensor, Tensor | None, Tensor | None]


def attend_heads(
    projections: Projections,
    masks: Masks,
    heads: int,
    batch_axis: int,
    dropout_p: float,
    seed: Tensor | None,
) -> Tensor:
    """Attention between the input and output projections. Recorded maps include the dropout."""
    seen = masks.visibility
    if masks.maps is None:
        return attend(
            *projections, seen, heads=heads, batch_axis=batch_axis, dropout_p=dropout_p, seed=seed
        )
    routing.note("attention", "reference", "the weights were asked for, and no kernel stores them")
    q, k, v = split_inputs(*projections, heads, batch_axis)
    weights = reference.weights(q, k, seen.mask, seen.padding, seen.causal, q.shape[-1] ** -0.5)
    masks.maps.append(F.dropout(weights, dropout_p) if dropout_p else weights)
    return merge_heads(masks.maps[-1] @ v, projections[0].dim() == 3, batch_axis)


def _one_product(linears: Sequence[nn.Module], x: Tensor) -> Tensor | None:
    """Several Linears of one input as one product, where joining their weights pays.

    On a GPU it does in training, whose backward saves four products and two adds, and whenever the
    input is larger than the weights. On the CPU it never does.
    """
    if routing.obstacle(x) or not (torch.is_grad_enabled() or x.numel() >= x.shape[-1] ** 2):
        return None
    parameters = [pair for pair in map(linear_parameters, linears) if pair is not None]
    if len(parameters) < len(linears) or len({bias is None for _, bias in parameters}) > 1:
        return None
    weights, biases = zip(*parameters)
    return F.linear(x, torch.cat(weights), None if biases[0] is None else torch.cat(biases))


def project_separately(
    linears: Sequence[nn.Module], query: Tensor, key: Tensor, value: Tensor
) -> Projections:
    """The projections of a module that has a Linear each for Q, K and V."""
    if query is key and key is value and (qkv := _one_product(linears, query)) is not None:
        return qkv, None, None
    if query is not key and key is value and (kv := _one_product(linears[1:], key)) is not None:
        return linears[0](query), kv, None
    return linears[0](query), linears[1](key), linears[2](value)


def _project(
    module: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor
) -> Projections:
    """As few matrix products as the inputs allow."""
    width, weight, bias = module.embed_dim, module.in_proj_weight, module.in_proj_bias
    if query.shape[-1] != width or key.shape[-1] != module.kdim or value.shape[-1] != module.vdim:
        raise ValueError(
            f"query, key and value have widths {[x.shape[-1] for x in (query, key, value)]}, "
            f"expected {[width, module.kdim, module.vdim]}"
        )
    if weight is not None and key is value:
        if query is key:
            return F.linear(query, weight, bias), None, None
        sizes = [width, 2 * width]
        weights, biases = weight.split(sizes), (None, None) if bias is None else bias.split(sizes)
        return F.linear(query, weights[0], biases[0]), F.linear(key, weights[1], biases[1]), None
    if weight is None:
        weights = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
    else:
        weights = weight.chunk(3)
    biases = (None,) * 3 if bias is None else bias.chunk(3)
    q, k, v = (F.linear(*operands) for operands in zip((query, key, value), weights, biases))
    return q, k, v


def has_extra_keys(module: nn.MultiheadAttention) -> bool:
    return module.bias_k is not None or module.add_zero_attn


def _add_extra_keys(
    module: nn.MultiheadAttention, projections: Projections, seen: Visibility, need_weights: bool
) -> tuple[Projections, Visibility]:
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
    mask, padding, causal, _ = seen
    # Torch hides the extra keys from a causal query only when it can drop the mask for the hint.
    if causal and (padding is not None or mask is not None or need_weights):
        lower = torch.ones(n_queries, n_keys, dtype=torch.bool, device=q.device).tril()
        mask, causal = lower if mask is None else torch.where(lower, mask, -torch.inf), False
    if mask is not None:
        mask = F.pad(mask, extra, value=mask.dtype == torch.bool)
    return (q, k, v), Visibility(mask, None if padding is None else F.pad(padding, extra), causal)


def _attend(
    module: nn.MultiheadAttention,
    inputs: tuple[Tensor, Tensor, Tensor],
    masks: Masks,
    seed: Tensor | None = None,
) -> Tensor:
    """Everything before the output projection."""
    heads, seen = module.num_heads, masks.visibility
    if seen.mask is not None and seen.mask.shape[1] not in (1, heads):
        raise ValueError(f"a 3-D attention mask has {seen.mask.shape[1]} heads, expected {heads}")
    projections = _project(module, *inputs)
    if has_extra_keys(module):
        projections, seen = _add_extra_keys(module, projections, seen, masks.maps is not None)
        masks = masks._replace(visibility=seen)
    p = module.dropout if module.training else 0.0
    return attend_heads(projections, masks, heads, int(not module.batch_first), p, seed)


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
        masks = read_masks(attn_mask, key_padding_mask, is_causal, query, key, self.batch_first)
        if not need_weights:
            return self.out_proj(_attend(self, (query, key, value), masks)), None
        maps: list[Tensor] = []
        out = self.out_proj(_attend(self, (query, key, value), masks._replace(maps=maps)))
        weights = maps[0].mean(1) if average_attn_weights else maps[0]
        return out, weights if query.dim() == 3 else weights[0]


def plain_attention(module: nn.Module) -> bool:
    return plain(module, MultiheadAttention, nn.MultiheadAttention)


def attention_branch(
    module: nn.MultiheadAttention,
    memory: Tensor | None,
    masks: Masks,
    x: Tensor,
    seed: Tensor | None,
) -> Branch:
    """Self-attention, or cross-attention to `memory`."""
    source = x if memory is None else memory
    if plain_attention(module):
        return project_out(module.out_proj, _attend(module, (x, source, source), masks, seed))
    routing.note("attention", "module", "it is custom or has hooks")
    mask, padding, causal = masks.originals(x.device)
    options = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": causal}
    return Branch(module(x, source, source, need_weights=False, **options)[0])
