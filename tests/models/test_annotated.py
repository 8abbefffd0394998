"""Weights that The Annotated Transformer trained, against that model's equations written out."""

import pytest
import torch
import torch.nn.functional as F

import fastformer as ff
from fastformer.reference import tolerance
from tests.harness.compare import assert_within_tolerance, randn
from tests.harness.device import DEVICE

from .test_encoder_decoder import SRC, TGT

WIDTH, HEADS = 16, 2


def tutorial_weights():
    state = {}

    def linear(name, outputs, inputs=WIDTH):
        state[f"{name}.weight"], state[f"{name}.bias"] = randn(outputs, inputs) / 4, randn(outputs)

    def norm(name):
        state[f"{name}.a_2"], state[f"{name}.b_2"] = 1 + randn(WIDTH) / 4, randn(WIDTH) / 4

    for stack, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "src_attn"])):
        norm(f"{stack}.norm")
        for layer in (f"{stack}.layers.{index}" for index in range(2)):
            for name in (f"{layer}.{a}.linears.{i}" for a in attentions for i in range(4)):
                linear(name, WIDTH)
            for index in range(len(attentions) + 1):
                norm(f"{layer}.sublayer.{index}.norm")
            linear(f"{layer}.feed_forward.w_1", 24), linear(f"{layer}.feed_forward.w_2", WIDTH, 24)
    for side in ("src_embed", "tgt_embed"):
        state[f"{side}.0.lut.weight"], state[f"{side}.1.pe"] = (
            randn(11, WIDTH) / 4,
            randn(1, 9, WIDTH),
        )
    linear("generator.proj", 11)
    return state


def tutorial(src_mask, tgt_mask, **state):
    def linear(name, x):
        return F.linear(x, state[f"{name}.weight"], state[f"{name}.bias"])

    def norm(name, x):
        deviation, mean = torch.std_mean(x, -1, keepdim=True)
        return state[f"{name}.a_2"] * (x - mean) / (deviation + 1e-6) + state[f"{name}.b_2"]

    def attend(name, x, memory, mask):
        q, k, v = (
            linear(f"{name}.linears.{i}", rows).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for i, rows in enumerate((x, memory, memory))
        )
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(mask[:, None] == 0, -1e9)
        return linear(f"{name}.linears.3", (scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

    def stack(name, side, ids, mask, memory=None):
        x = (
            state[f"{side}.0.lut.weight"][ids] * WIDTH**0.5
            + state[f"{side}.1.pe"][:, : ids.shape[1]]
        )
        for layer in (f"{name}.layers.{index}" for index in range(2)):
            norms = (f"{layer}.sublayer.{index}.norm" for index in range(3))
            x = x + attend(f"{layer}.self_attn", *[norm(next(norms), x)] * 2, mask)
            if memory is not None:
                x = x + attend(f"{layer}.src_attn", norm(next(norms), x), memory, src_mask)
            inner = linear(f"{layer}.feed_forward.w_1", norm(next(norms), x)).relu()
            x = x + linear(f"{layer}.feed_forward.w_2", inner)
        return norm(f"{name}.norm", x)

    hidden = stack(
        "decoder", "tgt_embed", TGT, tgt_mask, stack("encoder", "src_embed", SRC, src_mask)
    )
    return {"log-probabilities": linear("generator.proj", hidden).log_softmax(-1)[TGT != 0]}


def masks(dtype):
    past = torch.ones(1, *[TGT.shape[1]] * 2, dtype=torch.bool, device=DEVICE).tril()
    return (SRC != 0)[:, None].to(dtype), ((TGT != 0)[:, None] & past).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.int64])
@torch.no_grad()
def test_the_log_probabilities_are_the_tutorials_under_its_masks(dtype):
    state = tutorial_weights()
    model = ff.models.from_annotated_transformer(state, heads=HEADS)
    actual = {"log-probabilities": model.generator(model(SRC, TGT, *masks(dtype)))[TGT != 0]}
    assert_within_tolerance(
        actual, lambda **x: tutorial(*masks(dtype), **x), state, tolerance.MODEL
    )
    assert model.generate(
        SRC, bos_id=1, eos_id=2, max_new_tokens=3, src_mask=masks(dtype)[0]
    ).numel()


def test_other_weights_and_additive_masks_are_refused():
    state = tutorial_weights()
    model = ff.models.from_annotated_transformer(state, heads=HEADS)
    with pytest.raises(ValueError, match=r"it lacks encoder\.norm\.a_2"):
        ff.models.from_annotated_transformer(model.state_dict())
    with pytest.raises(RuntimeError, match=r"Missing key.*generator\.proj\.bias"):
        ff.models.from_annotated_transformer(dict([*state.items()][:-1]), heads=HEADS)
    with pytest.raises(TypeError, match="floats that are 1 to keep and 0 to hide"):
        model(SRC, TGT, torch.zeros(3, 1, SRC.shape[1]))
