"""Graphs give their memory back, without the garbage collector, and when the GPU is full."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fastformer as ff
from fastformer.graphs import capture
from fastformer.graphs.program import Program
from tests.harness.processes import python
from tests.integration import seq2seq
from tests.integration.encoders import INPUTS, build
from tests.integration.test_graphed import batch, encoder
from tests.models.test_encoder_decoder import SRC, small
from tests.serving.checks import frozen

from .counting import counted, request

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _no_collector():
    request(frozen(build("Bert")), 1, 2)  # the libraries' workspaces do not count
    build("Bert")(**INPUTS)[0].sum().backward()
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def pools():
    torch.cuda.empty_cache()
    return {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}


def served():
    model = ff.freeze(build("Bert", "ForSequenceClassification"), torch.bfloat16)
    request(model, 2, 8)
    return model


def trained(view=False):
    model = ff.accelerate(build("Bert"), graphs=not view)
    model = ff.graphed(model) if view else model
    sum(model(**INPUTS)[0].sum() for _ in range(2)).backward()
    return model


def searched():
    model = ff.freeze(seq2seq.build("Bart"))
    model.generate(**seq2seq.source("Bart"), num_beams=2, min_new_tokens=6, max_new_tokens=6)
    return model


def translated():
    model = small(layers=1).eval()
    model.generate(SRC, bos_id=1, eos_id=2, min_new_tokens=6, max_new_tokens=6)
    return model


USES = [served, trained, lambda: trained(view=True), searched, translated]
ENDS = {"move": lambda model: model.cpu(), "restore": ff.restore, "delete": lambda model: None}


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("use", USES, ids=["served", "trained", "view", "searched", "translated"])
def test_a_model_frees_its_pools_and_copies(use, end):
    ENDS[end](use())  # what a process sets up once
    before, allocated = pools(), torch.cuda.memory_allocated()
    model = use()
    held = pools() - before
    model = ENDS[end](model)
    # Other graphs may share the workspaces, and torch 2.11 never frees them.
    held -= {capture._side_of(torch.cuda.current_stream()).workspaces}
    assert held and not held & pools()
    del model
    assert torch.cuda.memory_allocated() <= allocated


def test_a_move_to_where_the_model_is_keeps_its_graphs():
    model, options = searched(), {"num_beams": 2, "min_new_tokens": 6, "max_new_tokens": 6}
    with counted() as counts:
        model.to("cuda").generate(**seq2seq.source("Bart"), **options)
    assert counts == {"replays": 7}


def test_a_backward_pass_outlives_the_release_of_its_graphs():
    eager, inputs = encoder(), batch(5, 3)
    expected = torch.autograd.grad(eager(**inputs).sin().sum(), [*eager.parameters()])
    loss = ff.graphed(eager)(**inputs).sin().sum()
    ff.restore(eager)
    torch.cuda.empty_cache()
    assert_close(torch.autograd.grad(loss, [*eager.parameters()]), expected)


def failing_once(owner, name):
    original, errors = getattr(owner, name), [torch.OutOfMemoryError("full")]

    def function(*args, **kwargs):
        if errors:
            raise errors.pop()
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, function)


@pytest.mark.parametrize("where", ["replay", "capture", "eager embeddings"])
@torch.no_grad()
def test_out_of_memory_all_graphs_go_and_the_call_runs_eagerly(where):
    stock, before = build("Bert").eval(), pools()
    model, other = frozen(stock), served()
    held, options = pools() - before, {"output_hidden_states": where == "eager embeddings"}
    expected = frozen(stock, graphs=False)(**INPUTS)[0]
    owner, name = {"replay": (Program, "run"), "capture": (Program, "capture")}.get(
        where, (torch.nn.functional, "embedding")
    )
    with failing_once(owner, name), counted() as counts:
        assert_close(model(**INPUTS, **options)[0], expected)
    assert not counts["replays"] and held - pools()
    with counted() as counts:
        request(other, 2, 8)
    assert counts == {"captures": 1, "replays": 1}


def test_an_error_that_comes_again_is_the_callers():
    model = served()
    full = mock.patch.object(torch.nn.functional, "embedding", side_effect=torch.OutOfMemoryError)
    with full as embedding, pytest.raises(torch.OutOfMemoryError):
        request(model, 4, 30)
    assert embedding.call_count == 2


UNMAPPED = """
import torch, fastformer as ff
layer = torch.nn.TransformerEncoderLayer(16, 1, 16, batch_first=True)
model = ff.freeze(torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).cuda())
x = torch.ones(1, 4, 16, device="cuda")
model(x), model(x)
del model
torch.cuda.empty_cache()
print(all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()))

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    x + 1
graph.replay()
del graph
torch.cuda.empty_cache()
"""


@pytest.mark.simulator
def test_a_pool_waits_for_its_last_replay_as_a_bare_graph_does_not():
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    done = python("-m", "tests.simulator", "-c", UNMAPPED, ok=False, **settings)
    assert done.stdout == "True\n" and "a dead graph may still run" in done.stderr


def test_a_kept_search_holds_no_weight_that_has_been_replaced():
    model = searched()
    old = [weakref.ref(one) for one in model.parameters()]
    model.load_state_dict({k: x.clone() for k, x in model.state_dict().items()}, assign=True)
    assert not any(one() is not None for one in old)
