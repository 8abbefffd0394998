"""Threads share a model wherever they may share the stock one."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastformer as ff
from tests.harness.device import DEVICE
from tests.models import test_bert
from tests.models.test_encoder_decoder import SRC, TGT, small

from .test_huggingface import INPUTS, pair

SEARCH = {"bos_id": 1, "eos_id": 2, "max_new_tokens": 6, "beams": 2, "return_scores": True}


@pytest.fixture(autouse=True)
def _frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def race(jobs, rounds=6):
    """Threads first, so that they also meet in whatever a first call sets up."""
    with ThreadPoolExecutor(3) as pool:
        actual = [*pool.map(lambda job: job(), jobs * rounds)]
    torch.testing.assert_close(actual, [job() for job in jobs] * rounds)


def gradients(model, loss):
    return lambda: torch.autograd.grad(
        loss(), [*model.parameters()], allow_unused=True, materialize_grads=True
    )


@pytest.mark.parametrize("graphs", [False, True])
def test_inference_and_gradients(graphs):
    model = ff.accelerate(pair()[0], graphs=graphs)
    other = {name: x.flip(0)[:2] for name, x in INPUTS.items()}
    quiet = [
        lambda: model(**INPUTS).logits,
        lambda: model(**other).logits,
        lambda: model.bert(**INPUTS)[0],
    ]
    race([*map(torch.no_grad(), quiet), gradients(model, lambda: model(**INPUTS).logits.sum())])


@pytest.mark.parametrize("graphs", [False, True])
def test_the_losses(graphs):
    translator, bert = small(layers=1), ff.models.BertForPreTraining(test_bert.SIZES).to(DEVICE)
    if graphs:
        translator, bert = ff.graphed(translator), ff.graphed(bert)
    race(
        [
            gradients(translator, lambda: translator.loss(SRC, TGT)),
            gradients(translator, lambda: translator.loss(SRC[1:], TGT[1:])),
            gradients(bert, lambda: bert(**INPUTS, **test_bert.TARGETS).loss),
        ],
        rounds=4,
    )


@pytest.mark.parametrize("hooked", [False, True])
def test_searches_have_no_dropout_and_leave_the_mode(hooked):
    model = small(layers=1, dropout=0.5)
    if hooked:
        model.src_embed.register_forward_hook(lambda *args: None)
    race([lambda: model.generate(SRC, **SEARCH), lambda: model.generate(SRC[1:], **SEARCH)], 3)
    assert all(module.training for module in model.modules())


def test_a_search_never_takes_the_dropout_from_a_thread_that_trains(monkeypatch):
    model, modes = small(layers=1, dropout=0.5), []
    search = ff.generation.search.Search.run

    def midway(*args):
        modes.extend(module.training for module in model.modules())
        return search(*args)

    monkeypatch.setattr(ff.generation.search.Search, "run", midway)
    model.generate(SRC, **SEARCH)
    assert modes and all(modes)


def test_explain_lists_its_own_threads_steps():
    model = pair()[0]
    race([lambda: len(ff.explain(model, **INPUTS)), lambda: model(**INPUTS).logits])
    assert not ff.ops.routing.observers
