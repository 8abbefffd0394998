"""Whole pickled models, and exported programs, name parts of the package that are private."""

import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fastformer as ff
from fastformer.reference import tolerance
from tests.harness.device import DEVICE, ON_GPU
from tests.models.pickles_945e79a.make import result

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


LATER = Path(__file__).parent / "models/pickles_945e79a"


def later(name):
    """The model, its inputs, its result, and its result on the original weights."""
    return torch.load(LATER / f"{name}.pt", "cpu" if "int8" in name else DEVICE, weights_only=False)


@pytest.mark.parametrize("name", sorted(path.stem for path in LATER.glob("*.pt")))
def test_a_model_pickled_with_its_options_keeps_them_and_its_weights(name):
    model, inputs, expected, exact = later(name)
    torch.save(model, again := io.BytesIO())
    for loaded in (model, torch.load(io.BytesIO(again.getvalue()), weights_only=False)):
        actual, rounds = result(loaded, inputs), "float16" in name or "int8" in name
        if rounds:  # devices round in their own ways, and int8's rounding may improve
            assert (
                0 < (actual - exact).abs().max() <= tolerance.MODEL * (expected - exact).abs().max()
            )
        else:
            torch.testing.assert_close(actual, expected)
        paths = {step.path for step in ff.explain(loaded, **inputs)}
        assert paths and not paths & {"torch", "transformers", "module", "unfrozen"}
        assert ("frozen" in paths) == (rounds or "frozen" in name)
        if "graphs" in name or name == "view":
            assert ("replayed" if ON_GPU else "uncaptured") in paths
    if "fused_loss" in name:
        assert model.train()(**inputs | {"labels": inputs["input_ids"]}).logits is None
    if "always" not in name and name != "view":
        thawed = ff.accelerate(ff.restore(model), skip_padding=True)
        torch.testing.assert_close(result(thawed, inputs), exact)


@pytest.mark.parametrize("name", ["encoder_int8", "seq2seq_frozen", "torch_graphs"])
def test_restoring_a_pickled_model_leaves_no_trace(name):
    assert b"fastformer" not in pickle.dumps(ff.restore(later(name)[0]))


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
