import copy

import pytest
import torch
from torch import nn

import fastformer as ff
from tests.harness.compare import EVERYTHING, check_module, randn, randomized
from tests.harness.device import DEVICE
from tests.harness.explained import paths_in_order

pytestmark = pytest.mark.filterwarnings(
    "ignore:enable_nested_tensor", "ignore:Support for mismatched"
)


def mask(*rows):
    return torch.tensor([[c == "." for c in row] for row in rows], device=DEVICE)


SOURCE = mask("xxxx...", "...xxxx", "x.x..xx", "x......")
TARGET = mask("xxxxx", "xx...", "x.x.x", "x....")
FUTURE = torch.ones(5, 5, dtype=torch.bool, device=DEVICE).triu(1)
MASKS = {
    "tgt_mask": FUTURE,
    "src_key_padding_mask": SOURCE,
    "tgt_key_padding_mask": TARGET,
    "memory_key_padding_mask": SOURCE,
}


def models(batch_first=True, **options):
    stock = randomized(nn.Transformer(16, 1, 1, 1, 32, 0.0, batch_first=batch_first, **options))
    return ff.accelerate(copy.deepcopy(stock), skip_padding=True), stock


def check(ours, stock, masks, kernels=None):
    """Returns how the encoder and the decoder ran."""
    first = stock.batch_first
    inputs = {"src": randn(4, 7, 16), "tgt": randn(4, 5, 16)}
    inputs = {name: x if first else x.transpose(0, 1) for name, x in inputs.items()} | masks
    padding = (TARGET if first else TARGET.T)[..., None]

    def call_stock(model, **inputs):
        return model(**inputs).masked_fill(padding, 0)

    results = check_module(ours, stock, inputs, kernels, call_stock=call_stock)
    assert not (results["output 0"] * padding).any()
    return paths_in_order(ours, "packing", **inputs)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kernels", [None, EVERYTHING], ids=["reference", "kernels"])
def test_right_padding_left_padding_and_holes(batch_first, kernels):
    pair = models(batch_first, norm_first=batch_first)
    assert check(*pair, MASKS, kernels) == ["packed", "packed"]


@pytest.mark.parametrize(
    "change, paths",
    [
        ({"memory_key_padding_mask": None}, ["padded", "packed"]),
        ({"memory_key_padding_mask": SOURCE.clone()}, ["packed", "packed"]),
        ({"memory_key_padding_mask": SOURCE.flip(0)}, ["padded", "packed"]),
        ({"tgt_mask": None}, ["packed", "packed"]),
        ({"tgt_mask": FUTURE.triu(2)}, ["packed", "padded"]),
        ({"memory_mask": randn(5, 7)}, ["packed", "padded"]),
        ({"src_mask": randn(7, 7)}, ["padded", "packed"]),
    ],
)
def test_whatever_reads_padding_still_gets_it(change, paths):
    assert check(*models(), MASKS | change) == paths


def test_float_padding_masks_pack_only_if_they_just_hide():
    ours, stock = (model.encoder for model in models())
    x = randn(4, 7, 16)
    for extra, path in ((0.0, "packed"), (1.0, "padded")):
        padding = (extra * randn(4, 7)).masked_fill(SOURCE, -torch.inf)
        expected = stock(x, src_key_padding_mask=padding).masked_fill(SOURCE[..., None], 0)
        torch.testing.assert_close(ours(x, src_key_padding_mask=padding), expected)
        assert ff.explain(ours, x, src_key_padding_mask=padding)[0].path == path


def test_a_hooked_layer_sees_padded_tensors():
    ours, stock = models()
    shapes = set()
    ours.encoder.layers[0].register_forward_hook(lambda module, args, out: shapes.add(out.shape))
    assert check(ours, stock, MASKS) == ["padded", "packed"]
    assert shapes == {(4, 7, 16)}


@pytest.mark.parametrize("backend", ["reference", pytest.param("fused", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("padding", [mask("xx.", "..."), mask("...", "...")], ids=["one", "all"])
def test_empty_rows_keep_the_shape_and_nan_in_padding_goes_nowhere(backend, padding):
    encoder = models()[0].encoder
    x = randn(2, 3, 16).masked_fill(padding[..., None], torch.nan).requires_grad_()
    with ff.backend(backend):
        out = encoder(x, src_key_padding_mask=padding)
        out.square().sum().backward()
    assert torch.equal(out.any(-1), ~padding)
    assert all(t.grad.isfinite().all() for t in (x, *encoder.parameters()))
