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
        # Two products forward and five backward, on the keys that are real.
        self.flops = 14 * heads * dim * length * int(self.lengths.sum())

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
    "flash-attn": flash_attn,
}


def measured_rate(backend, p, like):
    """The rate that a back end really drops at. With the identity as values, it shows its mask."""
    batch, length, heads, dim = like.shape
    q = like.new_zeros(batch, heads, length, dim)
    v = torch.eye(length, dim, dtype=like.dtype, device=DEVICE).expand_as(q).contiguous()
    keep = torch.ones(batch, 1, 1, length, dtype=torch.bool, device=DEVICE)
    with sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(q.requires_grad_(), q, v, keep, p)
    return (out[..., : min(length, dim)] == 0).float().mean().item()


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize("dim, length, padded, p", CASES)
def test_attention(bench, name, dim, length, padded, p):
    case = f"dim {dim}, length {length}, {'padded' if padded else 'no mask'}, dropout {p}"
    tokens, heads, length = bench.size((32768, 768 // dim, length), (32, 1, 16))
    problem, extra = Problem(tokens, heads, dim, length, padded, p), {}

    def build():
        step = IMPLEMENTATIONS[name](problem, bench)
        if p and name in ("SDPA cuDNN", "SDPA efficient"):
            extra["rate"] = measured_rate(IMPLEMENTATIONS[name].args[0], p, problem.rows[0])
        return step

    slow = name in ("eager", "SDPA math")
    bench(
        "attention", case, name, build, rounds=5 if slow else 20, flops=problem.flops, found=extra
    )
