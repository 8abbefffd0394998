"""Whole pickled models, and exported programs, name parts of the package that are private."""

import io
from pathlib import Path

import pytest
import torch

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
    assert [str(getattr(torch.ops.fastformer, name).default._schema) for name in names] == released
