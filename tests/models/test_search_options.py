"""What `EncoderDecoder.generate` offers beyond plain greedy and beam search."""

import pytest
import torch

from fastformer.generation.cache import KeyValueCache
from fastformer.generation.options import Sampling
from fastformer.generation.sampling import draw
from tests.harness.device import DEVICE, ON_GPU

from .test_encoder_decoder import SRC, small
from .test_generation import BOS, EOS, IDS, PAD, ends_sometimes, log_probability, uncached

transformers = pytest.importorskip("transformers")


class AsTransformers(transformers.PreTrainedModel, transformers.GenerationMixin):
    """One sentence of our model, as a language model for the search of transformers."""

    def __init__(self, model, src):
        super().__init__(transformers.PreTrainedConfig(vocab_size=11))
        self.inner, self.src = model, src

    def forward(self, input_ids, **ignored):
        past = torch.ones(1, *[input_ids.shape[1]] * 2, dtype=torch.bool).tril()
        hidden = self.inner(self.src.expand(len(input_ids), -1), input_ids, None, past)
        return transformers.modeling_outputs.CausalLMOutput(
            logits=self.inner.generator.proj(hidden)
        )


@pytest.mark.parametrize(
    "options",
    [
        {"beams": 3, "early_stopping": True, "length_penalty": 2.0},
        {"beams": 3, "early_stopping": False, "length_penalty": 2.0, "min_new_tokens": 2},
        {"beams": 2, "early_stopping": "never", "no_repeat_ngram_size": 2, "eos_id": [EOS, 7]},
        {"beams": 2, "early_stopping": False, "repetition_penalty": 1.8, "min_new_tokens": 4},
        {"beams": 1, "repetition_penalty": 1.8, "no_repeat_ngram_size": 3, "min_new_tokens": 6},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_options_mean_what_they_do_in_transformers(options):
    model, options = ends_sometimes(small(layers=1)), IDS | options | {"max_new_tokens": 8}
    found = model.generate(SRC, **options)
    names = {"beams": "num_beams", "eos_id": "eos_token_id", "bos_id": "bos_token_id"}
    theirs = {names.get(name, name): value for name, value in options.items()}
    theirs |= {"suppress_tokens": [PAD, BOS], "pad_token_id": PAD, "use_cache": False}
    for src, tokens in zip(SRC, found):
        start = torch.tensor([[BOS]], device=DEVICE)
        expected = AsTransformers(model, src).generate(start, **theirs)[0, 1:]
        assert tokens[tokens != PAD].tolist() == expected.tolist()


@pytest.mark.parametrize("beams", [1, 3])
def test_each_sentence_starts_with_its_prefix_and_is_scored_on_it(beams):
    model, prefix = (
        ends_sometimes(small(layers=1)),
        torch.tensor([[5, 5, 5], [PAD] * 3, [9, PAD, PAD]]),
    )
    options = {"max_new_tokens": 6, "beams": beams, "length_penalty": 0.0, "return_scores": True}
    tokens, scores = model.generate(SRC, **IDS, **options, prefix=prefix)
    assert tokens[0, :3].tolist() == [5, 5, 5] and tokens[2, 0] == 9
    torch.testing.assert_close((tokens, scores), uncached(model, SRC, **options, prefix=prefix))
    free = model.generate(SRC, **IDS, **options)[0][1]
    assert tokens[1][tokens[1] != PAD].tolist() == free[free != PAD].tolist()
    for src, row, score in zip(SRC, tokens, scores):
        torch.testing.assert_close(
            score, score.new_tensor(log_probability(model, src, row[row != PAD].tolist()))
        )


@pytest.mark.parametrize(
    "sampling", [(0.7, None, 1.0), (1.5, 4, 1.0), (1.0, None, 0.8), (2.0, 6, 0.6)]
)
def test_words_are_drawn_in_the_shares_that_transformers_gives_them(sampling):
    scores = torch.randn(1, 11).mul(2).index_fill(1, torch.tensor([0, 10]), -torch.inf)
    warped = scores / sampling[0]
    warped = transformers.TopKLogitsWarper(sampling[1] or 11)(None, warped)
    shares = transformers.TopPLogitsWarper(sampling[2])(None, warped).softmax(-1)[0]
    evenly = torch.arange(1000.0, device=DEVICE)[:, None] / 1000
    words = draw(scores.to(DEVICE).expand(1000, -1), evenly, Sampling(*sampling))
    counts = words.flatten().cpu().bincount(minlength=11)
    assert (counts - 1000 * shares).abs().max() <= 1 and not counts[shares == 0].any()


def test_sampling_follows_its_generator_alone():
    model = ends_sometimes(small(layers=1))

    def sample(seed, cached=True, **options):
        options |= {
            "do_sample": True,
            "max_new_tokens": 7,
            "generator": torch.Generator().manual_seed(seed),
        }
        return (
            model.generate(SRC, **IDS, **options) if cached else uncached(model, SRC, **options)
        ).tolist()

    before = torch.get_rng_state()
    assert (
        sample(1, temperature=3.0)
        == sample(1, False, temperature=3.0)
        != sample(2, temperature=3.0)
    )
    assert torch.equal(torch.get_rng_state(), before)
    assert sample(1, top_k=1) == model.generate(SRC, **IDS, max_new_tokens=7).tolist()


@pytest.mark.skipif(ON_GPU, reason="a graph needs its shapes to stay")
def test_on_the_cpu_finished_sentences_leave_the_batch(monkeypatch):
    model, rows, attend = small(layers=1), [], KeyValueCache.attend
    monkeypatch.setattr(KeyValueCache, "attend", lambda *a: rows.append(len(a[2][0])) or attend(*a))
    prefix = torch.tensor([[5, 5, EOS], [EOS, PAD, PAD], [6, EOS, PAD]])
    tokens = model.generate(SRC, **IDS, max_new_tokens=9, beams=2, prefix=prefix)
    assert torch.equal(tokens, prefix) and rows[::2] == [6, 4, 2]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"temperature": 0.5}, "need do_sample=True"),
        ({"do_sample": True, "beams": 2}, "do_sample=True needs beams=1"),
        ({"do_sample": True, "temperature": 0}, "temperature must be above 0"),
        ({"do_sample": True, "top_p": 1.5}, "top_p must be at most 1"),
        ({"do_sample": True, "top_k": 0}, "top_k must be at least 1"),
        ({"min_new_tokens": 4}, "min_new_tokens must be at most 3"),
        ({"repetition_penalty": -1}, "repetition_penalty must be above 0"),
        ({"early_stopping": "always"}, "early_stopping must be True, False or 'never'"),
        ({"eos_id": [2, 11]}, "eos_id is 11, but there are 11 words"),
        ({"eos_id": []}, "at least one id"),
        ({"prefix": torch.tensor([[4]])}, "prefix has 1 rows, and src has 3"),
        ({"prefix": torch.tensor([[0, 4]] * 3)}, "on the right only"),
        ({"prefix": torch.tensor([[IDS["bos_id"], 4]] * 3)}, "only the tokens after BOS"),
        ({"prefix": torch.tensor([[EOS, 4]] * 3)}, "EOS before its end"),
        ({"prefix": torch.tensor([[4, EOS]] * 3), "min_new_tokens": 2}, "before min_new_tokens"),
        ({"prefix": torch.full((3, 4), 4)}, "longer than max_new_tokens=3"),
        ({"prefix": torch.full((3, 1), 11)}, r"prefix\[0, 0\] is 11"),
    ],
)
def test_bad_options_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        small().generate(SRC, **{"max_new_tokens": 3, **IDS, **change})
