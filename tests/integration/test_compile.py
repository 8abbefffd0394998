"""torch.compile, torch.export and ONNX."""

import pytest
import torch

import fastformer as ff
from tests.harness.compare import EVERYTHING, check_module, padding_mask, randn, randomized
from tests.harness.device import DEVICE
from tests.harness.kernels import fused
from tests.models import test_bert
from tests.models.test_encoder_decoder import classic, small

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def ids(length):
    return torch.randint(1, 11, (2, length)).to(DEVICE) * ~padding_mask([length, 2], length)


def transformer(length):
    padding = padding_mask([length, 2], length)
    masks = {f"{name}_key_padding_mask": padding for name in ("src", "memory")}
    return {
        "src": randn(2, length, 16),
        "tgt": randn(2, length + 1, 16),
        "tgt_is_causal": True,
        **masks,
    }


def bert(length):
    tokens = ids(length)
    return {
        "input_ids": tokens,
        "attention_mask": tokens != 0,
        "labels": tokens.masked_fill(tokens < 5, -100),
    }


def hugging_face():
    from .test_huggingface import pair

    return pair("Bert", "ForMaskedLM", num_hidden_layers=1)[0]


def build_transformer():
    return ff.accelerate(
        ff.nn.Transformer(16, 1, 1, 1, 32, 0.0, batch_first=True), skip_padding=True
    )


def first(model, **inputs):
    return model(**inputs)[0]


CASES = {
    "Transformer": (build_transformer, transformer, lambda m, **x: m(**x)),
    "MultiheadAttention": (
        lambda: ff.nn.MultiheadAttention(16, 2, add_bias_kv=True),
        lambda n: {name: randn(n, 2, 16) for name in ("query", "key", "value")},
        lambda m, **x: m(**x),
    ),
    "make_model": (
        lambda: small(layers=1, heads=1),
        lambda n: {"src": ids(n), "tgt": ids(n + 1)},
        lambda m, **x: m.loss(**x),
    ),
    "classic": (classic, lambda n: {"src": ids(n), "tgt": ids(n + 1)}, lambda m, **x: m(**x)),
    "BERT": (
        lambda: ff.models.BertForPreTraining(test_bert.SIZES | {"num_hidden_layers": 1}),
        bert,
        first,
    ),
    "transformers": (hugging_face, bert, first),
}


def eager(call):
    def run(model, **inputs):
        with ff.backend("reference"):
            return call(model, **inputs)

    return run


@pytest.mark.parametrize(
    "name, kernels",
    [(name, None) for name in ("MultiheadAttention", "classic", "transformers")]
    + [(name, EVERYTHING) for name in ("Transformer", "make_model", "BERT")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_graph_serves_every_length(name, kernels):
    build, inputs, call = CASES[name]
    model = randomized(build())
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    # Dynamo would otherwise trace everything twice, to find out that eps and p are constants.
    with torch._dynamo.config.patch(specialize_float=name != "MultiheadAttention"):
        check_module(model, model, inputs(5), kernels, compiled, eager(call))
        with torch.compiler.set_stance("fail_on_recompile"):
            check_module(model, model, inputs(9), kernels, compiled, eager(call))


def test_inductor_takes_the_ops_and_their_strides():
    layer = randomized(ff.nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu"))
    inputs = {"src": randn(5, 2, 16), "src_key_padding_mask": padding_mask([5, 2], 5)}

    def call(model, **inputs):
        return model(**inputs)

    check_module(layer, layer, inputs, EVERYTHING, torch.compile(call, fullgraph=True), eager(call))


@pytest.mark.parametrize("name", ["Transformer", "classic", "BERT"])
def test_export_keeps_the_kernels_and_a_dynamic_length(name):
    build, inputs, call = CASES[name]
    model, example = randomized(build()).eval(), inputs(5)
    free = {
        key: {1: torch.export.Dim.DYNAMIC} if torch.is_tensor(x) else None
        for key, x in example.items()
    }
    with fused():
        program = torch.export.export(model, (), example, dynamic_shapes=free)
    other = inputs(7)
    with fused("attention_forward", "add_norm_forward"), torch.no_grad():
        actual = call(program.module(), **other)
    torch.testing.assert_close(actual, eager(call)(model, **other))


def test_onnx_export_goes_through_the_reference():
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    model = randomized(ff.models.BertModel(test_bert.SIZES | {"num_hidden_layers": 1})).eval()
    tokens = ids(5)
    program = torch.onnx.export(model, (tokens, tokens != 0), dynamo=True, verbose=False)
    tokens = tokens.flip(0)
    actual = program(tokens.cpu(), tokens.cpu() != 0)
    torch.testing.assert_close([*actual], [*model(tokens, tokens != 0)[:2]], check_device=False)
