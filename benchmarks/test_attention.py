"""Attention, forward plus backward in bf16, at 32,768 tokens and width 768.

Targets on an H100, at head dimension 64: with padding and dropout 0.1, 1.5 times the fastest SDPA
back end whose rate is exact. With neither, level with SDPA's flash back end.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastformer import functional
from fastformer.diagnostics.clock import forward_backward
from fastformer.reference import attention as reference

from .measuring import DEVICE

# (head dimension, length, padded, dropout). At 0.125 cuDNN's sixteenths are exact.
CASES = [(64, length, True, 0.1) for length in (32, 128, 512, 2048)]
CASES += [(64, length, False, 0.0) for length in (128, 512, 2048)]
CASES += [
    (64, 512, True, 0.0),
    (64, 512, True, 0.125),
    (128, 512, True, 0.1),
    (128, 2048, False, 0.0),
]
HEADLINE = [(64, length, True, 0.1) for length in (128, 512)]


class Problem:
    """Lengths are uniform between half the padded length and all of it."""

    def __init__(self, tokens, heads, dim, length, padded, p):
        batch, self.p, self.length = tokens // length, p, length
        self.lengths = torch.randint(length // 2 if padded else length, length + 1, (batch,))
        self.real = (torch.arange(length) < self.lengths[:, None]).to(DEVICE)
        self.keep = self.real[:, None, None] if padded else None
        self.rows = [
            torch.randn(batch, length, heads, dim, dtype=torch.bfloat16, device=DEVICE)
            for _ in "qkv"
        ]

    def flops(self, packed):
        """Of two matmuls forward and five backward, on the keys that are real.

        A padded batch has an output for every query, and a packed one for the real ones alone.
        """
        _, _, heads, dim = self.rows[0].shape
        queries = self.lengths if packed else self.length
        return 14 * heads * dim * int((queries * self.lengths).sum())

    def padded(self, function):
        leaves = [x.transpose(1, 2).requires_grad_() for x in self.rows]
        return forward_backward(partial(function, *leaves), leaves)

    def packed(self, function):
        leaves = [x[self.real].requires_grad_() for x in self.rows]
        starts = F.pad(self.lengths.cumsum(0), (1, 0)).to(DEVICE, torch.int32)
        return forward_backward(
            partial(function, *leaves, starts, starts, self.length, self.length), leaves
        )

    def without_dropout(self):
        if self.p:
            raise NotImplementedError("it has no dropout")


def ours(problem, bench):
    padding = None if problem.keep is None else ~problem.real
    function = functional.scaled_dot_product_attention
    return problem.padded(partial(function, dropout_p=problem.p, key_padding_mask=padding))


def ours_packed(problem, bench):
    return problem.packed(partial(functional.varlen_attention, dropout_p=problem.p))


def explicit(problem, bench, compiled=False):
    def attention(q, k, v):
        weights = reference.weights(q, k, problem.keep, None, False, q.shape[-1] ** -0.5)
        return F.dropout(weights, problem.p) @ v

    return problem.padded(bench.compile(attention) if compiled else attention)


def sdpa(backend, problem, bench):
    def attention(q, k, v):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, problem.keep, problem.p)

    return problem.padded(attention)


def flex(problem, bench):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    problem.without_dropout()
    blocks, lengths, size = None, problem.lengths.to(DEVICE), problem.length
    if problem.keep is not None:
        blocks = create_block_mask(
            lambda b, h, q, k: k < lengths[b], len(lengths), None, size, size, DEVICE
        )
    return problem.padded(partial(bench.compile(flex_attention, dynamic=False), block_mask=blocks))


def torch_varlen(problem, bench):
    from torch.nn.attention.varlen import varlen_attn

    problem.without_dropout()
    return problem.packed(varlen_attn)


def packed_flash_attention(q, k, v, *layout, dropout_p):
    """The op behind SDPA on nested tensors, and behind `varlen_attn`, which fixes its rate at 0.

    `layout` is the starts of the queries and of the keys, and then the longest length of each.
    """
    options = {"dropout_p": dropout_p, "is_causal": False, "return_debug_mask": False}
    return torch.ops.aten._flash_attention_forward(q, k, v, *layout, **options)[0]


def torch_flash_packed(problem, bench):
    return problem.packed(partial(packed_flash_attention, dropout_p=problem.p))


def flash_attn(problem, bench):
    from flash_attn import flash_attn_varlen_func

    return problem.packed(partial(flash_attn_varlen_func, dropout_p=problem.p))


IMPLEMENTATIONS = {
    "fastformer": ours,
    "fastformer packed": ours_packed,
    "eager": explicit,
    "torch.compile": partial(explicit, compiled=True),
    "SDPA math": partial(sdpa, SDPBackend.MATH),
    "SDPA efficient": partial(sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "SDPA flash": partial(sdpa, SDPBackend.FLASH_ATTENTION),
    "SDPA cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "FlexAttention": flex,
    "torch varlen_attn": torch_varlen,
    "torch flash, packed": torch_flash_packed,
    "flash-attn": flash_attn,
}
PACKED = (ours_packed, torch_varlen, torch_flash_packed, flash_attn)


def _sdpa_on_all_keys(backend, q, v, p):
    q, v = (x.transpose(1, 2).contiguous() for x in (q, v))
    keep = torch.ones(len(q), 1, 1, q.shape[2], dtype=torch.bool, device=DEVICE)
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q.requires_grad_(), q, v, keep, p)


def _packed_flash_on_all_keys(q, v, p):
    batch, length = q.shape[:2]
    starts = length * torch.arange(batch + 1, dtype=torch.int32, device=DEVICE)
    q, v = q.flatten(0, 1), v.flatten(0, 1)
    return packed_flash_attention(q, q, v, starts, starts, length, length, dropout_p=p)


# The peers that may round the dropout rate, each as a function of the queries, values and rate.
MAY_ROUND = {
    "SDPA efficient": partial(_sdpa_on_all_keys, SDPBackend.EFFICIENT_ATTENTION),
    "SDPA cuDNN": partial(_sdpa_on_all_keys, SDPBackend.CUDNN_ATTENTION),
    "torch flash, packed": _packed_flash_on_all_keys,
}


def measured_rate(attention, p, like):
    """The rate that a back end really drops at. With the identity as values, it shows its mask."""
    _, length, _, dim = like.shape
    identity = torch.eye(length, dim, dtype=like.dtype, device=DEVICE)
    out = attention(torch.zeros_like(like), identity[:, None].expand_as(like).contiguous(), p)
    return (out[..., : min(length, dim)] == 0).float().mean().item()


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    "dim, length, padded, p",
    [pytest.param(*case, marks=[pytest.mark.headline] * (case in HEADLINE)) for case in CASES],
)
def test_attention(bench, name, dim, length, padded, p):
    case = f"dim {dim}, length {length}, {'padded' if padded else 'no mask'}, dropout {p}"
    tokens, heads, length = bench.size((32768, 768 // dim, length), (32, 1, 16))
    problem, extra = Problem(tokens, heads, dim, length, padded, p), {}

    def build():
        step = IMPLEMENTATIONS[name](problem, bench)
        if p and name in MAY_ROUND:
            extra["rate"] = measured_rate(MAY_ROUND[name], p, problem.rows[0])
        return step

    rounds = 5 if name in ("eager", "SDPA math") else 20
    flops = problem.flops(packed=IMPLEMENTATIONS[name] in PACKED)
    bench("attention", case, name, build, rounds=rounds, flops=flops, found=extra)
