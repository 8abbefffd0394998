"""Absurd sizes are refused at once, and generous ones cost nothing, under a cap on memory."""

import json
import sys

import pytest

from tests.harness.processes import python

CAPPED = """
import json, resource, sys, time
from pathlib import Path
import torch
from torch import nn
from fastformer.models import *

folder, ids = Path(sys.argv[1]), torch.ones(4, 3, dtype=torch.int64)
small = make_model(9, 9, layers=1, d_model=8, d_ff=8, heads=1)
bert = BertModel(BertConfig(9, 8, 1, 1, 8))
small.generator.proj.bias.data[2] = 50
embed = nn.Embedding(9, 8)
own = EncoderDecoder(small.encoder, small.decoder, embed, embed, small.generator)

def load(model, **changes):
    model.save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    type(model).from_pretrained(folder)

def edited(**changes):
    vars(config := BertConfig()).update(changes)
    return config

def generate(**options):
    return own.generate(ids, **{"bos_id": 1, "eos_id": 2, "max_new_tokens": 9} | options).tolist()

load(small), generate(beams=2)
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**27,) * 2)
results = {}
for call in json.load(sys.stdin):
    start = time.process_time()
    try:
        outcome = repr(eval(call))
    except ValueError as error:
        outcome = str(error)
    results[call] = outcome, time.process_time() - start
print(json.dumps(results))
"""
CALLS = {
    "load(small, layers=10**9)": "layers must be at most 10,000",
    "load(small, layers=10**4)": "too few for layers=10000",
    "load(small, src_vocab=10**8)": "the config asks for (100000000, 8)",
    "load(small, d_model=10**5)": "but the config asks for",
    "load(small, d_ff=10**30)": "d_ff must be at most",
    "load(bert, num_hidden_layers=10**9)": "num_hidden_layers must be at most 10,000",
    "load(bert, num_hidden_layers=10**4)": "too few for num_hidden_layers=10000",
    "load(bert, max_position_embeddings=10**8)": "the config asks for (100000000, 8)",
    "BertModel.from_pretrained(folder, vocab_size=10**8)": "the config asks for (100000000, 8)",
    "BertModel(edited(num_hidden_layers=10**9))": "num_hidden_layers must be at most",
    "BertConfig(hidden_size=12 * 2**16)": "the limit is 1,099,511,627,776",
    "make_model(9, 9, layers=10**9)": "layers must be at most 10,000",
    "make_model(10**9, 9)": "src_vocab must be at most",
    "make_model(9, 9, d_model=10**6)": "the limit is 1,099,511,627,776",
    "Embeddings(512, 10**9)": "vocab must be at most",
    "PositionalEncoding(512, max_len=10**9)": "max_len must be at most",
    "PositionalEncoding(512, max_len=10**8)": "the limit is 17,179,869,184",
    "generate(beams=10**6)": "beams must be at most 65,536",
    "generate(max_new_tokens=10**9)": "max_new_tokens must be at most 16,777,216",
    "generate(max_new_tokens=10**7)": "[[2], [2], [2], [2]]",
    "generate(max_new_tokens=10**7, beams=4, length_penalty=0)": "[[2], [2], [2], [2]]",
}


@pytest.mark.unsimulated
@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_each_call_ends_at_once_in_little_memory(tmp_path):
    done = python("-c", CAPPED, tmp_path, stdin=json.dumps([*CALLS]), CUDA_VISIBLE_DEVICES="")
    results = json.loads(done.stdout)
    for call, expected in CALLS.items():
        outcome, seconds = results[call]
        assert expected in outcome and seconds < 2, call
