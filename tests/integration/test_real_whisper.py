"""whisper-tiny gives stock's transcripts of espeak-ng's speech. Set REAL_CHECKPOINTS to run it."""

import copy
import os
from functools import cache

import numpy as np
import pytest
import torch

import fastformer as ff
from tests.harness.device import DEVICE
from tests.harness.explained import steps

from .seq2seq import transformers
from .test_real_seq2seq import speak
from .whisper import check

pytestmark = [
    pytest.mark.skipif("REAL_CHECKPOINTS" not in os.environ, reason="set REAL_CHECKPOINTS"),
    pytest.mark.unsimulated,
    pytest.mark.filterwarnings("error:fastformer"),
]
NAME, RATE = "openai/whisper-tiny", 16000
STORY = """The train left the station at seven in the morning. Nobody on board knew that the bridge
was closed. After an hour the driver stopped in a small village, and the passengers went to look for
coffee. An old woman sold them bread and cheese. She said that the river had been rising for three
days. By noon the sun came out, and the children played football in a field behind the church. A bus
arrived in the afternoon, and took everybody over the mountains. They reached the city late at
night, tired and hungry, and most of them agreed that it had been a good day."""
WORDS = {"return_timestamps": True, "return_token_timestamps": True}
# Those of OpenAI's own transcriber, with a threshold that this voice often misses.
FALLBACK = {
    "temperature": (0.0, 0.2, 0.4), "compression_ratio_threshold": 1.35, "logprob_threshold": -0.3,
    "no_speech_threshold": 0.6, "condition_on_prev_tokens": True, "return_timestamps": True,
}  # fmt: skip
both_searches = pytest.mark.parametrize("beams", [1, 5])


@cache
def processor():
    return transformers.AutoProcessor.from_pretrained(NAME)


@pytest.fixture(scope="module")
def models():
    stock = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(NAME).to(DEVICE)
    return ff.freeze(copy.deepcopy(stock)), stock


def story(start=10):
    """From this word on. With its first sentence, two beams tie, which has a test of its own."""
    return speak(" ".join(STORY.split()[start:]))


def features(*recordings):
    long = max(map(len, recordings)) > 30 * RATE
    options = {"truncation": False, "padding": "longest"} if long else {}
    options |= {"return_attention_mask": True, "return_tensors": "pt"}
    return processor()([*recordings], sampling_rate=RATE, **options).to(DEVICE)


@both_searches
def test_words_of_unequal_recordings_with_previous_text(models, beams):
    inputs = features(story(), story(22), speak("Good morning."))
    assert (inputs.attention_mask.sum(1) > 3000).tolist() == [True, True, False]
    options = WORDS | {"num_beams": beams, "condition_on_prev_tokens": True}
    found = check(models, inputs, "fused", **options, max_new_tokens=100)
    assert "village" in processor().decode(found["sequences"][0])


def test_of_two_beams_that_tie_either_may_win(models):
    """They differ in one timestamp, and their scores by one step of float32."""
    window, exact = features(story(0)).input_features[..., :3000], copy.deepcopy(models[1]).double()
    options = {"return_timestamps": True, "num_beams": 5, "force_unique_generate_call": True}

    @torch.no_grad()
    def score(tokens):
        logits = exact(window.double(), decoder_input_ids=tokens[:, :-1]).logits
        return logits.log_softmax(2).gather(2, tokens[:, 1:, None])[:, 2:].mean().float()

    torch.testing.assert_close(*[score(model.generate(window, **options)) for model in models])


@both_searches
def test_silence_and_a_clip_of_under_a_second(models, beams):
    clip, silence = speak("Yes.")[: 9 * RATE // 10], np.zeros(5 * RATE, np.float32)
    for batch in ([clip], [silence], [silence, clip]):
        check(models, features(*batch), "fused", **WORDS, num_beams=beams, max_new_tokens=20)


@both_searches
def test_the_fallback_under_one_seed(models, beams):
    inputs = features(story(), np.concatenate([np.zeros(31 * RATE, np.float32), story(80)]))
    prompt = processor().get_prompt_ids("A journey by train.", "pt").to(DEVICE)
    options = FALLBACK | {"num_beams": beams, "prompt_ids": prompt, "max_new_tokens": 100}
    check(models, inputs, "fused cached", **options, language="en")


@pytest.mark.parametrize(
    "options",
    [
        {"return_timestamps": True},
        {"return_timestamps": "word", "return_language": True},
        {"return_timestamps": "word", "chunk_length_s": 20, "batch_size": 2},
    ],
    ids=["segments", "words", "chunks"],
)
def test_the_pipeline(models, options):
    parts = {"tokenizer": processor().tokenizer, "feature_extractor": processor().feature_extractor}
    ours, stock = (
        transformers.pipeline("automatic-speech-recognition", model, **parts, device=DEVICE)
        for model in models
    )
    found = []
    paths = {one.path for one in steps(lambda: found.append(ours(story(), **options)), "search")}
    assert paths - {"graph"} == {"fused"}
    found.append(stock(story(), **options))
    times = [[chunk.pop("timestamp") for chunk in one["chunks"]] for one in found]
    assert found[0] == found[1]
    torch.testing.assert_close(*times, atol=0.0201, rtol=0)
