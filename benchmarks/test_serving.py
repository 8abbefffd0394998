"""`freeze` on the CPU, beside the export runtimes in the same run and precision.

Targets, on one thread and on two. Float32: ahead of both at batch 32, and within 15% of the better
one at batch 1. int8: ahead of ONNX Runtime at batch 32, and within 30% of CTranslate2. SST-2 loses
at most 4 of its 794 correct answers, and every embedding keeps a cosine of 0.99 to float32's.
"""

import os
import statistics
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import transformers

from . import lengths
from .measuring import in_turns
from .serving_peers import RUNTIMES, Task

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(
        "SST2_DATA" not in os.environ, reason="set SST2_DATA to the folder of sst2/"
    ),
]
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


@pytest.fixture(params=[1, 2], ids=["1 thread", "2 threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("name", TASKS)
def test_time_per_sentence(bench, name, precision, threads):
    task, int8 = TASKS[name], precision == "int8"
    names = [runtime for runtime in RUNTIMES if not (int8 and "float32" in runtime)]
    runs = {runtime: RUNTIMES[runtime](task, int8, threads) for runtime in names}
    some = sentences_and_labels(task)[0][:96]
    for batch, sentences, size in (
        ("batch 32", some, 32),
        ("batch 32, sorted", sorted(some, key=len), 32),
        ("batch 1", some[:24], 1),
    ):
        works = {
            runtime: partial(in_batches, run, sentences, size) for runtime, run in runs.items()
        }
        for runtime, times in in_turns(works, bench.size(4, 2)).items():
            milliseconds = 1000 * statistics.median(times[1:]) / len(sentences)
            case = f"{name}, {precision}, {threads} thread{'s' * (threads > 1)}, {batch}"
            bench.record("serving, per sentence", case, runtime, wall_ms=milliseconds)


@pytest.mark.parametrize("name", TASKS)
def test_accuracy_in_int8(bench, name):
    task, (sentences, labels) = TASKS[name], sentences_and_labels(TASKS[name])
    order = sorted(range(len(labels)), key=lambda index: len(sentences[index]))
    sentences, labels = [sentences[i] for i in order], torch.tensor(labels)[order]
    results = {
        runtime: in_batches(build(task, True, torch.get_num_threads()), sentences, 32)
        for runtime, build in RUNTIMES.items()
    }
    for runtime, out in results.items():
        cosines = torch.cosine_similarity(out, results["transformers, float32"])
        row = {"correct": int((out.argmax(1) == labels).sum())}
        row = row if task.classifies else {"least_cosine": f"{cosines.min():.4f}"}
        bench.record("accuracy in int8", f"{name}, 872 SST-2 sentences", runtime, **row)
