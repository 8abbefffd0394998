"""How long a user waits for `compare`.

Target: on MiniLM with a batch of 32, it answers within 10 seconds on the CPU.
"""

import os
import time
from pathlib import Path

import pytest
import torch
import transformers

import fastformer as ff

from . import lengths
from .test_bert import needs_sst2

pytestmark = [pytest.mark.cpu_only, needs_sst2]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FORMS = {
    "frozen": ff.freeze,
    "frozen in int8": lambda model: ff.freeze(model, torch.int8),
    "in training": lambda model: ff.accelerate(model.train(), skip_padding=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_wait(bench, form):
    texts = lengths.read_sst2(Path(os.environ["SST2_DATA"]))[0][: bench.size(32, 2)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    model, start = FORMS[form](transformers.AutoModel.from_pretrained(MINILM)), time.perf_counter()
    report = ff.compare(model, **batch)
    row = {
        "seconds": time.perf_counter() - start,
        "times_as_fast": report.stock.seconds / report.ours.seconds,
        "least_cosine": f"{report.least_cosine:.6f}",
    }
    bench.record("the wait for compare", "MiniLM, 32 SST-2 sentences", form, **row)
