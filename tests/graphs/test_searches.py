"""Searches of many batch sizes share a few graphs, and one cache's memory."""

import pytest
import torch

from fastformer.engine.state import state_of
from fastformer.generation import search
from fastformer.generation.idle import _searches
from tests.integration import seq2seq
from tests.models.test_encoder_decoder import SRC, small
from tests.serving.checks import frozen

from .counting import counted

pytestmark = pytest.mark.gpu
LENGTH = {"min_new_tokens": 5, "max_new_tokens": 7}
ONE_LAYER = {"encoder_layers": 1, "decoder_layers": 1}


def source(count, length=7):
    rows = [0, 1, 2, 1, 0, 2][:count]
    return {name: x[rows, :length] for name, x in seq2seq.source("Bart").items()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 2},
        {"num_beams": 2, "return_dict_in_generate": True, "output_scores": True},
        {"decoder_input_ids": [0, 4, 5]},
        {"decoder_input_ids": [0, 4, 5], "return_dict_in_generate": True, "output_scores": True},
    ],
    ids=["greedy", "beams", "their loop", "a prompt", "a prompt in their loop"],
)
def test_batches_that_take_turns_give_stocks_tokens_and_stop_capturing(options):
    stock = seq2seq.build("Bart", **ONE_LAYER).eval()
    model = frozen(stock)

    def tokens(model, count, length):
        given = options | source(count, length) | LENGTH
        if "decoder_input_ids" in given:
            given["decoder_input_ids"] = torch.tensor([given["decoder_input_ids"]] * count).cuda()
        output = model.generate(**given)
        return getattr(output, "sequences", output)

    for size in [(6, 7), (2, 7)]:
        assert torch.equal(tokens(model, *size), tokens(stock, *size))
    ledger = state_of(model.model.decoder).ledger
    for size in [(5, 3), (2, 5), (6, 7)]:
        assert torch.equal(tokens(model, *size), tokens(stock, *size))
    assert (ledger.captures, ledger.replays) == (2, 5)


def test_the_cache_that_their_loop_returns_has_no_filler():
    stock, options = seq2seq.build("Bart", **ONE_LAYER).eval(), {"return_dict_in_generate": True}
    outputs = [one.generate(**source(5), **LENGTH, **options) for one in (frozen(stock), stock)]
    caches = [one.get("cache") or one.get("past_key_values") for one in outputs]
    torch.testing.assert_close(*[one.self_attention_cache.layers[0].keys for one in caches])
    assert len({one.cross_attention_cache.layers[0].keys.shape for one in caches}) == 1


def test_sampling_draws_nothing_for_the_filler():
    stock, results = seq2seq.build("Bart", **ONE_LAYER).eval(), []
    for graphs in (True, False):
        torch.manual_seed(0)
        results.append(frozen(stock, graphs=graphs).generate(**source(5), **LENGTH, do_sample=True))
    assert torch.equal(*results)


def test_a_cache_grows_inside_the_memory_that_a_larger_batch_has_left(monkeypatch):
    monkeypatch.setattr(search, "_FIRST_POSITIONS_ON_GPU", 4)
    stock = seq2seq.build("Bart", **ONE_LAYER).eval()
    model, held = frozen(stock), []
    for count in (6, 2, 1):
        assert torch.equal(*[one.generate(**source(count), **LENGTH) for one in (model, stock)])
        held.append(_searches[model].reserved_bytes())
    assert len({*held}) == 1


def test_our_own_model_keeps_its_search_until_it_trains():
    model, options = small(layers=1).eval(), {"bos_id": 1, "eos_id": 2} | LENGTH
    first = model.generate(SRC, **options)
    with counted() as counts:
        assert torch.equal(model.generate(SRC, **options), first)
    assert counts["replays"] and not counts["captures"]
    model.train()
    assert not _searches[model].reserved_bytes()
