"""Each benchmark is one implementation on one case, and `bench` measures and records it."""

import contextlib
from pathlib import Path

import pytest
import torch

import fastformer as ff
from tests import simulator

from . import measuring
from .measuring import ON_GPU, REAL_GPU, SIMULATED
from .results import FOLDER, Results


def pytest_addoption(parser):
    add = parser.addoption
    add("--rehearse", action="store_true", help="tiny sizes, to test the benchmarks themselves")
    add("--warm", action="store_true", help="run each step once, to fill the compilers' caches")
    add("--results", type=Path, help="the folder for the results")


def pytest_configure(config):
    config.addinivalue_line("markers", "any_device: has a meaning without a GPU too")
    config.addinivalue_line("markers", "cpu_only: measures the CPU fallback")
    if SIMULATED:
        simulator.attach()
        # The simulator computes masks with the CPU's ops. A second thread would go on spinning
        # after each, and that would count as the host's time.
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    rehearsing = item.config.getoption("--rehearse")
    marks = {mark.name for mark in item.iter_markers()}
    if "simulator" in marks:
        if not SIMULATED:
            pytest.skip("needs the simulated GPU")
    elif "cpu_only" in marks:
        if ON_GPU:
            pytest.skip("is for a machine without a GPU")
    elif SIMULATED and not rehearsing:
        pytest.skip("takes times, which the simulator does not model")
    elif not ON_GPU and "any_device" not in marks:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def results(pytestconfig, tmp_path_factory):
    folder = pytestconfig.getoption("--results")
    scratch = pytestconfig.getoption("--rehearse") or pytestconfig.getoption("--warm")
    return Results(folder or (tmp_path_factory.mktemp("results") if scratch else FOLDER))


class Bench:
    def __init__(self, request, results, config):
        self.request, self.results = request, results
        self.rehearsing, self.warming = config.getoption("--rehearse"), config.getoption("--warm")

    def size(self, real, tiny):
        return tiny if self.rehearsing else real

    def compile(self, function, **options):
        torch.compiler.reset()
        # Past its limit, which is 8 by default, the compiler runs new shapes eagerly.
        torch._dynamo.config.recompile_limit = 64
        return function if self.rehearsing and not REAL_GPU else torch.compile(function, **options)

    def record(self, group, case, implementation, **row):
        self.results.add(group, case, implementation, row)

    def wall_ms(self, title, step, rounds):
        if SIMULATED:  # pytest-benchmark would print the time
            return measuring.host_ms(step, rounds)
        benchmark = self.request.getfixturevalue("benchmark")
        benchmark.group = title
        benchmark.pedantic(lambda: (step(), measuring.wait()), rounds=rounds)
        return 1000 * benchmark.stats.stats.median

    def __call__(
        self,
        group,
        case,
        implementation,
        build,
        *,
        rounds=20,
        warmup=3,
        per=1,
        flops=0,
        moved=0,
        memory=True,
        found=(),
    ):
        """`build()` returns the step. It does `per` batches, and `flops` or `moved` bytes of work.

        `found` holds further figures to record, and is read once the step has run.
        """
        if self.rehearsing or self.warming:
            rounds, warmup = 1, 1
        ours = implementation.startswith("fastformer")
        # A peer may lack the case or the device. Any other error is a fault of the benchmark.
        lacking = () if ours else (ImportError, NotImplementedError, RuntimeError)
        forced = ours and ON_GPU and "reference" not in implementation
        with ff.backend("fused") if forced else contextlib.nullcontext():
            try:
                step = build()
                for _ in range(warmup):
                    step()
            except lacking as error:
                reason = f"{type(error).__name__}: {error}".splitlines()[0][:120]
                self.record(group, case, implementation, unsupported=reason)
                pytest.skip(reason)
            if self.warming:
                return
            row = {"wall_ms": self.wall_ms(f"{group}: {case}", step, rounds) / per}
            # Several batches have more launches than the driver queues, so their times stay joined.
            if ON_GPU and per == 1:
                times = measuring.split(step, rounds)
                row |= times._asdict() if times else {"waits_for_the_gpu": True}
            # A graph's pool is invisible to the allocator's peak.
            if (
                memory
                and "graphed" not in implementation
                and "reduce-overhead" not in implementation
            ):
                row["peak_mib"] = measuring.peak_mib(step)
        busy = row.get("gpu_ms", row["wall_ms"])
        if flops:
            row["share_of_matrix_rate"] = flops / busy / measuring.matrix_flops_per_ms()
        if moved:
            row["share_of_copy_rate"] = moved / busy / measuring.copy_bytes_per_ms()
        if SIMULATED:  # a rehearsal takes the times only to try the code that takes them
            row = {name: value for name, value in row.items() if name == "peak_mib"}
        self.record(group, case, implementation, **row, **dict(found))


@pytest.fixture
def bench(request, results, pytestconfig):
    torch.manual_seed(0)
    yield Bench(request, results, pytestconfig)
    if ON_GPU:
        torch.cuda.empty_cache()
