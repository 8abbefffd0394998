"""Threads share a model wherever they may share the stock one."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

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


@pytest.mark.simulator
def test_two_threads_that_compile_one_kernel_both_keep_a_module_that_is_loaded(monkeypatch):
    """Triton keeps the later of two binaries, and 3.8 unloads the one that it drops."""
    import triton

    from fastformer.kernels import launching, renewal

    kernel, barrier = triton.jit(renewal.find_changed_weights.fn), threading.Barrier(2)
    compiled, compile_kernel = [], triton.compiler.compile

    def compile_slowly(*args, **kwargs):
        compiled.append(threading.get_ident())
        with suppress(threading.BrokenBarrierError):
            barrier.wait(0.5)  # for the other thread, if it can get here
        return compile_kernel(*args, **kwargs)

    monkeypatch.setattr(triton.compiler, "compile", compile_slowly)
    weight, changed = torch.ones(4, device="cuda"), torch.zeros(1, dtype=torch.int32, device="cuda")
    table = torch.tensor([weight.data_ptr(), 0, 4], device="cuda")
    seen = torch.zeros(2, dtype=torch.int32, device="cuda")
    launches = [launching.Launch(kernel, (1, 1), 2) for _ in range(2)]
    threads = [threading.Thread(target=one, args=(changed, seen, table)) for one in launches]
    for method in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            method(thread)
    assert len(compiled) == 1
    torch.testing.assert_close(seen.view(torch.float32), weight[:2])
