"""Whole pickled models, and exported programs, name parts of the package that are private."""

import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fastformer as ff
from tests.harness.device import DEVICE

FOLDER = Path(__file__).parent / "models/pickles_32dc983"
NAMES = ["transformer", "subclass", "classic", "graphed", "bert"]
NAMES += ["BertForSequenceClassification", "BertForQuestionAnswering", "RobertaForMaskedLM"]


@pytest.mark.parametrize("name", [*NAMES, "DistilBertModel"])
def test_a_pickled_model_opens_runs_on_the_engine_and_pickles_again(name):
    model, inputs, expected = torch.load(FOLDER / f"{name}.pt", DEVICE, weights_only=False)
    torch.save(model, again := io.BytesIO())
    for loaded in (model, torch.load(io.BytesIO(again.getvalue()), weights_only=False)):
        out = loaded(**inputs)
        torch.testing.assert_close(out if torch.is_tensor(out) else out[0], expected)
        paths = {step.path for step in ff.explain(loaded, **inputs)}
        assert paths and not paths & {"torch", "transformers", "module"}


def test_the_ops_keep_the_schemas_that_exported_programs_hold():
    released = (FOLDER / "schemas.txt").read_text().splitlines()
    names = [line.removeprefix("fastformer::").partition("(")[0] for line in released]
    assert len(names) == 9
    for name, line in zip(names, released):
        schema = getattr(torch.ops.fastformer, name).default._schema
        assert schema.is_backward_compatible_with(torch._C.parse_schema(line)), line


@pytest.mark.gpu
def test_the_ops_take_the_arguments_that_exported_programs_give():
    ops, x = torch.ops.fastformer, torch.randn(1, 2, 5, 16, device=DEVICE, requires_grad=True)
    rows = x.view(10, 16)
    pairs = [
        (ops.bias_activation(rows, None, None, "relu", 0.0), rows.relu()),
        (
            ops.add_norm(rows, None, None, None, None, None, 0.0, 1e-5, x.dtype, None, True)[0],
            F.layer_norm(rows, (16,)),
        ),
        (
            ops.attention(x, x, x, None, None, None, None, None, 0.0, False, 0.25, 0, 0)[0],
            F.scaled_dot_product_attention(x, x, x),
        ),
    ]
    for pair in pairs:
        incoming = torch.randn_like(pair[1])
        torch.testing.assert_close(*pair)
        grads = [torch.autograd.grad(out, x, incoming, retain_graph=True) for out in pair]
        torch.testing.assert_close(*grads)
