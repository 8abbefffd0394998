"""Forward-mode and second derivatives, which stock has with eager attention and no kernel has."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastformer as ff
from fastformer.reference import tolerance
from tests.harness.compare import assert_within_tolerance, randn

from .encoders import MASK, pair, paths


def forward_mode(function, x, direction):
    return torch.func.jvp(function, (x,), (direction,))[1]


def gradient_penalty(function, x, direction):
    x = x.detach().requires_grad_()
    with ff.backend("reference"), sdpa_kernel(SDPBackend.MATH):  # as limits.md advises
        y = function(x)
    (gradient,) = torch.autograd.grad(y, x, direction, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)[0]


@pytest.mark.parametrize("derivative", [forward_mode, gradient_penalty])
@pytest.mark.parametrize("family", ["Bert", "MPNet"])
def test_they_equal_stocks(family, derivative):
    ours, stock = (model.eval() for model in pair(family, attn_implementation="eager"))
    inputs = {"x": randn(3, 12, 16), "direction": randn(3, 12, 16)}

    def run(module, x, direction):
        def states(x):
            return module(inputs_embeds=x, attention_mask=MASK)[0] * MASK[..., None]

        return {"derivative": derivative(states, x, direction)}

    assert_within_tolerance(run(ours, **inputs), run, {"module": stock} | inputs, tolerance.MODEL)
    assert not paths(ours, "model", inputs_embeds=inputs["x"], attention_mask=MASK)
