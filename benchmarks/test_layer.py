"""An encoder layer's training step: 768 wide, padding mask, dropout 0.1.

Target on an H100, at batch 64 and length 512: 1.5 times eager, and ahead of `torch.compile`.
"""

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer.diagnostics.clock import forward_backward

from .measuring import DEVICE


def real_lengths(batch, length):
    """Between half the padded length and all of it, and the same on every call."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(length // 2, length + 1, (batch,), generator=generator)


def layer_flops(batch, length, width, packed):
    """Forward and backward. Padding is never a key, and in a packed batch no query either."""
    keys = real_lengths(batch, length)
    queries = keys if packed else length
    return width * int((queries * (72 * width + 14 * keys)).sum())


def layer_step(name, batch, length, width, autocast=False, compile=None):
    """Returns the module, its forward call, and the leaves to differentiate."""
    factory = {"device": DEVICE, "dtype": torch.float32 if autocast else torch.bfloat16}
    layer = nn.TransformerEncoderLayer(
        width, max(width // 64, 1), 4 * width, 0.1, "gelu", batch_first=True, **factory
    )
    stack = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    if name.startswith("fastformer"):
        ff.accelerate(stack, skip_padding="skip" in name)
    module = compile(stack) if name == "torch.compile" else stack
    x = torch.randn(batch, length, width, **factory, requires_grad=True)
    padding = torch.arange(length) >= real_lengths(batch, length)[:, None]
    padding = padding if "skip" in name else padding.to(DEVICE)

    def forward():
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            return module(x, src_key_padding_mask=padding)

    return stack, forward, [x, *stack.parameters()]


@pytest.mark.parametrize(
    "name", ["fastformer", "fastformer, skipping padding", "eager", "torch.compile"]
)
@pytest.mark.parametrize(
    "batch, length, autocast", [(64, 512, False), (64, 512, True), (32, 32, False)]
)
def test_layer(bench, name, batch, length, autocast):
    case = f"batch {batch}, length {length}, bf16{' autocast' * autocast}"
    batch, length, width = bench.size((batch, length, 768), (2, 8, 16))

    def build():
        return forward_backward(
            *layer_step(name, batch, length, width, autocast, bench.compile)[1:]
        )

    flops = layer_flops(batch, length, width, packed="skip" in name)
    bench("encoder layer", case, name, build, flops=flops)
