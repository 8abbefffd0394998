"""Which calls get a graph as a server's traffic changes, and what the user is told."""

import copy
import threading
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer.engine.state import state_of
from fastformer.generation.search import Search
from fastformer.graphs import cache, lanes
from fastformer.graphs.admission import Admission
from fastformer.graphs.program import Program
from tests import simulator
from tests.integration import seq2seq
from tests.integration.encoders import INPUTS, build
from tests.integration.test_graphed import batch, encoder
from tests.serving.checks import check, frozen, real_states

from .counting import counted, replays, request

on_a_gpu = pytest.mark.gpu


@pytest.fixture
def without_values():
    if not simulator.ACTIVE:
        yield
        return
    with simulator.without_values():
        yield


def bert():
    return build("Bert", num_hidden_layers=1, max_position_embeddings=512)


def account(model, *args, **kwargs):
    return [step.reason for step in ff.explain(model, *args, **kwargs) if step.op == "graphs"]


def test_equally_frequent_keys_do_not_take_turns():
    admission, held, evictions = Admission(128), {*range(16)}, 0
    for call in range(5000):
        admission.count(key := call % 20)
        evictions += key not in held and admission.to_evict(key, held) is not None
    assert not evictions


@on_a_gpu
@torch.no_grad()
def test_a_key_that_recurs_evicts_one_that_does_not(without_values):
    model, busy, rare, late = ff.graphed(encoder(), max_graphs=2), batch(40), batch(8), batch(20)
    model(**busy), model(**rare)
    counts = [replays(lambda: (model(**busy), model(**late))) for _ in range(6)]
    assert counts == [1, 1, 1, 2, 2, 2] and model.graph_count == 2
    assert not replays(lambda: model(**rare))


@on_a_gpu
@torch.no_grad()
def test_weights_that_keep_moving_spend_half_the_budget_and_no_more(without_values):
    model, inputs = ff.graphed(encoder(), max_graphs=1), batch(5, 3)
    with counted() as counts:
        for _ in range(20):
            model.layers[0].linear1.weight = nn.Parameter(model.layers[0].linear1.weight.clone())
            model(**inputs)
    assert counts["captures"] == 5
    assert [replays(lambda: model(**inputs)) for _ in range(2)] == [1, 1]


@on_a_gpu
@torch.no_grad()
def test_loading_weights_keeps_a_frozen_models_graphs():
    stock, model = bert().eval(), frozen(bert(), torch.bfloat16)
    model(**INPUTS)
    with counted() as counts:
        model.load_state_dict(stock.state_dict())
        check(model, stock, real_states, torch.bfloat16, **INPUTS)
    assert counts["replays"] and not counts["captures"]


@on_a_gpu
def test_a_frozen_model_holds_more_than_sixteen_graphs(without_values):
    model, shapes = frozen(bert()), [(r, n) for r in (16, 8, 4, 2, 1) for n in (128, 64, 32, 16)]
    for shape in shapes:
        request(model, *shape)
    with counted() as counts:
        for shape in shapes:
            request(model, *shape)
    assert counts == {"replays": 20}


@on_a_gpu
def test_a_batch_whose_graph_would_hold_too_much_memory_runs_eagerly(without_values, monkeypatch):
    monkeypatch.setattr(cache, "_most_bytes", lambda device: 32 * 2**20)
    model = frozen(build("Bert", hidden_size=256, max_position_embeddings=512))
    request(model, 128, 512)
    assert [replays(lambda n=rows: request(model, n, 512)) for rows in (128, 1)] == [0, 1]
    assert sum(one.reserved_bytes() for one in state_of(model).ledger.holders()) <= 32 * 2**20


@on_a_gpu
def test_a_pool_shrinks_once_its_largest_batches_stop_coming(without_values, monkeypatch):
    monkeypatch.setattr(lanes, "_CALLS_PER_REVIEW", 8)
    model, held = frozen(build("Bert", hidden_size=256, max_position_embeddings=512)), []
    for rows in [64] + [1] * 16:
        request(model, rows, 256)
        held.append(sum(one.reserved_bytes() for one in state_of(model).ledger.holders()))
    assert held[-1] < held[0] / 4


@pytest.mark.simulator
def test_a_capture_that_another_thread_breaks_is_tried_again_later():
    stock, errors, keep = bert().eval(), [], Program._keep
    model = frozen(stock)

    def synchronize():
        with pytest.raises(RuntimeError, match="during a capture") as caught:
            torch.cuda.synchronize()
        errors.append(caught.type)

    def interrupted(*args):
        if torch.cuda.is_current_stream_capturing():
            (thread := threading.Thread(target=synchronize)).start()
            thread.join()
        keep(*args)

    with mock.patch.object(Program, "_keep", interrupted):
        check(model, stock, real_states, **INPUTS)
    with torch.no_grad():
        assert len(errors) == 1 and "capture failed" in account(model, **INPUTS)[-1]
    again = torch.no_grad()(lambda: model(**INPUTS))
    assert [replays(again) for _ in range(8)] == [0] * 5 + [1] * 3


@on_a_gpu
@torch.no_grad()
def test_after_warm_up_nothing_is_captured_and_a_larger_graph_serves():
    stock = bert().eval()
    model = frozen(stock)
    ff.warm_up(model, lambda: [request(model, *shape) for shape in ((1, 12), (4, 20))])
    whole = {name: x[:1].repeat(3, 1) for name, x in INPUTS.items()}
    with counted() as counts:
        request(model, 1, 9), request(model, 1, 50), request(model, 5, 2)
        assert counts == {"replays": 2}
        check(model, stock, real_states, wholly=False, **whole)
    assert counts == {"replays": 3} and "warm_up" in account(model, **whole)[-1]


@on_a_gpu
def test_warm_up_covers_searches():
    stock = seq2seq.build("T5").eval()
    model, source = frozen(stock), seq2seq.source("T5")

    def search(model, rows):
        given = {name: x[:rows] for name, x in source.items()}
        return model.generate(**given, min_new_tokens=6, max_new_tokens=6)

    ff.warm_up(model, lambda: search(model, 3))
    with mock.patch.object(Search, "run", side_effect=ValueError), pytest.raises(ValueError):
        search(model, 3)
    with counted() as counts:
        assert torch.equal(search(model, 2), search(stock, 2))
    assert counts == {"replays": 7}


def test_warm_up_names_what_is_wrong():
    with pytest.raises(ValueError, match="no stack to warm up in Linear"):
        ff.warm_up(nn.Linear(2, 2), lambda: None)
    with pytest.raises(TypeError, match="work must be a function"):
        ff.warm_up(frozen(bert()), [INPUTS])


@on_a_gpu
def test_a_model_that_is_frozen_without_graphs_captures_none():
    stock, source = seq2seq.build("T5").eval(), seq2seq.source("T5")
    model = frozen(ff.accelerate(seq2seq.build("T5"), graphs=True), graphs=False)
    model.load_state_dict(stock.state_dict())
    options = source | {"min_new_tokens": 6, "max_new_tokens": 6}
    with counted() as counts:
        for twin in (model, copy.deepcopy(model)):
            assert torch.equal(twin.generate(**options), stock.generate(**options))
    assert not counts


@on_a_gpu
@torch.no_grad()
def test_explain_gives_the_account_and_one_warning_says_that_most_calls_are_eager(without_values):
    model = frozen(bert())
    model(**INPUTS), model(**INPUTS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(40):
            model(**INPUTS, output_hidden_states=True)
    assert [str(one.message) for one in caught] == [
        "fastformer: most calls run eagerly and not as CUDA graphs, "
        "since hidden states were asked for"
    ]
    assert account(model, **INPUTS) == [
        "captures: 1, replays: 3, eager calls: 40, memory held: 2 MiB",
        "40 eager, since hidden states were asked for",
    ]


@on_a_gpu
def test_calls_with_and_without_autocast_keep_each_others_graphs(without_values):
    model = frozen(bert())

    def both():
        for enabled in (False, True):
            with torch.autocast("cuda", torch.bfloat16, enabled):
                request(model, 2, 8)

    ff.warm_up(model, both)
    assert replays(both) == 2


@pytest.mark.parametrize("padded", [False, True])
def test_a_result_without_gradients_can_be_changed_in_place_with_them(padded):
    with torch.no_grad():
        states = frozen(bert())(**INPUTS if padded else {"input_ids": INPUTS["input_ids"]})[0]
    states += torch.ones_like(states, requires_grad=True)
    assert states.requires_grad
