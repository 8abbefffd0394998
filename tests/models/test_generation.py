import gc
import itertools
import math

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer import models
from fastformer.generation import search
from fastformer.generation.cache import KeyValueCache
from tests.harness.compare import randomized
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.host_reads import forbid_host_reads
from tests.harness.kernels import fused

from .test_encoder_decoder import SRC, classic, small

PAD, BOS, EOS = 0, 1, 2
IDS = {"bos_id": BOS, "eos_id": EOS}


def ends_sometimes(model):
    with torch.no_grad():
        model.generator.proj.bias[EOS] += 1.0
        model.generator.proj.bias[[PAD, BOS]] += 2.0  # tempting, and never allowed
    return model.eval()


def uncached(model, src, **options):
    with model.decoder.layers[0].register_forward_hook(lambda *args: None):
        return model.generate(src, **IDS, **options)


def log_probability(model, src, tokens):
    tgt = torch.tensor([[BOS, *tokens]], device=DEVICE)
    return model.generator(model(src[None], tgt[:, :-1])).gather(2, tgt[:, 1:, None]).sum().item()


@pytest.mark.parametrize("build", [small, lambda: small(norm_first=False), classic])
@pytest.mark.parametrize("beams", [1, 3])
def test_cached_search_equals_uncached_search(build, beams):
    model = ends_sometimes(build())
    options = {"max_new_tokens": 9, "beams": beams, "n_best": beams, "return_scores": True}
    tokens, scores = model.generate(SRC, **IDS, **options)
    torch.testing.assert_close((tokens, scores), uncached(model, SRC, **options))
    for row in tokens.flatten(0, 1).tolist():
        length = row.index(EOS) + 1 if EOS in row else 9
        assert not {PAD, BOS} & {*row[:length]} and {*row[length:]} <= {PAD}
    assert (scores.diff() <= 0).all()
    assert ("search", "cached") in [
        s[1:3] for s in ff.explain(model.generate, SRC, **IDS, **options)
    ]


def test_the_kernels_search_like_the_reference():
    model, options = (
        ends_sometimes(small(layers=1)),
        {"max_new_tokens": 6 if ON_GPU else 3, "beams": 2},
    )
    with ff.backend("reference"):
        expected = model.generate(SRC[1:], **IDS, **options, return_scores=True)
    with fused("cached_attention", "beam_topk", "search_advance", "attention_forward"):
        actual = model.generate(SRC[1:], **IDS, **options, return_scores=True)
    torch.testing.assert_close(actual, expected)


def test_greedy_search_takes_the_best_word_each_time():
    model = ends_sometimes(small())
    for src, row in zip(SRC, model.generate(SRC, **IDS, max_new_tokens=7).tolist()):
        tokens = [BOS]
        while len(tokens) <= 7 and tokens[-1] != EOS:
            log_probs = model.generator(model(src[None], torch.tensor([tokens])))[0, -1]
            tokens.append(EOS + int(log_probs[EOS:].argmax()))
        assert [token for token in row if token != PAD] == tokens[1:]


@pytest.mark.parametrize("length_penalty", [-0.5, 0.0, 1.0, 2.5])
def test_a_wide_beam_finds_the_exhaustive_best(length_penalty):
    model = ends_sometimes(
        randomized(models.make_model(11, 5, layers=1, d_model=8, d_ff=8, heads=1))
    )
    sentences = [(*words, EOS) for n in range(4) for words in itertools.product((3, 4), repeat=n)]
    sentences += itertools.product((3, 4), repeat=4)
    scored = [(log_probability(model, SRC[0], s) / len(s) ** length_penalty, s) for s in sentences]
    expected = sorted(scored, reverse=True)[:3]
    options = {"beams": 24, "n_best": 3, "length_penalty": length_penalty, "return_scores": True}
    tokens, scores = model.generate(SRC[:1], **IDS, max_new_tokens=4, **options)
    assert [tuple(filter(None, row)) for row in tokens[0].tolist()] == [s for _, s in expected]
    torch.testing.assert_close(scores[0].cpu(), torch.tensor([score for score, _ in expected]))


def test_a_sentence_does_not_depend_on_its_batch():
    model, options = ends_sometimes(small()), {"max_new_tokens": 8, "beams": 3, **IDS}
    together = model.generate(SRC, **options).tolist()
    alone = [model.generate(src[None], **options)[0].tolist() for src in SRC]
    assert [[*filter(None, row)] for row in together] == alone


def test_a_stock_transformer_with_the_users_own_embeddings():
    class Embed(nn.Embedding):  # length first, as such a model is by default
        def forward(self, ids):
            return (
                super().forward(ids)
                + torch.arange(len(ids), device=ids.device)[:, None, None].sin()
            )

    transformer = randomized(nn.Transformer(16, 2, 1, 2, 32).eval())
    embed, head = Embed(11, 16, device=DEVICE), nn.Linear(16, 11, device=DEVICE)
    tgt = torch.full((1, 3), BOS, device=DEVICE)
    for length in range(1, 7):
        future = transformer.generate_square_subsequent_mask(length, DEVICE)
        masks = {"src_key_padding_mask": SRC == 0, "memory_key_padding_mask": SRC == 0}
        logits = head(transformer(embed(SRC.T), embed(tgt), tgt_mask=future, **masks)[-1])
        words = EOS + logits[:, EOS:].argmax(-1)
        tgt = torch.cat([tgt, words.masked_fill((tgt == EOS).any(0), PAD)[None]])
    model = models.EncoderDecoder(transformer.encoder, transformer.decoder, embed, embed, head)
    tokens = model.generate(SRC, **IDS, max_new_tokens=6)
    assert (
        torch.equal(tokens, tgt.T[:, 1 : tokens.shape[1] + 1])
        and not tgt[tokens.shape[1] + 1 :].any()
    )


@pytest.mark.parametrize("beams", [1, 2])
def test_a_search_that_outgrows_its_state_finds_the_same(monkeypatch, beams):
    model = small(layers=1)
    model.generator.proj.bias.data[EOS] -= 3
    options = {"max_new_tokens": 13, "beams": beams, "n_best": beams, "return_scores": True}
    expected = model.generate(SRC[1:], **IDS, **options)
    for name in ("_FIRST_POSITIONS", "_FIRST_POSITIONS_ON_GPU"):
        monkeypatch.setattr(search, name, 5)
    torch.testing.assert_close(model.generate(SRC[1:], **IDS, **options), expected)
    assert expected[0].shape[2] > 10


@pytest.mark.parametrize("cached", [True, False])
def test_the_users_embedding_sees_the_prefix_and_nothing_after_the_end(cached):
    model, lengths = small(layers=1), []

    def end_at_five(module, inputs):
        lengths.append(inputs[0].shape[1])
        model.generator.proj.bias.data[EOS] = 50.0 if len(lengths) == 5 else -50.0

    model.tgt_embed.register_forward_pre_hook(end_at_five)
    options = {"max_new_tokens": 10**6}
    tokens = model.generate(SRC, **IDS, **options) if cached else uncached(model, SRC, **options)
    assert lengths == [1, 2, 3, 4, 5] and tokens[:, 4:].tolist() == [[EOS]] * 3


def test_a_search_frees_its_state_without_the_garbage_collector():
    model = small(layers=1)
    gc.collect()
    gc.disable()
    try:
        model.generate(SRC[2:], **IDS, max_new_tokens=6, beams=2)
        kinds = {type(found) for found in gc.get_objects()}
    finally:
        gc.enable()
    assert not kinds & {search.Search, KeyValueCache}


def test_a_step_reads_nothing_on_the_host(monkeypatch):
    advance, steps = search.Search.advance, []

    def guarded(state):
        with forbid_host_reads():
            steps.append(advance(state))

    monkeypatch.setattr(search.Search, "advance", guarded)
    small().generate(SRC, **IDS, max_new_tokens=3, beams=2)
    assert len(steps) == 3


def test_dropout_is_off_and_the_mode_is_kept():
    model = small(dropout=0.5)
    model.encoder.eval()
    first, second = (model.generate(SRC, **IDS, max_new_tokens=4, return_scores=True) for _ in "12")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert model.decoder.layers[0].training and not model.encoder.training


def test_no_sentences_empty_sentences_and_autocast():
    model = small()
    assert model.generate(SRC[:0], **IDS, max_new_tokens=3).shape == (0, 0)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        _, scores = model.generate(SRC * 0, **IDS, max_new_tokens=6, beams=2, return_scores=True)
    assert scores.isfinite().all()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"beams": 0}, "beams must be at least 1"),
        ({"n_best": 2}, "n_best must be between 1 and beams=1"),
        ({"bos_id": 11}, "bos_id is 11, but there are 11 words"),
        ({"max_new_tokens": 5001}, "there are 5000 positions"),
        ({"length_penalty": math.nan}, "length_penalty must be finite"),
        ({"length_penalty": -math.inf}, "length_penalty must be finite"),
        ({"length_penalty": 100}, "length_penalty=100 would overflow"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        small().generate(SRC, **{"max_new_tokens": 3, **IDS, **change})


def test_a_diverged_model_is_named():
    model = small()
    model.generator.proj.bias.data[4] = math.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        model.generate(SRC, **IDS, max_new_tokens=3, beams=2)
