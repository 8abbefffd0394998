"""Frozen encoder-decoders on the CPU, beside CTranslate2 in the same run and precision.

Target: t5-small and whisper-tiny, greedy and with beams, at batch 1 and 8, are no slower than it.
"""

import os
from functools import cache
from pathlib import Path

import pytest
import transformers

from tests.integration.test_real_seq2seq import speak

from .search_peers import MODELS, RUNTIMES, WHISPER
from .test_seq2seq import multi30k, needs_multi30k
from .workers import Workers, case_name, group_name, in_batches, over_the_best_peer

pytestmark = [pytest.mark.cpu_only, needs_multi30k]


@pytest.fixture(scope="module")
def workers():
    with Workers(RUNTIMES) as running:
        yield running


@cache
def sources(repository):
    """For Whisper, recordings of two sentences each."""
    if repository != WHISPER:
        tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
        return [source for source, _ in multi30k(tokenizer, "test_2016_flickr", 16)]
    lines = Path(os.environ["MULTI30K_DATA"], "test_2016_flickr.en").read_text("utf-8").splitlines()
    audio = [speak(" ".join(pair)) for pair in in_batches(lines[:16], 2)]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(repository)
    return [*extractor(audio, sampling_rate=16000, return_tensors="np").input_features]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("name", MODELS)
def test_time_per_sequence(bench, workers, name, precision, threads):
    repository, int8 = MODELS[name], precision == "int8"
    rows, names = sources(repository), ["fastformer", "CTranslate2"]
    for beams, size in ((1, 1), (1, 8), (4, 1), (4, 8)):
        batches = in_batches(rows if size > 1 else rows[: len(rows) // 4], size)
        settings = (repository, int8, threads, batches)
        best = workers.race(names, bench.size(3, 1), *settings, beams=beams)
        if not int8:  # it is far behind, so one turn tells enough
            best |= workers.race(["transformers, float32"], 1, *settings, beams=beams)
        seconds = {runtime: time / len(texts) for runtime, (texts, time) in best.items()}
        shape = f"{'greedy' if beams == 1 else f'{beams} beams'}, batch {size}"
        for runtime, (texts, _) in best.items():
            # Equal lengths show that the runtimes did equal work.
            row = {"wall_ms": 1000 * seconds[runtime], "characters": sum(map(len, texts))}
            row |= (
                {"over_best_peer": over_the_best_peer(seconds)} if runtime == "fastformer" else {}
            )
            case = case_name(name, precision, threads, shape)
            bench.record(group_name("searching a sequence"), case, runtime, **row)
