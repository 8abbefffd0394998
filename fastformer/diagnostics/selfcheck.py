"""Each op beside its explicit maths on one device, under the package's tolerance rule."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import functional
from ..reference import (
    activation,
    attention,
    cross_entropy,
    decoding,
    disentangled,
    layer_norm,
    rotary,
    tolerance,
)
from .explanation import explain


class Case(NamedTuple):
    name: str
    ours: Callable[..., Any]
    explicit: Callable[..., Tensor]
    shapes: list[tuple[int, ...]]
    differentiable: bool = True


class Outcome(NamedTuple):
    name: str
    dtype: torch.dtype
    path: str
    worst: tolerance.Verdict


def cases(device: torch.device) -> list[Case]:
    from ..ops import decoding as decoding_ops
    from ..ops import disentangled as disentangled_ops
    from ..ops import head_norm
    from ..ops.activation import activate
    from ..ops.attention import Visibility, attend, merge_heads, split_inputs
    from ..ops.layer_norm import Norm, add_norm
    from ..ops.rotary import rotate

    padding = torch.arange(150, device=device) >= torch.tensor([[150], [70]], device=device)
    target = torch.arange(40, device=device) * 7
    origins = torch.arange(4 * 9, device=device, dtype=torch.int32).view(4, 9) % 4
    step = torch.tensor([6], device=device)

    angles = torch.arange(70 * 32, dtype=torch.float32, device=device).view(70, 1, 32)
    table = torch.cat([angles.cos(), angles.sin()], -1)

    def wide(x: Tensor) -> Tensor:
        return x.to(torch.promote_types(x.dtype, torch.float32))

    def local(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return attend(q, k, v, Visibility(distances=wide(bias), window=20))

    def local_explicit(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return attention.explicit(
            q, k, v, attention.with_window_and_distances(q, k, None, bias, 20)
        )

    buckets = torch.arange(41, device=device, dtype=torch.int32) // 2
    terms = disentangled_ops.Settings(2, True, True, 0.07, 0.0)

    def relative(qkv: Tensor, tables: Tensor) -> Tensor:
        return disentangled_ops.attend(
            qkv, tables, buckets, Visibility(padding=padding[:, 45:85]), terms
        )

    def relative_explicit(qkv: Tensor, tables: Tensor) -> Tensor:
        heads, positions = (
            split_inputs(qkv, None, None, 2, 0),
            disentangled_ops.split_tables(tables, buckets, terms),
        )
        return merge_heads(
            disentangled.explicit(*heads, positions, terms.scale, padding[:, 45:85]), True, 0
        )

    def normed(qkv: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        settings = head_norm.Settings(kind=0, heads=2, kv_heads=1, eps=1e-6, offset=True)
        return head_norm.norm_and_rotate(qkv, table, queries, keys, settings)

    def normed_explicit(qkv: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        return rotary.explicit(rotary.norm_heads(qkv, queries, keys, 2, 1e-6, True), table, 0, 2)

    def cached(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda qkv, cache: op(qkv, cache.clone(), origins, step)

    def best(op: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
        def values(logits: Tensor, scores: Tensor) -> Tensor:
            return op(logits, wide(scores), 4, [0])[0]

        return values

    return [
        Case(
            "attention",
            partial(
                functional.scaled_dot_product_attention, is_causal=True, key_padding_mask=padding
            ),
            partial(attention.explicit, causal=True, padding=padding),
            [(2, 2, 150, 64)] * 3,
        ),
        Case(
            "short sequences",
            partial(functional.scaled_dot_product_attention, key_padding_mask=padding[:, 45:85]),
            partial(attention.explicit, padding=padding[:, 45:85]),
            [(2, 2, 40, 64)] * 3,
        ),
        Case("window + position bias", local, local_explicit, [*[(1, 2, 70, 64)] * 3, (2, 17)]),
        Case("disentangled attention", relative, relative_explicit, [(2, 40, 384), (21, 256)]),
        Case("head norm + rotary", normed, normed_explicit, [(70, 4 * 64), (64,), (64,)]),
        Case(
            "rotary positions",
            partial(rotate, table=table, kind=0, heads=2),
            partial(rotary.explicit, table=table, kind=0),
            [(70, 3 * 2 * 64)],
        ),
        Case(
            "add + LayerNorm",
            functional.dropout_add_layer_norm,
            lambda *inputs: layer_norm.explicit(*inputs)[0],
            [(70, 768), (70, 768), (768,), (768,)],
        ),
        Case(
            "add + RMSNorm",
            lambda x, skip, weight: add_norm(x, skip, Norm(weight, None, 1e-5, rms=True))[0],
            lambda x, skip, weight: layer_norm.explicit(x, skip, weight, None, rms=True)[0],
            [(70, 512), (70, 512), (512,)],
        ),
        Case(
            "gated GELU",
            partial(activate, bias=None, activation="gelu", gated=True),
            partial(activation.explicit, bias=None, activation="gelu", gated=True),
            [(70, 520)],
        ),
        Case(
            "bias + GELU",
            partial(functional.bias_activation_dropout, activation="gelu"),
            partial(activation.explicit, activation="gelu"),
            [(70, 520), (520,)],
        ),
        Case(
            "linear + cross entropy",
            partial(functional.linear_cross_entropy, target=target, label_smoothing=0.1),
            partial(cross_entropy.explicit, target=target, label_smoothing=0.1),
            [(40, 8), (301, 8)],
        ),
        Case(
            "cached attention",
            cached(decoding_ops.cached_attention),
            cached(partial(decoding.cached_attention, explicit=True)),
            [(4, 3 * 2 * 64), (4, 9, 2, 2, 64)],
            differentiable=False,
        ),
        Case(
            "beam top-k",
            best(decoding_ops.beam_topk),
            best(decoding.beam_topk),
            [(2, 1000), (1, 2)],
            False,
        ),
    ]


def _results(function: Callable[..., Tensor], grads: bool, **inputs: Tensor) -> dict[str, Tensor]:
    leaves = [x.detach().requires_grad_(grads) for x in inputs.values()]
    out = function(*leaves)
    results = {"output": out.detach()}
    if grads:
        incoming = (torch.arange(out.numel(), device=out.device) % 7 - 2).view(out.shape)
        gradients = torch.autograd.grad(out, leaves, incoming.to(out.dtype))
        results |= {f"gradient of {name}": gradient for name, gradient in zip(inputs, gradients)}
    return results


def worst_result(
    ours: Callable[..., Tensor], explicit: Callable[..., Tensor], tensors: list[Tensor], grads: bool
) -> tolerance.Verdict:
    """Of the output and the gradients, the one that comes nearest to its limit."""
    inputs = {f"input {i}": x for i, x in enumerate(tensors)}
    actual = _results(ours, grads, **inputs)
    verdicts = tolerance.judge(actual, partial(_results, explicit, grads), inputs)
    return max(verdicts, key=lambda v: v.error / v.allowed)


def check_ops(device: torch.device, dtypes: list[torch.dtype]) -> Iterator[Outcome]:
    for name, ours, explicit, shapes, grads in cases(device):
        for dtype in dtypes:
            inputs = [torch.randn(shape).to(device, dtype) for shape in shapes]
            worst = worst_result(ours, explicit, inputs, grads)
            yield Outcome(name, dtype, explain(ours, *inputs)[0].path, worst)
