"""`freeze` on the CPU, beside the export runtimes in the same run and precision.

Targets, on one thread and on two. Float32: ahead of both at batch 32, and within 15% of the better
one at batch 1. int8: ahead of ONNX Runtime at batch 32, and within 30% of CTranslate2. SST-2 loses
at most 4 of its 794 correct answers, and every embedding keeps a cosine of 0.99 to float32's.
t5-small with 4 beams, in float32: within 15% of CTranslate2.
"""

import multiprocessing
import os
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from pathlib import Path

import pytest
import torch
import transformers

from . import lengths
from .measuring import in_turns
from .serving_peers import RUNTIMES, Task, translator
from .test_bert import needs_sst2
from .test_seq2seq import T5, multi30k, needs_multi30k

pytestmark = pytest.mark.cpu_only
TASKS = {
    "MiniLM": Task("sentence-transformers/all-MiniLM-L6-v2", False),
    "DistilBERT": Task("distilbert/distilbert-base-uncased-finetuned-sst-2-english", True),
}


@cache
def sentences_and_labels(task):
    texts, labels = lengths.read_sst2(Path(os.environ["SST2_DATA"]))
    return transformers.AutoTokenizer.from_pretrained(task.repository)(texts).input_ids, labels


def in_batches(run, sentences, size):
    return torch.cat([run(sentences[i : i + size]) for i in range(0, len(sentences), size)])


@lru_cache(1)
def _built(runtime, task, int8, threads):
    torch.set_num_threads(threads if runtime.startswith(("fastformer", "transformers")) else 1)
    return RUNTIMES[runtime](task, int8, threads) if task else translator(runtime, threads)


def _timed(settings, sentences, size):
    run, start = _built(*settings), time.perf_counter()
    return in_batches(run, sentences, size).numpy(), time.perf_counter() - start


@pytest.fixture(scope="module")
def ask():
    """Each runtime has a process of its own. In one, their pools of threads slow each other."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in RUNTIMES}

        def ask(runtime, task, int8, threads, sentences, size):
            time.sleep(0.05)  # for the last one's threads to stop spinning
            settings = (runtime, task, int8, threads)
            return workers[runtime].submit(_timed, settings, sentences, size).result()

        yield ask


@needs_sst2
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("name", TASKS)
def test_time_per_sentence(bench, ask, name, precision, threads):
    task, int8 = TASKS[name], precision == "int8"
    names = [runtime for runtime in RUNTIMES if not (int8 and "float32" in runtime)]
    some = sentences_and_labels(task)[0][:96]
    for batch, sentences, size in (
        ("batch 32", some, 32),
        ("batch 32, sorted", sorted(some, key=len), 32),
        ("batch 1", some[:24], 1),
    ):
        works = {one: partial(ask, one, task, int8, threads, sentences, size) for one in names}
        for runtime, times in in_turns(works, bench.size(8, 1), lambda work: work()[1]).items():
            milliseconds = 1000 * min(times) / len(sentences)
            case = f"{name}, {precision}, {threads} thread{'s' * (threads > 1)}, {batch}"
            bench.record("serving, per sentence", case, runtime, wall_ms=milliseconds)


@needs_sst2
@pytest.mark.parametrize("name", TASKS)
def test_accuracy_in_int8(bench, ask, name):
    task, (sentences, labels) = TASKS[name], sentences_and_labels(TASKS[name])
    order = sorted(range(len(labels)), key=lambda index: len(sentences[index]))
    sentences, labels = [sentences[i] for i in order], torch.tensor(labels)[order]
    results = {one: torch.tensor(ask(one, task, True, 2, sentences, 32)[0]) for one in RUNTIMES}
    for runtime, out in results.items():
        cosines = torch.cosine_similarity(out, results["transformers, float32"])
        row = {"correct": int((out.argmax(1) == labels).sum())}
        row = row if task.classifies else {"least_cosine": f"{cosines.min():.4f}"}
        bench.record("accuracy in int8", f"{name}, 872 SST-2 sentences", runtime, **row)


@needs_multi30k
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("size, count", [(8, 16), (1, 4)])
def test_t5_per_sentence(bench, ask, size, count, threads):
    pairs = multi30k(transformers.AutoTokenizer.from_pretrained(T5), "test_2016_flickr", count)
    sources, names = [source for source, _ in pairs], [one for one in RUNTIMES if "ONNX" not in one]
    works = {one: partial(ask, one, None, False, threads, sources, size) for one in names}
    case = f"t5-small, beam 4, {threads} thread{'s' * (threads > 1)}, batch {size}"
    for runtime, turns in in_turns(works, bench.size(5, 1), lambda work: work()).items():
        sums, seconds = zip(*turns)
        row = {
            "wall_ms": 1000 * min(seconds) / count,
            "translations_crc": f"{zlib.crc32(sums[0]):08x}",
        }
        bench.record("serving, per sentence", case, runtime, **row)
