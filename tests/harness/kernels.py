"""Choosing the kernels or the reference, and proving which kernels ran."""

import re
from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastformer as ff
from tests import simulator

from .device import ON_GPU, SIMULATED
from .launchers import TRITON_NAMES, extension_calls, triton_launches

# Each function of the extension, and the kernel that it launches exactly once.
EXTENSION = {
    "bias_activation_forward": r"bias_activation_kernel<.*, false>",
    "bias_activation_backward": r"bias_activation_kernel<.*, true>",
    "gated_activation_forward": r"gated_activation_kernel<.*, false>",
    "gated_activation_backward": r"gated_activation_kernel<.*, true>",
    "cached_attention": r"cached_attention_kernel<.*>",
    "beam_topk": r"select_tokens_kernel<.*>",
}
# On short sentences one kernel does the work of these two.
JOINT = "attention_backward_joint"
JOINED = ("attention_backward_query", "attention_backward_key_value")


@contextmanager
def launches_in_the_trace():
    counts = Counter()
    with simulator.tracing() as events:
        yield counts
    for kernel, count in events.names("launch", "capture").items():
        if kernel in TRITON_NAMES:
            counts[kernel] += count
        for name, pattern in EXTENSION.items():
            if re.fullmatch(pattern, kernel):
                counts[name] += count


@contextmanager
def launches_at_the_launchers():
    counts = Counter()
    with triton_launches() as kernels, extension_calls(EXTENSION) as calls:
        yield counts
    counts.update([*calls, *(kernel.name for kernel in kernels)])


def launches():
    """Count our kernels by name, at the last step before the device.

    The counts are there once the block ends. A graph's launches count when they are captured.
    """
    if not ON_GPU:
        return nullcontext(Counter())
    return launches_in_the_trace() if SIMULATED else launches_at_the_launchers()


@contextmanager
def fused(*kernels):
    """Force the kernels, and fail unless each of those named is launched."""
    if not ON_GPU:
        pytest.skip("needs a GPU, real or simulated")
    with ff.backend("fused"), launches() as counts:
        yield counts
    ran = {*+counts, *(JOINED if counts[JOINT] else ())}
    assert ran >= {*kernels}, f"only these ran: {dict(counts)}"


@contextmanager
def on_the_reference():
    """On a GPU it would pick among torch's fused kernels, which are not ours to judge."""
    with ff.backend("reference"), sdpa_kernel(SDPBackend.MATH) if ON_GPU else nullcontext():
        yield
