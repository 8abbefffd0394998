"""Frozen encoders on the CPU, beside the export runtimes in the same run and precision.

Targets for our time over the best peer's, on one thread and on two, in float32 and in int8: 0.9 at
batch 1 and on the query, and 0.95 on the other shapes. The aim is 0.7.
No case is slower than stock.
"""

import pytest
import torch

from .serving_peers import RUNTIMES, Task, sentences_and_labels
from .test_bert import needs_sst2
from .workers import Workers, case_name, group_name, in_batches, over_the_best_peer

pytestmark = [pytest.mark.cpu_only, needs_sst2]
TASKS = {
    "MiniLM": Task("sentence-transformers/all-MiniLM-L6-v2", False),
    "DistilBERT": Task("distilbert/distilbert-base-uncased-finetuned-sst-2-english", True),
}


@pytest.fixture(scope="module")
def workers():
    with Workers(RUNTIMES) as running:
        yield running


def shapes(sentences):
    text = [token for sentence in sentences for token in sentence[1:-1]]

    def cut(count, length):
        """Rows of running text, each between the tokenizer's two marks."""
        first, *_, last = sentences[0]
        return [[first, *piece, last] for piece in in_batches(text, length - 2)[:count]]

    return {
        "batch 32, sorted": in_batches(sorted(sentences[:96], key=len), 32),
        "batch 1": in_batches(sentences[:24], 1),
        "a query of 8 tokens": in_batches(cut(32, 8), 1),
        "256 tokens": in_batches(cut(3, 256), 1),
        "batch 32, no padding": [cut(32, 32)],
    }


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("name", TASKS)
def test_time_per_sentence(bench, workers, name, precision, threads):
    task, int8 = TASKS[name], precision == "int8"
    names = [runtime for runtime in RUNTIMES if not (int8 and "float32" in runtime)]
    for shape, batches in shapes(sentences_and_labels(task)[0]).items():
        best = workers.race(names, bench.size(6, 1), task, int8, threads, batches)
        seconds = {runtime: time / len(rows) for runtime, (rows, time) in best.items()}
        for runtime, time in seconds.items():
            row = {"over_best_peer": over_the_best_peer(seconds)} if runtime == "fastformer" else {}
            case = case_name(name, precision, threads, shape)
            bench.record(
                group_name("serving a sentence"), case, runtime, wall_ms=1000 * time, **row
            )


@pytest.mark.parametrize("name", TASKS)
def test_accuracy_in_int8(bench, workers, name):
    task, (sentences, labels) = TASKS[name], sentences_and_labels(TASKS[name])
    order = sorted(range(len(labels)), key=lambda index: len(sentences[index]))
    batches, labels = in_batches([sentences[i] for i in order], 32), torch.tensor(labels)[order]
    results = {one: torch.tensor(workers.ask(one, task, True, 2, batches)[0]) for one in RUNTIMES}
    for runtime, out in results.items():
        cosines = torch.cosine_similarity(out, results["transformers, float32"])
        row = {"correct": int((out.argmax(1) == labels).sum())}
        row = row if task.classifies else {"least_cosine": f"{cosines.min():.4f}"}
        bench.record("accuracy in int8", f"{name}, 872 SST-2 sentences", runtime, **row)
