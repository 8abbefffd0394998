"""Choosing the kernels or the reference, and proving which kernels ran."""

from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastformer as ff

from .device import ON_GPU
from .launchers import extension_calls, triton_launches

EXTENSION = ("bias_activation_forward", "bias_activation_backward", "cached_attention", "beam_topk")


@contextmanager
def launches():
    """Count our kernels launched inside the block, by name. The counts are there once it ends."""
    counts = Counter()
    if not ON_GPU:
        yield counts
        return
    with triton_launches() as kernels, extension_calls(EXTENSION) as calls:
        yield counts
    counts.update([*calls, *(kernel.name for kernel in kernels)])


@contextmanager
def fused(*kernels):
    """Force the kernels, and fail unless each of those named is launched."""
    if not ON_GPU:
        pytest.skip("needs a GPU, real or simulated")
    with ff.backend("fused"), launches() as counts:
        yield counts
    assert not [name for name in kernels if not counts[name]], f"only these ran: {dict(counts)}"


@contextmanager
def on_the_reference():
    """On a GPU it would pick among torch's fused kernels, which are not ours to judge."""
    with ff.backend("reference"), sdpa_kernel(SDPBackend.MATH) if ON_GPU else nullcontext():
        yield
