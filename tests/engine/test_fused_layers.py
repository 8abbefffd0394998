"""The route that runs a layer as one autograd node, whose backward is written by hand."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastformer as ff
from tests.harness.compare import (
    EVERYTHING,
    SEED,
    check_module,
    differentiate,
    padding_mask,
    randn,
    randomized,
)
from tests.harness.device import SIMULATED
from tests.harness.kernels import fused
from tests.harness.nodes import fused_nodes
from tests.models.test_encoder_decoder import SRC, TGT, classic, plain_classic

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:Support for mismatched"),
]


def transformer(layers=2, dropout=0.0, skip_padding=False, **options):
    options = {"activation": "gelu", "batch_first": True} | options
    stock = randomized(nn.Transformer(16, 1, layers, layers, 32, dropout, **options))
    return ff.accelerate(copy.deepcopy(stock), skip_padding=skip_padding), stock


def batch():
    source = padding_mask([7, 3], 7)
    return {
        "src": randn(2, 7, 16),
        "tgt": randn(2, 5, 16),
        "tgt_mask": torch.ones(5, 5, dtype=torch.bool, device="cuda").triu(1),
        "src_key_padding_mask": source,
        "memory_key_padding_mask": source,
    }


class OpByOp(TorchDispatchMode):
    """Any dispatch mode has to see each op, so the engine takes its other route."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


@pytest.mark.sanitize
@pytest.mark.parametrize("norm_first", [False, True])
def test_both_routes_drop_the_same_elements_forward_and_backward(norm_first):
    model, inputs, results = transformer(2, 0.3, norm_first=norm_first)[0], batch(), []
    for route, nodes in ((nullcontext(), 4), (OpByOp(), 0)):
        with fused(*EVERYTHING), route:
            assert fused_nodes(model(**inputs)) == nodes
            torch.manual_seed(1)
            results.append(differentiate(model, inputs, model.named_parameters()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "trained",
    [
        ("bias",),
        ("norm",),
        ("decoder.layers.1.linear2.weight",),
        ("encoder.layers.1.self_attn.in_proj_weight",),
        ("multihead_attn.in_proj_bias", "decoder.layers.0.self_attn.out_proj"),
        ("encoder.layers.0.linear1", "decoder.norm"),
    ],
    ids=" ".join,
)
def test_any_part_may_train_alone(trained, norm_first):
    models, inputs = transformer(norm_first=norm_first), batch()
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(any(part in name for part in trained))

    def call(model):
        dtype = model.decoder.norm.weight.dtype
        return model(**inputs | {name: inputs[name].to(dtype) for name in ("src", "tgt")})

    check_module(*models, {}, ("attention_forward",), call)
    assert fused_nodes(call(models[0]))


@pytest.mark.parametrize("norm_first", [False, True])
def test_autocast_over_several_layers(norm_first):
    with torch.autocast("cuda", torch.bfloat16):
        check_module(*transformer(norm_first=norm_first), batch(), EVERYTHING)


def test_under_autocast_a_weights_gradient_is_never_rounded_to_half():
    model = transformer(1)[0]
    with torch.autocast("cuda", torch.bfloat16):
        results = differentiate(model, batch(), model.named_parameters())
    matrices = [x for name, x in results.items() if name.endswith("weight") and x.dim() == 2]
    assert len(matrices) == 10
    assert all(x.dtype == torch.float32 and not x.equal(x.bfloat16().float()) for x in matrices)


# As in any flash attention, backward starts from the output as it was rounded to half precision.
# K's bias has no effect on the softmax, so that rounding is all there is to its gradient.
# Only the simulator's rounding is known to miss the rule, and only for the usual data.
_ROUNDED_OUTPUT = pytest.mark.xfail(
    reason="K's bias gets 5e-4 where 2e-4 is allowed",
    raises=AssertionError,
    strict=SIMULATED and not SEED,
)


@pytest.mark.parametrize(
    "low, key_bias", [(False, True), (True, False), pytest.param(True, True, marks=_ROUNDED_OUTPUT)]
)
def test_separate_projections_are_joined_and_each_gets_its_share(low, key_bias):
    model = classic()
    model.decoder.layers[0].src_attn.linears[1].weight.requires_grad_(False)
    own = model.encoder.layers[1].self_attn.linears
    own[1].weight = own[0].weight
    for name, parameter in model.named_parameters():
        if name.endswith("linears.1.bias"):
            parameter.requires_grad_(key_bias)
    with torch.autocast("cuda", torch.bfloat16, enabled=low):
        assert fused_nodes(model(SRC, TGT)) == 4
        check_module(model, model, {"src": SRC, "tgt": TGT}, EVERYTHING, None, plain_classic)


def test_a_weight_written_through_data_is_seen_under_autocast():
    ours, stock = transformer(1)
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            check_module(ours, stock, batch(), EVERYTHING)
        for model in (ours, stock):
            model.decoder.layers[0].multihead_attn.in_proj_weight.data.neg_()


def test_gradients_become_ready_layer_by_layer():
    """DDP starts to reduce a layer's gradients while the layers below it still run."""
    model, events = transformer(3)[0].encoder, []
    for index, layer in enumerate(model.layers):
        for parameter in layer.parameters():
            parameter.register_post_accumulate_grad_hook(lambda _, i=index: events.append(i))
    out = model(randn(2, 7, 16))
    node = out.grad_fn
    while node is not None and node.name() == "FusedLayerBackward":
        node.register_prehook(lambda _: events.append("backward"))
        node = node.next_functions[0][0]
    out.sum().backward()
    assert events == [event for i in (2, 1, 0) for event in ["backward", *[i] * 12]]


def test_a_layer_that_cannot_be_fused_leaves_its_neighbours_fused():
    ours, stock = transformer(3, norm_first=True)
    for model in (ours, stock):
        model.encoder.layers[1].activation = torch.tanh
        model.encoder.norm = nn.Tanh()
    check_module(ours.encoder, stock.encoder, {"src": randn(2, 7, 16)}, EVERYTHING)
    assert fused_nodes(ours.encoder(randn(2, 7, 16))) == 2


def test_strided_inputs_and_gradients_and_a_change_to_the_output():
    def call(model, src):
        return model(src.mT[:, ::2]).mT.mul_(2)[:, 1:]

    ours, stock = (model.encoder for model in transformer(1))
    check_module(ours, stock, {"src": randn(2, 16, 14)}, EVERYTHING, call)


def test_backward_repeats_and_overwrites_nothing():
    model, inputs = transformer(1, 0.3)[0], batch()
    out, weights = model(**inputs), [*model.parameters()]
    incoming = torch.randn_like(out)
    before = incoming.clone()
    first = torch.autograd.grad(out, weights, incoming, retain_graph=True)
    with torch.autocast("cuda", torch.bfloat16):
        second = torch.autograd.grad(out, weights, incoming, retain_graph=True)
    torch.testing.assert_close((first, incoming), (second, before), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(out, weights, incoming, create_graph=True)


@pytest.mark.parametrize("changed", ["weight", "input"])
def test_a_change_between_forward_and_backward_raises(changed):
    layer, x = transformer(1)[0].encoder.layers[0], randn(2, 7, 16)
    out = layer(x)
    with torch.no_grad():
        {"weight": layer.linear1.weight, "input": x}[changed].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_padding_buffer_may_be_refilled_before_backward():
    def call(model, src):
        padding = padding_mask([7, 3], 7)
        out = model(src, src_key_padding_mask=padding)
        padding.zero_()
        return out

    ours, stock = (model.encoder for model in transformer(1))
    check_module(ours, stock, {"src": randn(2, 7, 16)}, EVERYTHING, call)


def test_masks_that_were_made_in_inference_mode_serve_in_training():
    with torch.inference_mode():
        bias, padding = randn(7, 7), padding_mask([7, 3], 7)

    def call(model, src):
        return model(src, bias.to(src.dtype)) + model(src, None, padding)

    ours, stock = (model.encoder for model in transformer(1))
    check_module(ours, stock, {"src": randn(2, 7, 16)}, EVERYTHING, call)


@pytest.mark.parametrize("name", ["linear2.weight", "self_attn.in_proj_weight"])
def test_one_float32_matrix_among_half_ones_under_autocast(name):
    models = [model.encoder.bfloat16() for model in transformer(1)]
    for model in models:
        matrix = model.layers[0].get_parameter(name)
        matrix.data = matrix.data.float()
    with torch.autocast("cuda", torch.bfloat16):
        check_module(*models, {"src": randn(2, 7, 16, dtype=torch.bfloat16)}, EVERYTHING)


def test_all_that_backward_needs_goes_through_the_hooks_for_saved_tensors():
    model, inputs = transformer(1)[0], batch()
    with torch.autocast("cuda", torch.bfloat16):
        expected = differentiate(model, inputs, model.named_parameters())
        before = torch.cuda.memory_allocated()
        with torch.autograd.graph.save_on_cpu():
            out = model(**inputs)
            assert torch.cuda.memory_allocated() - before <= out.nbytes + 512  # its rounding
            actual = differentiate(model, inputs, model.named_parameters())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name, wrong, message",
    [
        ("norm1.weight", lambda x: x[:8], r"weight has shape \(8,\), expected \(16,\)"),
        ("norm2.bias", torch.Tensor.cpu, "bias is on cpu"),
        ("linear1.bias", lambda x: x[:8], r"bias has shape \(8,\), expected \(32,\)"),
        ("linear2.bias", torch.Tensor.cpu, "x_bias is on cpu"),
    ],
)
def test_a_vector_that_the_kernels_would_misread_is_named(name, wrong, message):
    layer = transformer(1)[0].encoder.layers[0]
    parameter = layer.get_parameter(name)
    parameter.data = wrong(parameter.data)
    with pytest.raises(ValueError, match=message):
        layer(randn(2, 7, 16))


def test_a_vector_with_gaps_is_read_rightly():
    ours, stock = (model.encoder for model in transformer(1))
    weight = ours.layers[0].norm1.weight
    weight.data = weight.data.repeat_interleave(2)[::2]
    check_module(ours, stock, {"src": randn(2, 7, 16)}, EVERYTHING)
