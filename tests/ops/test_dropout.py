"""Each kernel's mask is recovered by running it on inputs that expose the mask, under one seed."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fastformer as ff
from fastformer import functional
from fastformer.kernels.attention import tiles
from fastformer.ops.activation import activate
from fastformer.reference import activation, attention, layer_norm
from fastformer.reference.rates import dropout_constants
from tests.harness.compare import ACTIVATION, ATTENTION, DTYPES, NORM, check_op, padding_mask, randn
from tests.harness.device import DEVICE
from tests.harness.kernels import fused

P = 0.3
SIGMAS = 5  # a fair generator passes thousands of such comparisons


def seeded(function, seed=7):
    def call(*args, **kwargs):
        torch.manual_seed(seed)
        return function(*args, **kwargs)

    return call


def attention_mask(batch, heads, queries, keys, p=P):
    """With equal scores and the identity as values, the output is the mask."""
    q = torch.zeros(batch, heads, queries, keys, dtype=torch.half, device=DEVICE)
    v = torch.eye(keys, dtype=torch.half, device=DEVICE).expand(batch, heads, -1, -1)
    with fused(ATTENTION[0]):
        return functional.scaled_dot_product_attention(q, v, v, dropout_p=p) != 0


def norm_mask(rows, width, p=P):
    ones = torch.ones(rows, width, device=DEVICE)
    with fused(NORM[0]):
        _, total = functional.dropout_add_layer_norm(
            ones, None, None, None, dropout_p=p, return_sum=True
        )
    return total != 0


def activation_mask(rows, width, p=P):
    with fused(ACTIVATION[0]):
        ones = torch.ones(rows, width, device=DEVICE)
        return functional.bias_activation_dropout(ones, None, "relu", dropout_p=p) != 0


def factors(mask):
    return mask.double() / (1 - P)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("masked", ["padding", "causal and bias"])
def test_attention_uses_one_mask_throughout(dtype, masked):
    dropout = factors(seeded(attention_mask)(2, 2, 70, 80))
    inputs = {"q": randn(2, 2, 70, 16, dtype=dtype)}
    inputs |= {name: randn(2, 1, 80, 16, dtype=dtype) for name in "kv"}
    inputs["mask"] = None if masked == "padding" else randn(70, 80, dtype=dtype)
    padding, causal = padding_mask([80, 67], 80), masked != "padding"

    def ours(q, k, v, mask):
        return functional.scaled_dot_product_attention(
            q, k, v, mask, P, causal, key_padding_mask=padding
        )

    explicit = partial(attention.explicit, padding=padding, causal=causal, dropout=dropout)
    check_op(seeded(ours), explicit, inputs, ATTENTION)


def test_packed_sentences_get_the_masks_of_padded_ones():
    dropout = factors(seeded(attention_mask)(2, 2, 40, 40))
    real, starts = ~padding_mask([21, 40], 40), torch.tensor([0, 21, 61])
    inputs = {name: randn(2, 40, 2, 16) for name in "qkv"}

    def ours(**x):
        packed = [value[real] for value in x.values()]
        return functional.varlen_attention(*packed, starts, starts, 40, 40, dropout_p=P)

    def explicit(**x):
        padded = [value.transpose(1, 2) for value in x.values()]
        return attention.explicit(*padded, padding=~real, dropout=dropout).transpose(1, 2)[real]

    check_op(seeded(ours), explicit, inputs, ATTENTION)


def test_attentions_mask_does_not_depend_on_the_tiles(monkeypatch):
    expected = seeded(attention_mask)(1, 1, 70, 80)
    monkeypatch.setattr(
        tiles, "choose", lambda *a, **k: tiles.Plan(*[tiles.Tile(16, 32, 2, 1)] * 3)
    )
    assert torch.equal(seeded(attention_mask)(1, 1, 70, 80), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_layer_norm_uses_one_mask_throughout(dtype):
    inputs = {name: randn(70, 50, dtype=dtype) for name in ("x", "residual")}
    inputs |= {name: randn(50, dtype=dtype) for name in ("weight", "bias", "x_bias")}
    ours = partial(functional.dropout_add_layer_norm, dropout_p=P, return_sum=True)
    explicit = partial(layer_norm.explicit, dropout=factors(seeded(norm_mask)(70, 50)))
    check_op(seeded(ours), explicit, inputs, NORM)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [50, 264])
def test_activation_uses_one_mask_throughout(dtype, width):
    inputs = {"x": randn(70, width, dtype=dtype), "bias": randn(width, dtype=dtype)}
    dropout = factors(seeded(activation_mask)(70, width))
    ours = seeded(partial(activate, activation="gelu", dropout_p=P))
    explicit = partial(activation.explicit, activation="gelu", dropout=dropout)
    check_op(ours, explicit, inputs, ACTIVATION)
    inputs["weight"] = randn(3, width, dtype=dtype)
    check_op(ours, lambda weight, **x: F.linear(explicit(**x), weight), inputs, ACTIVATION)


MASKS = {
    "attention": lambda p: attention_mask(2, 3, 384, 128, p),
    "layer norm": lambda p: norm_mask(288, 1024, p).view(2, 3, 48, 1024),
    "activation": lambda p: activation_mask(288, 1024, p).view(2, 3, 48, 1024),
}


@pytest.mark.parametrize("kernel", MASKS)
def test_masks_are_fair_and_independent(kernel):
    # A rate of 0.1 rounded to sixteenths or to a byte's 26/256 would stand out from two steps.
    p = 0.1
    noise = torch.stack([MASKS[kernel](p) for _ in range(2)]).cpu().double() - (1 - p)
    noise /= (p * (1 - p)) ** 0.5
    assert abs(noise.mean()) * noise.numel() ** 0.5 < SIGMAS
    # The autocorrelation at every lag along steps, sentences, heads, rows and columns at once.
    spectrum = torch.fft.fftn(noise)
    correlation = torch.fft.ifftn(spectrum * spectrum.conj()).real.flatten()[1:]
    # Lags that are their own negatives count each pair twice.
    assert correlation.abs().max() / noise.numel() ** 0.5 < SIGMAS * 2**0.5
    for axis in (-1, -2):
        totals = noise.transpose(axis, 0).flatten(1)
        assert (totals.sum(1).abs() / totals.shape[1] ** 0.5).max() < SIGMAS


@pytest.mark.parametrize("p", [0.0, 1e-6, 0.1, 0.125, 0.5, 0.999999])
def test_the_threshold_is_exact_to_16_bits(p):
    assert abs(dropout_constants(p)[0] / 2**16 - p) <= 2**-16


@pytest.mark.parametrize("mask", [partial(attention_mask, 1, 1), norm_mask, activation_mask])
def test_the_seed_decides_and_a_rate_of_one_gives_zeros(mask):
    first = seeded(mask)(32, 32)
    assert not torch.equal(mask(32, 32), first)
    assert not torch.equal(seeded(mask, 8)(32, 32), first)
    assert torch.equal(seeded(mask)(32, 32), first)
    assert not mask(32, 32, p=1.0).any()


def test_a_rate_of_one_gives_zero_gradients():
    q = randn(1, 1, 20, 16).requires_grad_()
    with fused(*ATTENTION):
        functional.scaled_dot_product_attention(q, q, q, dropout_p=1.0).sum().backward()
    assert not q.grad.any()


def test_every_dropout_in_a_stack_gets_its_own_seed():
    layer = ff.nn.TransformerEncoderLayer(16, 1, 16, device=DEVICE)
    stack, seeds = ff.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), []

    def collect(tensor):
        seeds.extend(tensor.tolist() if tensor.dtype == torch.int64 else [])

    with fused(NORM[0]), torch.autograd.graph.saved_tensors_hooks(collect, id):
        stack(randn(3, 1, 16))
    assert len(seeds) == len(set(seeds)) == 8


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sees_the_same_masks(reentrant):
    layer = ff.nn.TransformerEncoderLayer(16, 2, 32, P, device=DEVICE)
    x, incoming = randn(9, 2, 16), randn(9, 2, 16)

    def gradients(function):
        leaf = x.clone().requires_grad_()
        layer.zero_grad()
        with fused(*ATTENTION, *NORM, *ACTIVATION):
            seeded(function)(leaf).backward(incoming)
        return [leaf.grad, *(p.grad for p in layer.parameters())]

    recomputed = gradients(partial(checkpoint, layer, use_reentrant=reentrant))
    torch.testing.assert_close(recomputed, gradients(layer), rtol=0, atol=0)
