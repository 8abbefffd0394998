"""The ways in which people fine-tune BERT-base, each beside stock doing the same.

Targets on the simulator, over stock's: LoRA takes 0.6 of the host time, 0.2 with graphs, and 0.5 of
the activation memory. sm_75 takes 0.7, and 0.3 with graphs. A GPU without our kernels takes no more
than stock. Compiled, the matmuls have at most 1.2 times the FLOPs of our eager step.
On an H100, a LoRA step is 3 times as fast as stock's.
"""

import json
import os
import statistics
from functools import partial

import pytest
import torch

import fastformer as ff
from tests import simulator
from tests.harness.processes import python

from . import steps
from .measuring import SIMULATED, in_turns

NAMES = ("fastformer, skip_padding", "stock", "fastformer, skip_padding, graphs")
RECIPES = {
    "plain": steps.fine_tuning,
    "LoRA on Q and V": partial(steps.fine_tuning, lora=["query", "value"]),
    "LoRA on all Linears": partial(steps.fine_tuning, lora="all-linear"),
    "triplets": steps.triplets,
    "gradient caching": steps.gradient_caching,
    "activation checkpointing": partial(steps.fine_tuning, checkpoints=True),
    "compiled": partial(steps.fine_tuning, compiler="inductor"),
}
T4, UNSERVED = {"SIMULATED_GPUS": "75"}, {"FASTFORMER_BACKEND": "reference"}
OTHER_GPUS = {  # the recipe, and the environment
    "sm_75, float16": ("plain", T4),
    "sm_75, float16, LoRA on Q and V": ("LoRA on Q and V", T4),
    "a GPU that our kernels do not serve": ("plain", UNSERVED),
    "such a GPU, LoRA on Q and V": ("LoRA on Q and V", UNSERVED),
}


def names_for(recipe):
    if os.environ.get("FASTFORMER_BACKEND") == "reference":  # where skipping costs the host extra
        return (*NAMES, "fastformer")
    return NAMES[:2] if recipe == "compiled" else NAMES


def repeated(step, count):
    return lambda: [step() for _ in range(count)]


def gflop(events):
    return sum(event.flops for event in events) / 1e9


def host_costs(recipe, count, layers, rounds):
    """On batches of 32 with SST-2's lengths."""
    works = {
        name: repeated(RECIPES[recipe](name, count, layers), count) for name in names_for(recipe)
    }
    in_turns(works, 3)  # compiles, captures, and fills the allocator's cache
    times = in_turns(works, rounds, simulator.host_seconds)
    costs = {}
    for name, work in works.items():
        events = simulator.trace(work)
        costs[name] = {
            "host_ms": 1000 * statistics.median(times[name]) / count,
            "launches": events.count_of("launch") / count,
        }
        if "graphs" not in name:  # the ops inside a replay are not traced
            costs[name]["matrix_gflop"] = gflop(events) / count
    return costs


def compiled_gflop(count, layers):
    """Inductor's kernels get no values here, so they would lose the mask. These ops keep it."""
    work = repeated(steps.fine_tuning(NAMES[0], count, layers, compiler="aot_eager"), count)
    work()
    return gflop(simulator.trace(work)) / count


def activation_mib(step, count):
    """The peak above what stays between steps, and above the gradients."""
    for _ in range(count):
        step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(count):
        step()
    return (torch.cuda.max_memory_allocated() - before - step.gradient_bytes) / 2**20


def costs_of(recipe, count, layers, rounds):
    with simulator.without_values():
        costs = host_costs(recipe, count, layers, rounds)
        for name in NAMES[:2]:  # a graph's pool is reserved, and so shows in test_graph_memory.py
            step = RECIPES[recipe](name, count, layers, corpus="wikitext")
            costs[name]["activation_mib"] = activation_mib(step, count)
        if recipe == "compiled":
            costs[NAMES[0]]["matrix_gflop"] = compiled_gflop(count, layers)
    return costs


@pytest.mark.simulator
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_on_the_simulator(bench, recipe):
    if recipe == "compiled" and bench.rehearsing:
        pytest.skip("tests/integration/test_compiled_packing.py rehearses the compiler")
    torch.compiler.reset()
    for name, figures in costs_of(recipe, *bench.size((8, 12, 15), (1, 1, 1))).items():
        bench.record("recipes", recipe, name, **figures)


@pytest.mark.simulator
@pytest.mark.parametrize("gpu", OTHER_GPUS)
def test_another_gpu_on_the_simulator(bench, gpu):
    """In a process of its own, since the simulated GPU is chosen at the start."""
    if ("sm_75" in gpu or "LoRA" in gpu) and bench.rehearsing:
        pytest.skip("tests/test_turing.py and the other cases rehearse it")
    (recipe, variables), sizes = OTHER_GPUS[gpu], bench.size((8, 12, 15), (1, 1, 1))
    code = f"import json, {__name__} as m; print(json.dumps(m.costs_of({recipe!r}, *{sizes})))"
    done = python("-m", "tests.simulator", "-c", code, **variables)
    for name, figures in json.loads(done.stdout.splitlines()[-1]).items():
        bench.record("recipes", gpu, name, **figures)


def instructions_per_score(dtype):
    """Of our attention with dropout, forward and backward, on sequences of 16 tokens."""
    simulator.check_kernels()
    qkv = [
        torch.randn(4, 2, 16, 64).to("cuda", getattr(torch, dtype)).requires_grad_()
        for _ in range(3)
    ]

    def step():
        with ff.backend("fused"):
            out = ff.functional.scaled_dot_product_attention(*qkv, dropout_p=0.1)
        out.backward(out.detach())

    return 32 * sum(event.instructions for event in simulator.trace(step)) / (4 * 2 * 16 * 16)


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_count_behind_the_rule_for_sm_75(bench, dtype):
    if bench.rehearsing:
        pytest.skip("tests/test_turing.py rehearses that GPU")
    code = f"import {__name__} as m; print(m.instructions_per_score({dtype!r}))"
    count = float(python("-m", "tests.simulator", "-c", code, SIMULATED_GPUS="75").stdout)
    bench.record(
        "attention on sm_75", f"head dimension 64, {dtype}", "fastformer", ptx_per_score=count
    )


@pytest.mark.gpu
@pytest.mark.parametrize("corpus", ["sst2", "wikitext"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_on_the_gpu(bench, recipe, corpus):
    if bench.size(False, (recipe, corpus) != ("plain", "sst2")):
        pytest.skip("the first case rehearses the timing, and the simulator's benchmark the recipe")
    torch.compiler.reset()
    count, layers, rounds = bench.size((16, 12, 5), (1, 1, 1))
    works = {}
    for name in names_for(recipe):
        all_batches = repeated(RECIPES[recipe](name, count, layers, corpus=corpus), count)
        works[name] = lambda work=all_batches: (work(), torch.cuda.synchronize())
    in_turns(works, bench.size(3, 1))
    for name, times in in_turns(works, rounds).items():
        row = {} if SIMULATED else {"wall_ms": 1000 * statistics.median(times) / count}
        bench.record("recipes", f"{recipe}, {corpus} lengths", name, **row)
