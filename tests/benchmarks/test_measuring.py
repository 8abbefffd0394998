"""A step's time is parted into the host's and the GPU's only where the two can be told apart."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks import measuring, report


class Timeline:
    """A host that queues work and a GPU that follows, each with its clock in seconds."""

    def __init__(self):
        self.host = self.gpu = 0.0  # the GPU's says when its queue will be empty

    def queue(self, seconds):
        self.gpu = max(self.gpu, self.host) + seconds

    def wait(self):
        self.host = max(self.gpu, self.host)

    def launch(self, host_ms, gpu_ms):
        self.host += host_ms / 1000
        self.queue(gpu_ms / 1000)

    def event(self, enable_timing):
        event = SimpleNamespace()
        event.record = lambda: setattr(event, "time", max(self.gpu, self.host))
        event.query = lambda: event.time <= self.host
        event.elapsed_time = lambda end: 1000 * (end.time - event.time)
        return event


@pytest.fixture
def timeline(monkeypatch):
    """The simulator runs work at once, so it cannot stand in for a queue."""
    timeline = Timeline()
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=lambda: timeline.host))
    monkeypatch.setattr(measuring, "wait", timeline.wait)
    monkeypatch.setattr(measuring, "spin_gpu", timeline.queue)
    monkeypatch.setattr(measuring, "HEAD_STARTS", (1, 3))
    monkeypatch.setattr(torch.cuda, "Event", timeline.event)
    return timeline


@pytest.mark.parametrize("host_ms, gpu_ms", [(1, 5), (5, 1)])
def test_neither_time_holds_the_other(timeline, host_ms, gpu_ms):
    times = measuring.split(lambda: timeline.launch(host_ms, gpu_ms), 3)
    assert times == pytest.approx((host_ms, gpu_ms))


def test_a_step_that_waits_for_the_device_is_not_parted(timeline):
    def step():
        timeline.launch(1, 2)
        timeline.wait()
        timeline.launch(1, 2)

    assert measuring.split(step, 3) is None


def test_a_pause_of_the_host_is_not_taken_for_a_wait(timeline):
    host_ms = iter([1, 50, 1])  # for the first estimate, the round, and its repeat
    assert measuring.split(lambda: timeline.launch(next(host_ms), 2), 1) == pytest.approx((1, 2))


@pytest.mark.huge
def test_a_real_gpu_tells_the_two_kinds_apart():
    x = torch.ones(2**20, device="cuda")
    x.sum().item()
    assert measuring.split(x.sum, 5).gpu_ms > 0
    assert measuring.split(lambda: x.sum().item(), 5) is None


def test_the_report_compares_a_cases_rows_on_one_clock():
    rows = {
        "ours": {"wall_ms": 3.0, "gpu_ms": 1.0, "share_of_copy_rate": 0.5},
        "absent": {"unsupported": "it has no dropout"},
    }
    assert report.milliseconds(rows) == {"ours": 1.0}
    rows["waiting"] = {"wall_ms": 4.0, "waits_for_the_gpu": True, "share_of_copy_rate": 0.1}
    assert report.milliseconds(rows) == {"ours": 3.0, "waiting": 4.0}
