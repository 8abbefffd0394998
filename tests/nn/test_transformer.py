import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastformer as ff
from tests.harness.compare import (
    ATTENTION,
    DTYPES,
    EVERYTHING,
    NORM,
    check_module,
    padding_mask,
    randn,
    randomized,
)
from tests.harness.device import DEVICE
from tests.harness.kernels import fused

pytestmark = pytest.mark.filterwarnings(
    "ignore:enable_nested_tensor", "ignore:Support for mismatched"
)


def pair(cls, *args, dtype=torch.float32, **options):
    stock = randomized(cls(*args, dropout=0.0, dtype=dtype, **options))
    return ff.accelerate(copy.deepcopy(stock)), stock


def batch(batch_first=True, dtype=torch.float32):
    src, tgt = randn(2, 9, 16, dtype=dtype), randn(2, 6, 16, dtype=dtype)
    return {
        "src": src if batch_first else src.transpose(0, 1),
        "tgt": tgt if batch_first else tgt.transpose(0, 1),
        "tgt_mask": torch.ones(6, 6, dtype=torch.bool, device=DEVICE).triu(1),
        "src_key_padding_mask": padding_mask([9, 4], 9),
        "tgt_key_padding_mask": padding_mask([3, 6], 6),
        "memory_key_padding_mask": padding_mask([9, 4], 9),
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "norm_first": True, "activation": "gelu"},
        {"batch_first": True, "bias": False, "activation": nn.GELU("tanh"), "layer_norm_eps": 0.1},
        {"norm_first": True, "activation": F.silu},
    ],
    ids=["default", "pre-norm", "no bias", "silu"],
)
def test_a_whole_transformer(options):
    ours, stock = pair(nn.Transformer, 16, 2, 2, 2, 32, **options)
    inputs = batch(stock.batch_first)
    check_module(ours, stock, inputs)
    check_module(ours, stock, inputs, EVERYTHING)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("norm_first", [False, True])
def test_single_layers_with_float_masks(dtype, norm_first):
    options = {"dtype": dtype, "norm_first": norm_first, "activation": "gelu"}
    x, memory, mask = (randn(*shape, dtype=dtype) for shape in [(5, 2, 16), (7, 2, 16), (5, 5)])
    inputs = {"src": x, "src_mask": mask, "src_key_padding_mask": randn(2, 5, dtype=dtype)}
    check_module(*pair(nn.TransformerEncoderLayer, 16, 2, 32, **options), inputs, EVERYTHING)
    inputs = {
        "tgt": x,
        "memory": memory,
        "tgt_mask": mask,
        "memory_mask": randn(4, 5, 7, dtype=dtype),
    }
    check_module(*pair(nn.TransformerDecoderLayer, 16, 2, 32, **options), inputs, EVERYTHING)


def test_unbatched_input_in_eval_mode():
    ours, stock = (model.eval() for model in pair(nn.Transformer, 16, 2, 1, 1, 32))
    inputs = {name: x if name == "tgt_mask" else x[1] for name, x in batch().items()}
    check_module(ours, stock, inputs, EVERYTHING)
    with fused(NORM[0]):
        expected = ours(**inputs)
        with torch.inference_mode():
            assert torch.equal(ours(**inputs), expected)


def test_any_callable_as_the_activation():
    ours, stock = pair(nn.TransformerEncoderLayer, 16, 2, 32, activation=torch.tanh)
    check_module(ours, stock, {"src": randn(5, 2, 16)}, (*ATTENTION, *NORM))


def test_layers_that_differ_in_where_they_normalise():
    ours, stock = pair(nn.Transformer, 16, 2, 4, 1, 32, batch_first=True)
    for model in (ours, stock):
        model.encoder.layers[1].norm_first = model.encoder.layers[2].norm_first = True
    check_module(ours.encoder, stock.encoder, {"src": randn(1, 5, 16)}, EVERYTHING)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_torchs_dtypes(norm_first, dtype):
    options = {"batch_first": True, "norm_first": norm_first, "activation": "gelu"}
    ours, stock = pair(nn.Transformer, 16, 2, 1, 1, 32, **options)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        check_module(ours, stock, batch(dtype=dtype), EVERYTHING)


@pytest.mark.gpu
def test_cudas_autocast_policy_keeps_the_residual_wide():
    ours, stock = pair(nn.TransformerEncoderLayer, 16, 2, 32, activation="gelu")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = check_module(
            ours, stock, {"src": randn(5, 2, 16, dtype=torch.bfloat16)}, EVERYTHING
        )
    assert results["output 0"].dtype == torch.float32


def test_a_pre_norm_stack_fuses_each_add_with_the_next_norm():
    ours, _ = pair(nn.Transformer, 16, 2, 3, 1, 32, norm_first=True)
    with fused() as counts:
        ours.encoder(randn(4, 1, 16))
    assert counts["add_norm_forward"] == 1 + 2 * 3


@pytest.mark.parametrize("shape", [(16,), (3, 16)])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}], ids=str)
def test_layer_norm(shape, options):
    stock = randomized(nn.LayerNorm(shape, **options))
    check_module(ff.accelerate(copy.deepcopy(stock)), stock, {"input": randn(2, 3, 16)}, NORM)


def build(library, name, **factory):
    if name in ("TransformerEncoder", "TransformerDecoder"):
        return getattr(library, name)(
            build(nn, f"{name}Layer", **factory), 2, nn.LayerNorm(16, **factory)
        )
    arguments = {
        "LayerNorm": (16,),
        "MultiheadAttention": (16, 2),
        "Transformer": (16, 2, 1, 1, 32),
    }
    return getattr(library, name)(*arguments.get(name, (16, 2, 32)), **factory)


@pytest.mark.parametrize("name", ff.nn.__all__)
def test_drop_ins_are_built_and_stored_like_torchs(name):
    torch.manual_seed(1)
    stock = build(nn, name)
    torch.manual_seed(1)
    ours = build(ff.nn, name)
    assert isinstance(ours, type(stock))
    assert inspect.signature(type(ours)) == inspect.signature(type(stock))
    assert vars(ours).keys() == vars(stock).keys()
    for twin in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(twin) is getattr(ff.nn, name)
        torch.testing.assert_close(twin.state_dict(), stock.state_dict(), rtol=0, atol=0)
    stock.load_state_dict(ours.state_dict())
    empty = build(ff.nn, name, device="meta")
    empty.to_empty(device="cpu").load_state_dict(stock.state_dict())


def test_the_meta_device_runs_forward():
    model = ff.nn.Transformer(16, 2, 1, 1, 32, batch_first=True, device="meta")
    assert model(**{name: x.to("meta") for name, x in batch().items()}).shape == (2, 6, 16)


def test_a_built_transformer_is_fused_throughout():
    model = ff.nn.Transformer(16, 2, 1, 1, 32, batch_first=True, device=DEVICE)
    with fused():
        paths = {step.path for step in ff.explain(model, **batch())}
    assert paths == {"packed", "triton", "cuda"}


def test_masks_may_stay_on_the_cpu():
    ours, _ = pair(nn.Transformer, 16, 2, 1, 1, 32, batch_first=True)
    inputs = batch() | {"tgt_is_causal": True}
    on_cpu = {name: x.cpu() for name, x in inputs.items() if name.endswith("mask")}
    assert torch.equal(ours(**inputs | on_cpu), ours(**inputs))
