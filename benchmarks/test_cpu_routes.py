"""The native engine beside oneDNN, op by op: the measurement behind `hand_offs.CPU_RULES`."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers

import fastformer as ff
from tests.serving.checks import without_the_native_engine

from .measuring import in_turns
from .workers import group_name

pytestmark = pytest.mark.cpu_only
ROUTES = {
    "fastformer, native, float32": (None, nullcontext),
    "fastformer, oneDNN, float32": (None, without_the_native_engine),
    "fastformer, oneDNN, bfloat16": (torch.bfloat16, nullcontext),
    "fastformer, native, int8": (torch.int8, nullcontext),
    "fastformer, oneDNN, int8": (torch.int8, without_the_native_engine),
}


@pytest.mark.parametrize("batch, length", [(1, 8), (32, 64)])
@torch.inference_mode()
def test_a_base_size_encoder(bench, batch, length):
    width, layers = bench.size((768, 4), (24, 1))
    config = transformers.BertConfig(vocab_size=100, hidden_size=width, num_hidden_layers=layers)
    stock, ids, steps = transformers.BertModel(config), torch.full((batch, length), 5), {}
    for name, (dtype, route) in ROUTES.items():
        with route():
            model = ff.freeze(copy.deepcopy(stock), dtype)

        def step(model=model, route=route):
            with route():
                model(ids)

        steps[name] = step
    case = f"4 layers of BERT-base, batch {batch}, length {length}"
    for name, times in in_turns(steps, bench.size(7, 1)).items():
        bench.record(group_name("the CPU's two routes"), case, name, wall_ms=1000 * min(times))
