"""whisper-tiny, frozen, on two minutes of speech: with the times of segments and of words, greedy
and with 5 beams, on one thread and two.

Targets: float32 is 1.5 times as fast as stock. int8 is no slower than faster-whisper's, with a word
error rate within one point of float32's. A long recording costs no more per minute than a short
one. On the simulator, a token with timestamps takes a fifth of stock's host time.
"""

import itertools
import os
import statistics
import time
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import fastformer as ff
from fastformer.generation.search import Found, Search
from tests import simulator
from tests.integration.test_real_seq2seq import speak

from .measuring import peak_mib
from .search_peers import WHISPER
from .steps import fix_beam_steps
from .test_host_time import record_costs
from .test_seq2seq import needs_multi30k
from .transcribing_peers import RUNTIMES
from .workers import Workers, case_name, group_name, over_the_best_peer

RATE = 16000


@pytest.fixture(scope="module")
def workers():
    with Workers(RUNTIMES) as running:
        yield running


@cache
def recording(seconds, first=0):
    """Sentences of Multi30k's test set that take so long to speak, and their text."""
    path = Path(os.environ["MULTI30K_DATA"], "test_2016_flickr.en")
    lines, spoken = path.read_text("utf-8").splitlines()[first:], []
    while sum(map(len, spoken)) < seconds * RATE:
        spoken.append(speak(lines[len(spoken)]))
    return np.concatenate(spoken), " ".join(lines[: len(spoken)])


def error_points(spoken, heard):
    jiwer = pytest.importorskip("jiwer")
    plain = jiwer.Compose(
        [jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveMultipleSpaces()]
    )
    return 100 * jiwer.wer(plain(spoken), plain(heard))


@pytest.mark.cpu_only
@needs_multi30k
@pytest.mark.parametrize("threads", [1, 2])
def test_two_minutes_of_speech(bench, workers, threads):
    (audio, spoken), exact = recording(bench.size(120, 3)), {}
    # Stock is far behind, so one turn tells enough.
    for int8, peer, rounds in ((False, "transformers", 1), (True, "faster-whisper", 2)):
        names, settings = ["fastformer", peer], (WHISPER, int8, threads)
        workers.race(names, 1, *settings, [[audio[: 3 * RATE]]], beams=1, words=False)  # warms up
        for words, beams in itertools.product((False, True), (1, 5)):
            best = workers.race(names, rounds, *settings, [[audio]], beams=beams, words=words)
            seconds = {name: taken for name, (_, taken) in best.items()}
            search = "greedy" if beams == 1 else f"{beams} beams"
            shape = f"{'words' if words else 'segments'}, {search}"
            case = case_name("whisper-tiny", "int8" if int8 else "float32", threads, shape)
            for name, (((text, times),), taken) in best.items():
                errors = error_points(spoken, text)
                row = {"wall_ms": 1000 * taken, "word_errors_in_100": errors, "timed": len(times)}
                if name == "fastformer" and int8:
                    row["errors_over_float32"] = errors - exact[shape]
                    row["over_best_peer"] = over_the_best_peer(seconds)
                elif name == "fastformer":
                    exact[shape] = errors
                    assert text == best[peer][0][0][0]
                bench.record(group_name("transcribing two minutes"), case, name, **row)


@pytest.mark.cpu_only
@needs_multi30k
@pytest.mark.parametrize("beams", [1, 5])
def test_word_errors_in_twenty_minutes(bench, workers, beams):
    """One token that falls the other way moves all later windows, and so a recording's error rate
    by several points in either direction. Ten recordings tell more about int8 than one.
    """
    count, seconds = bench.size((10, 120), (1, 3))
    audio, spoken = zip(*[recording(seconds, 40 * index) for index in range(count)])
    for precision in ("float32", "int8"):
        settings = (WHISPER, precision == "int8", torch.get_num_threads(), [[*audio]])
        heard, _ = workers.ask("fastformer", *settings, beams=beams, words=False)
        each = [error_points(one, text) for one, (text, _) in zip(spoken, heard)]
        case = f"whisper-tiny, segments, {'greedy' if beams == 1 else f'{beams} beams'}"
        row = {"word_errors_in_100": statistics.mean(each), "worst_recording": max(each)}
        bench.record("transcribing ten recordings", case, f"fastformer, {precision}", **row)


@pytest.mark.cpu_only
@needs_multi30k
def test_the_cost_of_a_minute(bench):
    """With all that a segment could keep or look back on: word times, scores and previous text."""
    model = ff.freeze(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER), torch.int8)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    options = {"language": "en", "return_timestamps": True, "return_token_timestamps": True}
    options |= {"condition_on_prev_tokens": True, "temperature": 0.0, "logprob_threshold": -1.0}
    for seconds in bench.size((60, 240), (31,)):
        audio, _ = recording(seconds)
        inputs = extractor(audio, sampling_rate=RATE, return_tensors="pt", **whole)
        run, minutes = partial(model.generate, **inputs, **options), len(audio) / RATE / 60
        peak, start = peak_mib(run), time.perf_counter()
        tokens = run()["sequences"].numel()
        row = {"wall_ms": 1000 * (time.perf_counter() - start) / minutes, "peak_mib": peak}
        case = "whisper-tiny, int8, words, greedy, previous text"
        name = f"fastformer, {seconds} seconds"
        bench.record("transcribing, per minute", case, name, **row, tokens=tokens / minutes)


def one_window(name, tokens, layers, beams):
    """A whole call of `generate` at whisper-tiny's sizes, which makes exactly so many tokens."""
    config = transformers.WhisperConfig(encoder_layers=layers, decoder_layers=layers)
    with torch.device("cuda"):
        model = transformers.WhisperForConditionalGeneration(config).half().eval()
        features = torch.zeros(1, 80, 3000, dtype=torch.half)
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=50258, eos_token_id=50257, pad_token_id=50257,
        suppress_tokens=[*range(88)], begin_suppress_tokens=[220, 50257],
        no_timestamps_token_id=50363, max_initial_timestamp_index=50,
        min_new_tokens=tokens, max_new_tokens=tokens, num_beams=beams,
    )  # fmt: skip
    prompt = torch.tensor([[50258, 50259, 50359]], device="cuda")
    options = {"return_timestamps": True, "force_unique_generate_call": True}
    generate = partial(model.generate, features, decoder_input_ids=prompt, **options)
    # Without values, scores are whatever their memory held. Each search pays for reading them, and
    # then goes on regardless.
    if name == "stock":
        fix_beam_steps(model, tokens)
        return generate
    ff.freeze(model)
    run, text = Search.run, torch.full((1, 1, 3 + tokens), 100, device="cuda")
    found = Found(text, torch.zeros(1, 1, device="cpu"))

    def ours():
        with mock.patch.object(Search, "run", lambda *a, **k: (run(*a, **k), found)[1]):
            return generate()

    return ours


@pytest.mark.simulator
@pytest.mark.parametrize("beams", [1, 5])
def test_a_token_with_timestamps_on_the_simulator(bench, beams):
    tokens, layers = bench.size((96, 4), (8, 1))  # a window of steady speech has about so many
    with simulator.without_values():
        works = {name: one_window(name, tokens, layers, beams) for name in ("fastformer", "stock")}
        search = "greedy" if beams == 1 else f"{beams} beams"
        case = f"whisper-tiny, batch 1, 96 new tokens with timestamps, {search}"
        record_costs(bench, "host time per generated token", case, works, tokens)
        ours, stock = map(simulator.trace, works.values())
    assert ours.count_of("replay") >= tokens - 1  # the first token comes with the prompt
    assert stock.names("launch")["aten::gelu"] == 2 + layers * (1 + tokens)
