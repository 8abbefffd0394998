import copy
import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastformer as ff
from fastformer import models
from tests.harness.compare import EVERYTHING, LOSS, check_module, randn, randomized
from tests.harness.device import DEVICE

SRC = torch.tensor([[5, 6, 7, 8, 2], [0, 0, 9, 4, 2], [3, 2, 0, 0, 0]], device=DEVICE)
TGT = torch.tensor([[1, 4, 2, 0], [1, 8, 9, 2], [1, 2, 0, 0]], device=DEVICE)
SRC_MASK = (SRC != 0)[:, None]
TGT_MASK = (TGT != 0)[:, None] & torch.ones(4, 4, dtype=torch.bool, device=DEVICE).tril()


def small(**options):
    sizes = {"layers": 2, "d_model": 16, "d_ff": 32, "heads": 2, "dropout": 0.0}
    return randomized(models.make_model(11, 11, **sizes | options))


class PlainAttention(models.MultiHeadedAttention):
    def forward(self, query, key, value, mask):
        q, k, v = (
            linear(x).unflatten(-1, (self.h, -1)).transpose(1, 2)
            for linear, x in zip(self.linears, (query, key, value))
        )
        scores = (q @ k.mT / math.sqrt(self.d_k)).masked_fill(mask[:, None] == 0, -1e9)
        return self.linears[3]((self.dropout(scores.softmax(-1)) @ v).transpose(1, 2).flatten(2))


def classic(attention=models.MultiHeadedAttention):
    mix, embed = models.PositionwiseFeedForward(16, 32, 0.0), models.Embeddings(16, 11)
    heads = [attention(2, 16, 0.0) for _ in range(3)]
    embed = nn.Sequential(embed, models.PositionalEncoding(16, 0.0, 20))
    model = models.EncoderDecoder(
        models.Encoder(models.EncoderLayer(16, heads[0], mix, 0.0), 2),
        models.Decoder(models.DecoderLayer(16, heads[1], heads[2], mix, 0.0), 2),
        embed,
        copy.deepcopy(embed),
        models.Generator(16, 11),
    )
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model.to(DEVICE)


def plain_classic(model, src, tgt, src_mask=SRC_MASK, tgt_mask=TGT_MASK):
    """The tutorial's model in plain PyTorch, on `model`'s weights."""

    def norm(module, x):
        return F.layer_norm(x, (16,), module.weight, module.bias)

    def embed(modules, ids):
        x = modules[0].lut(ids) * 4
        angles = torch.arange(ids.shape[1])[:, None] / 1e4 ** (torch.arange(0, 16, 2).double() / 16)
        return modules[1].dropout(
            x + torch.stack([angles.sin(), angles.cos()], -1).flatten(1).to(x)
        )

    def stack(module, x, mask, memory=None):
        for layer in module.layers:
            h = norm(layer.sublayer[0].norm, x)
            x = x + layer.sublayer[0].dropout(
                PlainAttention.forward(layer.self_attn, h, h, h, mask)
            )
            if memory is not None:
                h = norm(layer.sublayer[1].norm, x)
                attended = PlainAttention.forward(layer.src_attn, h, memory, memory, src_mask)
                x = x + layer.sublayer[1].dropout(attended)
            h = norm(layer.sublayer[-1].norm, x)
            mix = layer.feed_forward
            x = x + layer.sublayer[-1].dropout(mix.w_2(mix.dropout(mix.w_1(h).relu())))
        return norm(module.norm, x)

    memory = stack(model.encoder, embed(model.src_embed, src), src_mask)
    return (
        stack(model.decoder, embed(model.tgt_embed, tgt), tgt_mask, memory) * (tgt != 0)[..., None]
    )


def stock_stacks(model, src, tgt):
    """`make_model`'s model through torch's own forward methods."""
    future = ~torch.ones_like(TGT_MASK[0, : tgt.shape[1], : tgt.shape[1]]).tril()
    memory = model.encoder(model.src_embed(src), None, src == 0)
    hidden = model.decoder(model.tgt_embed(tgt), memory, future, None, tgt == 0, src == 0)
    return hidden * (tgt != 0)[..., None]


def with_stock_classes(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        if type(module).__module__.startswith("fastformer.nn"):
            module.__class__ = type(module).__base__
    return model


@pytest.mark.parametrize("norm_first", [False, True])
def test_make_model_equals_torchs_stacks(norm_first):
    model = small(norm_first=norm_first)
    check_module(
        model, with_stock_classes(model), {"src": SRC, "tgt": TGT}, call_stock=stock_stacks
    )
    assert ff.explain(model, SRC, TGT)[0].path == "packed"


@pytest.mark.parametrize("kernels", [None, (*EVERYTHING, *LOSS)], ids=["reference", "kernels"])
def test_the_loss_equals_smoothed_cross_entropy(kernels):
    def explicit(model, src, tgt):
        log_probs = model.generator(stock_stacks(model, src, tgt[:, :-1]))
        return F.cross_entropy(log_probs.mT, tgt[:, 1:], ignore_index=0, label_smoothing=0.1)

    model = small(layers=1, heads=1, tie_weights=True, share_embeddings=True)
    stock, inputs = with_stock_classes(model), {"src": SRC, "tgt": TGT}
    check_module(model, stock, inputs, kernels, lambda m, **x: m.loss(**x), explicit)
    model.generator.register_forward_hook(lambda *args: None)
    model.decoder.layers[0].register_forward_hook(lambda *args: None)
    check_module(model, stock, inputs, None, lambda m, **x: m.loss(**x), explicit)


@pytest.mark.parametrize(
    "attention, kernels",
    [
        (models.MultiHeadedAttention, None),
        (models.MultiHeadedAttention, EVERYTHING),
        (PlainAttention, None),
    ],
    ids=["ours", "ours on the kernels", "the user's"],
)
def test_the_classic_blocks_equal_plain_pytorch(attention, kernels):
    model = classic(attention)
    check_module(model, model, {"src": SRC, "tgt": TGT}, kernels, call_stock=plain_classic)


def test_a_mask_beyond_padding_and_causality():
    model = classic()
    inputs = {"src": SRC, "tgt": TGT, "tgt_mask": TGT_MASK.triu(-1) | (TGT == 1)[:, None]}
    check_module(model, model, inputs, call_stock=plain_classic)
    assert ff.explain(model, **inputs)[0].path == "padded"


@pytest.mark.parametrize("build", [small, classic])
@pytest.mark.parametrize("hooked", [False, True])
def test_given_masks_and_the_two_halves_agree_with_forward(build, hooked):
    model = build()
    expected = model(SRC, TGT)
    for stack in (model.encoder, model.decoder) if hooked else ():
        stack.register_forward_hook(lambda *args: None)
    memory = model.encode(SRC, SRC_MASK)
    assert torch.equal(memory.any(-1), SRC != 0)
    torch.testing.assert_close(model(SRC.cpu(), TGT.cpu(), SRC_MASK.int(), TGT_MASK), expected)
    torch.testing.assert_close(model.decode(memory, SRC_MASK, TGT, TGT_MASK), expected)
    torch.testing.assert_close(model.decode(memory, None, TGT, None), expected)


def test_blocks_take_any_callables_and_call_hooked_connections():
    layer = models.EncoderLayer(8, lambda q, k, v, mask: q * mask, torch.sin, 0.0).to(DEVICE)
    x = randn(2, 3, 8)
    middle = x + F.layer_norm(x, (8,)) * 3
    expected = middle + F.layer_norm(middle, (8,)).sin()
    torch.testing.assert_close(layer(x, 3), expected)
    torch.testing.assert_close(layer.sublayer[1](middle, torch.sin), expected)
    layer.sublayer[1].register_forward_hook(lambda module, args, out: -out)
    torch.testing.assert_close(layer(x, 3), -expected)


def test_attention_maps_are_torchs_weights():
    model = small()
    maps = model.attention_maps(SRC, TGT)
    assert [m.shape[3:] for m in maps] == [(5, 5), (4, 4), (4, 5)]
    layer, x = with_stock_classes(model).encoder.layers[0], model.src_embed(SRC)
    h = layer.norm1(x)
    expected = layer.self_attn(h, h, h, SRC == 0, average_attn_weights=False)[1]
    torch.testing.assert_close(maps.encoder[0], expected * (SRC != 0)[:, None, :, None])
    for weights, visible in ((maps.decoder, TGT_MASK), (maps.cross, SRC_MASK)):
        expected = (visible & (TGT != 0)[..., None])[:, None].expand_as(weights)
        assert torch.equal(weights > 0, expected)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((SRC + 5, TGT), r"src\[0, 1\] is 11, but there are 11 words"),
        ((SRC, TGT.float()), "tgt must hold integer ids"),
        ((SRC.tolist(), TGT), "src must be a tensor, got list"),
        ((SRC, TGT, None, TGT_MASK[:, -1:]), r"expected \(3, 4, 4\)"),
        ((SRC[:2], TGT), "differ in batch size"),
        ((SRC, TGT, SRC != 0), r"src_mask has shape \(3, 5\)"),
        ((SRC, TGT, None, TGT_MASK.float().log()), "tgt_mask must be boolean"),
        ((SRC.repeat(1, 5), TGT), "the length is 25, but there are 20 positions"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        classic()(*arguments)


def test_a_checkpoint_keeps_weights_ties_and_dtype(tmp_path):
    model = small(tie_weights=True, norm_first=False, pad_id=3).to(torch.bfloat16)
    model.save_pretrained(tmp_path)
    loaded = models.EncoderDecoder.from_pretrained(tmp_path).to(DEVICE)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.generator.proj.weight is loaded.tgt_embed[0].lut.weight
    assert torch.equal(loaded(SRC, TGT), model.eval()(SRC, TGT))


def test_format_version_1_still_opens():
    folder = Path(__file__).parent / "format_1"
    model = models.EncoderDecoder.from_pretrained(folder)
    expected = torch.tensor(json.loads((folder / "hidden.json").read_text()))
    torch.testing.assert_close(model(SRC.cpu(), TGT.cpu()), expected)


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_save_that_dies_leaves_one_whole_model(tmp_path, renames):
    old, new = small(), small(layers=1)
    old.save_pretrained(tmp_path)
    replace, budget = Path.replace, iter(range(renames))

    def dying(path, target):
        if next(budget, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    with mock.patch.object(Path, "replace", dying), pytest.raises(KeyboardInterrupt):
        new.save_pretrained(tmp_path)
    loaded = models.EncoderDecoder.from_pretrained(tmp_path).state_dict()
    expected = (new if renames == 2 else old).state_dict()
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    "file, edit, message",
    [
        ("config.json", lambda b: b.replace(b'version": 1', b'version": 2'), "upgrade fastformer"),
        ("config.json", lambda b: b.replace(b'"layers": 2', b'"layers": 3'), "lacks 30 of"),
        ("config.json", lambda b: b.replace(b'"layers": 2', b'"layers": 1'), "no place for"),
        ("config.json", lambda b: b[:-5], "not valid JSON"),
        ("model.safetensors", lambda b: b[:-5], "is damaged"),
    ],
)
def test_a_bad_checkpoint_is_named(tmp_path, file, edit, message):
    small().save_pretrained(tmp_path)
    (tmp_path / file).write_bytes(edit((tmp_path / file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        models.EncoderDecoder.from_pretrained(tmp_path)
