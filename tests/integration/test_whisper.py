"""Whisper's own `generate` gives stock's transcript, on our search wherever that can serve it."""

import copy
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import fastformer as ff
from fastformer.generation.step import CachedDecoder
from fastformer.integrations.huggingface import seq2seq_stacks
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.explained import steps
from tests.harness.kernels import fused

from .seq2seq import transformers
from .whisper import (
    EOS,
    FIRST_TIME,
    PREVIOUS,
    START,
    WINDOW,
    assert_same_transcript,
    check,
    pair,
    recordings,
    tiny_whisper,
    transcribe,
)

TIMES = {"return_timestamps": True}
WORDS = TIMES | {"return_token_timestamps": True}
FALLBACK = {"temperature": (0.0, 0.4, 0.8), "logprob_threshold": -0.77}
UNEQUAL = (2 * WINDOW + 10, WINDOW + 15, 9)
both_searches = pytest.mark.parametrize("beams", [1, 3])
on_one_device = pytest.mark.unsimulated  # what these test happens on the host


@contextmanager
def spying(owner, name):
    """Lists the arguments and the result of each call."""
    calls, original = [], getattr(owner, name)

    def spy(*args, **kwargs):
        calls.append((args, kwargs, original(*args, **kwargs)))
        return calls[-1][2]

    with mock.patch.object(owner, name, spy):
        yield calls


@both_searches
@pytest.mark.parametrize("prepare", [ff.accelerate, ff.freeze][ON_GPU:])
def test_segments_and_words_of_unequal_recordings_with_previous_text(prepare, beams):
    options = WORDS | {"num_beams": beams, "condition_on_prev_tokens": True}
    kernels = fused("search_timestamps", "cached_attention") if ON_GPU else nullcontext()
    with kernels, spying(CachedDecoder, "prefill") as prompts:
        found = check(pair(prepare), recordings(*UNEQUAL), "fused", **options)
    assert found["token_timestamps"].unique().numel() > 3 and len(found["segments"][0]) > 1
    assert any((args[1][:, 0] == EOS).any() for args, _, _ in prompts)


@both_searches
def test_a_padded_prompt_counts_no_positions_and_is_not_attended_to(beams):
    ids = torch.tensor([[EOS, EOS, EOS, START], [PREVIOUS, 4, 5, START], [EOS, PREVIOUS, 6, START]])
    inputs = recordings(WINDOW, WINDOW, WINDOW) | {"decoder_input_ids": ids.to(DEVICE)}
    inputs |= {"decoder_attention_mask": (ids != EOS).to(DEVICE), "num_beams": beams}
    models, generate = pair(), transformers.GenerationMixin.generate
    holes = torch.tensor([1, 0, 1, 1], device=DEVICE).expand(3, -1)
    for route, changes in (
        ("fused", {}),
        ("fused", {"decoder_attention_mask": None}),  # on the same graph, if there is one
        ("cached", {"return_dict_in_generate": True}),
        ("transformers", {"decoder_attention_mask": holes}),
    ):
        found, given = [], inputs | changes | {"max_new_tokens": 6}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if route == "transformers" else "error")
            paths = steps(lambda g=given, f=found: f.append(generate(models[0], **g)), "search")
        assert route in [step.path for step in paths]
        found.append(generate(models[1], **given))
        assert torch.equal(*[getattr(one, "sequences", one) for one in found])


CALLS = {
    "one window": ((WINDOW,), TIMES),
    "no timestamps": ((WINDOW, WINDOW), {"return_token_timestamps": True}),
    "a single frame": ((WINDOW, 2, 1), WORDS),
    "one token": ((WINDOW,), WORDS | {"max_new_tokens": 1}),
    "two tokens": ((WINDOW,), WORDS | {"max_new_tokens": 2}),
    "a language each": ((WINDOW, WINDOW), TIMES | {"language": ["en", "de"]}),
    "a prompt": (
        UNEQUAL[1:],
        WORDS | {"prompt_ids": torch.tensor([PREVIOUS, 4, 5], device=DEVICE)},
    ),
    "penalties": ((WINDOW, 9), WORDS | {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2}),
    "a penalty on previous text": (
        (2 * WINDOW + 10,),
        TIMES | {"repetition_penalty": 1.3, "condition_on_prev_tokens": True},
    ),
    "renormalised": ((WINDOW,), TIMES | {"renormalize_logits": True, "min_new_tokens": 4}),
}


@on_one_device
@both_searches
@pytest.mark.parametrize("call", CALLS)
def test_calls_that_our_search_serves(call, beams):
    lengths, options = CALLS[call]
    check(pair(), recordings(*lengths), "fused", **options, num_beams=beams)


@on_one_device
def test_words_of_beams_that_end_before_others():
    """For the positions after such a beam's end, stock reads the first recording's best beam."""
    options = {"return_token_timestamps": True, "num_beams": 3, "force_unique_generate_call": True}
    found = check(pair(seed=1), recordings(*[WINDOW] * 8), "fused", **options)
    assert (found["sequences"][1:, -3] == EOS).any()


@both_searches
def test_words_under_the_loop_of_transformers(beams):
    options = WORDS | {"logits_processor": [transformers.TemperatureLogitsWarper(0.9)]}
    check(pair(), recordings(WINDOW, 30), "cached", **options, num_beams=beams)


def judged(model, inputs, **options):
    """The transcript, and what the thresholds were compared with at each try."""
    seen, kind = [], transformers.WhisperForConditionalGeneration
    original = kind._need_fallback

    def need_fallback(self, tokens, outputs, index, processors, *others):
        verdict = original(self, tokens, outputs, index, processors, *others)
        score = self._retrieve_avg_logprobs(outputs[index]["scores"], tokens, others[-1])
        seen.append((verdict, float(score), float(processors[0].no_speech_prob[index])))
        return verdict

    need_fallback.__wrapped__ = original
    with (
        mock.patch.object(kind, "_need_fallback", need_fallback),
        mock.patch.object(ff.compat, "changes_windows", return_value=False),
    ):
        return transcribe(model, inputs, **options), *zip(*seen)


@both_searches
@pytest.mark.parametrize("multilingual", [True, False][: 2 - ON_GPU])
@pytest.mark.filterwarnings("error:fastformer")
def test_the_fallback_has_stocks_scores_verdicts_and_random_numbers(multilingual, beams):
    options = TIMES | FALLBACK | {"no_speech_threshold": 3e-4, "num_beams": beams}
    options |= {"condition_on_prev_tokens": True}
    models, inputs = pair(multilingual=multilingual), recordings(*UNEQUAL)
    ours, stock = (judged(model, inputs, **options) for model in models)
    assert_same_transcript(ours[0], stock[0])
    assert ours[1] == stock[1] and len({*stock[1]}) > 1
    torch.testing.assert_close(ours[2:], stock[2:], rtol=1e-3, atol=1e-7)


@on_one_device
def test_silence_is_skipped_and_repetition_is_tried_again():
    models, inputs = pair(), recordings(*UNEQUAL[1:])
    options = TIMES | {"temperature": (0.0, 0.6), "language": "en"}
    silent = check(models, inputs, "fused", **options, logprob_threshold=0, no_speech_threshold=0)
    assert silent["segments"] == [[], []]
    check(models, inputs, "fused cached", **options, compression_ratio_threshold=0.35)


@on_one_device
def test_words_of_a_recording_that_alone_is_tried_again():
    """Stock fails here, since it keeps the lengths of all recordings. It is given the one's."""
    (ours, stock), inputs = pair(), recordings(6, WINDOW)
    options = WORDS | {"temperature": (0.0, 0.5), "compression_ratio_threshold": 1.0}
    options |= {"force_unique_generate_call": True, "min_new_tokens": 10}
    timed = stock._extract_token_timestamps
    stock._extract_token_timestamps = lambda outputs, heads, num_frames, **others: timed(
        outputs, heads, num_frames=num_frames[-len(outputs.sequences) :], **others
    )
    results = []
    for model in (ours, stock):
        with mock.patch.object(model, "_retrieve_compression_ratio", side_effect=[0, 2, 0]):
            results.append(transcribe(model, inputs, **options))
    assert_same_transcript(*results)
    assert results[0]["token_timestamps"][1].max() > 0.02 * 3  # the other one's end


@on_one_device
def test_a_window_is_encoded_once_unless_a_hook_would_notice():
    (ours, _), inputs, calls = pair(ff.accelerate), recordings(WINDOW, WINDOW), []
    options = TIMES | FALLBACK | {"logprob_threshold": 0, "no_speech_threshold": 1}
    options |= {"force_unique_generate_call": True, "min_new_tokens": 10}
    with spying(seq2seq_stacks, "_run") as passes:
        expected = transcribe(ours, inputs, **options)
    assert [len(x["input_features"]) for (_, _, x), _, _ in passes if "input_features" in x] == [2]
    ours.model.encoder.conv1.register_forward_hook(lambda *_: calls.append(1))
    assert_same_transcript(transcribe(ours, inputs, **options), expected)
    assert len(calls) == 4  # for the language, and for each temperature


@on_one_device
def test_a_long_recording_keeps_and_looks_back_on_no_more_than_a_short_one():
    options = WORDS | {"condition_on_prev_tokens": True, "logprob_threshold": -9, "temperature": 0}
    models, inputs = pair(), recordings(12 * WINDOW)
    (segments,) = check(models, inputs, "fused", **options)["segments"]
    assert {name for one in segments for name in one["result"]} == {"sequences", "token_timestamps"}
    with spying(transformers.models.whisper.generation_whisper, "_pad_to_max_length") as joins:
        transcribe(models[0], inputs, **options)
    assert max(len(args[0][0]) for args, _, _ in joins if args) < 12 <= len(segments)


@on_one_device
@pytest.mark.parametrize(
    "route, options, field",
    [
        ("cached", TIMES | {"return_dict_in_generate": True, "output_scores": True}, "scores"),
        ("cached", TIMES | FALLBACK | {"output_scores": True}, "scores"),
        ("transformers", WORDS | {"output_attentions": True}, "encoder_attentions"),
        ("transformers", WORDS | {"return_dict_in_generate": True}, "cross_attentions"),
    ],
)
def test_by_products_come_back_if_they_are_asked_for(route, options, field):
    models, inputs = pair(ff.accelerate), recordings(WINDOW)
    ours = check(models, inputs, route, **options)["segments"][0][0]["result"]
    stock = transcribe(models[1], inputs, **options)["segments"][0][0]["result"]
    assert ours.keys() == stock.keys()
    torch.testing.assert_close(ours[field], stock[field], rtol=1e-3, atol=1e-4)


@on_one_device
def test_the_stock_search_still_times_words_and_detects_silence():
    models = pair(ff.accelerate)
    models[0].model.decoder.layers[0].fc1.register_forward_hook(lambda *_: None)
    options = WORDS | FALLBACK | {"no_speech_threshold": 1e-3}
    check(models, recordings(2 * WINDOW), "transformers", **options)


@on_one_device
def test_a_subclass_that_cuts_segments_itself_gets_the_scores():
    stock = tiny_whisper()
    cut, steps_seen = stock._retrieve_segment, []

    class Own(type(stock)):
        def _retrieve_segment(self, **given):
            steps_seen.append(len(given["seek_outputs"][given["idx"]]["scores"]))
            return cut(**given)

    stock.__class__ = Own
    options = TIMES | {"temperature": 0.0, "logprob_threshold": -1.0}
    check((ff.accelerate(copy.deepcopy(stock)), stock), recordings(WINDOW), "cached", **options)
    half = len(steps_seen) // 2
    assert steps_seen and steps_seen[:half] == steps_seen[half:]


@on_one_device
def test_alignment_heads_in_a_tensor():
    models = pair()
    for config in (model.generation_config for model in models):
        config.alignment_heads = torch.tensor(config.alignment_heads, device="cpu")
    check(models, recordings(WINDOW), "fused", **WORDS)


@on_one_device
def test_a_penalty_that_skips_the_padding_of_prompts():
    options = TIMES | {"repetition_penalty": 1.3, "condition_on_prev_tokens": True}
    ours, stock = (transcribe(model, recordings(*UNEQUAL), **options) for model in pair())
    assert torch.equal(ours["sequences"], stock["sequences"])


@on_one_device
def test_a_subclass_that_times_words_itself_gets_all_weights():
    stock = tiny_whisper()

    class Own(type(stock)):
        def _extract_token_timestamps(self, outputs, *args, **kwargs):
            shift = outputs.cross_attentions[0][0].max() + outputs.encoder_attentions[0].max()
            return super()._extract_token_timestamps(outputs, *args, **kwargs) + shift

    stock.__class__ = Own
    check((ff.accelerate(copy.deepcopy(stock)), stock), recordings(WINDOW), "transformers", **WORDS)


@on_one_device
@pytest.mark.parametrize("change", [{"forced_eos_token_id": EOS}, {"eos_token_id": FIRST_TIME}])
def test_timestamps_that_our_rules_cannot_express(change):
    options = TIMES | change | {"force_unique_generate_call": True}
    check(pair(), recordings(WINDOW), "cached", **options)


@on_one_device
def test_every_call_works_without_the_original_weights():
    if ON_GPU:
        pytest.skip("freed weights are for the CPU")
    models = pair(lambda model: ff.freeze(model, keep_weights=False))
    options = WORDS | FALLBACK | {"condition_on_prev_tokens": True}
    options |= {"logprob_threshold": 0, "no_speech_threshold": 1}
    check(models, recordings(2 * WINDOW), "fused cached", **options)
