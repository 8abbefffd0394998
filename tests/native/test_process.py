"""The engine in a serving process: threads, forks, signals and memory."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastformer import native
from fastformer.engine.plan import RESIDUAL
from fastformer.native import extension
from tests.harness.processes import python, resident_mib

from .stacks import Stack, bert, starts_of

pytestmark = pytest.mark.offline
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture(params=["torch's threads", "its own threads"])
def three_threads(request, monkeypatch, set_threads):
    if request.param == "its own threads":
        monkeypatch.setattr(extension, "_openmp_entry", lambda: 0)
    set_threads(3)


def caller(stack):
    program = stack.program()
    return lambda x: program(x, stack.weights, native.Batch(starts_of([len(x)]))).residual


@pytest.mark.usefixtures("three_threads")
def test_several_callers_share_a_program():
    call, inputs = caller(bert()), [torch.randn(tokens, 40) for tokens in (3, 120, 30, 7) * 5]
    expected = [*map(call, inputs)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(call, inputs), expected))


@linux_only
@pytest.mark.usefixtures("three_threads")
def test_it_leaves_no_thread_of_its_own_behind():
    call, x = caller(bert()), torch.randn(20, 40)
    torch.ones(1 << 20).sin()  # torch starts its threads
    before = {*os.listdir("/proc/self/task")}
    call(x)
    # A thread that was joined may still be listed for a moment.
    for _ in range(100):
        if not (left := {*os.listdir("/proc/self/task")} - before):
            break
        threading.Event().wait(0.05)
    assert not left


@linux_only
def test_it_borrows_as_many_threads_as_torch_uses(set_threads):
    set_threads(3)
    threads = extension.threads()
    assert threads.size == 3 and bool(threads.openmp) == torch.backends.openmp.is_available()


FORK = """
import os, signal, torch
from tests.native.test_process import bert, caller
torch.set_num_threads(2)
call, x = caller(bert()), torch.randn(9, 40)
expected = call(x).tolist()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(call(x).tolist() != expected)
assert os.wait()[1] == 0 and call(x).tolist() == expected
"""


def test_a_forked_worker_runs_on_several_threads():
    assert python("-c", FORK).returncode == 0


@pytest.mark.usefixtures("three_threads")
def test_ctrl_c_stops_a_call_between_stages_while_other_threads_run():
    stack = Stack(64).self_attention(RESIDUAL, 1, 1, 64).add_norm()
    # Left alone, this call would take half a minute.
    program = native.Program(stack.ops * 2000, stack.matrices(), 64)
    x, batch = torch.randn(2000, 64), native.Batch(starts_of([2000]))
    calling, run = threading.Event(), program._executable._compiled.run
    finished = []

    def run_in_sight(call):
        calling.set()
        finished.extend(map(run, [call]))  # no Python runs between the return and the record

    def press_ctrl_c():
        calling.wait()
        threading.Event().wait(0.05)
        signal.raise_signal(signal.SIGINT)

    program._executable.run = run_in_sight
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press_ctrl_c).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            program(x, stack.weights, batch)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not finished
    assert caller(stack)(x[:5]).isfinite().all()


@linux_only
def test_scratch_memory_does_not_grow_with_the_shapes_seen(set_threads):
    # Its scratch is far larger than its input and output, which come from torch's allocator.
    stack = Stack(2).self_attention(RESIDUAL, 8, 8, 512).keep_branch()
    program, kept_mib, before = stack.program(), 16, resident_mib()
    for tokens in (*range(1, 300, 20), 2000):
        program(torch.randn(tokens, 2), stack.weights, native.Batch(starts_of([1] * tokens)))
    assert resident_mib() - before <= kept_mib + 4


@linux_only
def test_a_matrix_gives_its_memory_back():
    matrix = native.pack_one(native.Linear(torch.ones(4096, 2048)))
    held = resident_mib()
    del matrix
    assert held - resident_mib() >= 31


def test_without_the_extension_it_gives_the_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastformer._cpu", None)
    monkeypatch.setattr(extension, "_imported", extension._imported.__wrapped__)
    assert native.load_error() == "the native CPU engine was not built"
    with pytest.raises(RuntimeError, match="was not built"):
        bert().matrices()
