"""The harness counts the same launches on a real GPU as the simulator's trace shows."""

import pytest
import torch

import fastformer as ff
from fastformer.diagnostics import selfcheck
from tests.harness import kernels
from tests.harness.compare import EVERYTHING, LOSS
from tests.harness.device import DEVICE

pytestmark = pytest.mark.simulator


def both_counts(work):
    with kernels.launches_in_the_trace() as traced, kernels.launches_at_the_launchers() as called:
        work()
    return traced, called


def test_for_every_kernel():
    with ff.backend("fused"):
        traced, called = both_counts(lambda: [*selfcheck.check_ops(DEVICE, [torch.bfloat16])])
    assert traced == called and {*EVERYTHING, *LOSS, *kernels.EXTENSION} <= {*traced}


def test_for_a_capture_and_its_replay():
    x, graph = torch.ones(2, 8, device=DEVICE), torch.cuda.CUDAGraph()

    def work():
        ff.functional.bias_activation_dropout(x, None, "relu")
        with torch.cuda.graph(graph):
            ff.functional.bias_activation_dropout(x, None, "relu")
        graph.replay()

    assert both_counts(work) == ({"bias_activation_forward": 2},) * 2
