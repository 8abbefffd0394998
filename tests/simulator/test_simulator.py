"""Kernels that are known to be right give torch's results, and the trace says what they did."""

import time

import pytest
import torch
import torch.nn.functional as F

from tests import simulator

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.simulator


@triton.jit
def product(A, B, C, K, a_strides, b_strides, M: tl.constexpr, STEP: tl.constexpr):
    side, steps = tl.arange(0, M), tl.arange(0, STEP)
    total = tl.zeros((M, M), tl.float32)
    for start in range(0, K, STEP):
        inner = start + steps
        a = tl.load(A + side[:, None] * a_strides[0] + inner[None, :] * a_strides[1])
        b = tl.load(B + inner[:, None] * b_strides[0] + side[None, :] * b_strides[1])
        total = tl.dot(a, b, total)
    tl.store(C + side[:, None] * M + side[None, :], total)


@triton.jit
def shifted_copy(From, To, shift, N: tl.constexpr):
    tl.store(To + tl.arange(0, N), tl.load(From + shift + tl.arange(0, N)))


@pytest.mark.parametrize("step", [16, 32, 64])  # one swizzle mode each
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("warps", [2, 4])  # mma.sync, and on sm_90 wgmma
def test_a_plain_matrix_product(step, transposed, warps):
    a, b = torch.randint(-4, 5, (2, 128, 128)).bfloat16().cuda()
    a, b = (a.T[:64], b.T[:, :64]) if transposed else (a[:64], b[:, :64])
    c = torch.empty(64, 64, device="cuda")
    events = simulator.trace(
        lambda: product[(1,)](a, b, c, 128, a.stride(), b.stride(), 64, step, num_warps=warps)
    )
    assert torch.equal(c.cpu(), a.cpu().float() @ b.cpu().float())
    assert [(event.name, event.flops) for event in events] == [("product", 2 * 64 * 64 * 128)]


def test_a_cpu_tensor_is_refused():
    with pytest.raises(ValueError, match="cpu tensor"):
        shifted_copy[(1,)](torch.zeros(32), torch.zeros(32, device="cuda"), 0, 32)


def test_a_graph_computes_at_each_replay_and_not_at_the_capture():
    x, y = torch.ones(32, device="cuda"), torch.zeros(32, device="cuda")
    shifted_copy[(1,)](y, y, 0, 32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), simulator.tracing() as events:
        shifted_copy[(1,)](x * 2, y, 0, 32)
    assert not y.any() and events.count_of("launch") == 0 and events.count_of("capture") == 2
    x.fill_(3)
    assert simulator.trace(graph.replay).count_of("node") == 2
    assert y.eq(6).all()


def test_a_wait_is_counted():
    x = torch.ones(4, device="cuda")
    assert simulator.trace(lambda: x + 1).count_of("wait") == 0
    assert simulator.trace(lambda: x.sum().item()).count_of("wait") == 1


def test_traces_nest():
    x = torch.ones(4, device="cuda")
    with simulator.tracing() as outer:
        x.neg()
        inner = simulator.trace(x.exp)
        x.sin()
    assert inner.names("launch") == {"aten::exp": 1}
    assert [*outer.names("launch")] == ["aten::neg", "aten::exp", "aten::sin"]


def test_without_values_work_is_counted_and_only_integers_are_computed():
    x, y = torch.ones(32, device="cuda"), torch.zeros(32, device="cuda")
    ids = torch.arange(4, device="cuda")

    def work():
        shifted_copy[(1,)](x, y, 0, 32)
        y.add_(1)
        ids.add_(1)

    with simulator.without_values():
        skipped = simulator.trace(work)
    assert not y.any() and ids.tolist() == [1, 2, 3, 4]
    assert simulator.trace(work).names("launch") == skipped.names("launch")
    assert y.eq(2).all()


def test_without_values_sdpa_takes_a_fused_back_end():
    q = torch.ones(1, 2, 16, 64, dtype=torch.half, device="cuda")

    def ops():
        events = simulator.trace(lambda: F.scaled_dot_product_attention(q, q, q))
        return " ".join(events.names("launch"))

    with simulator.without_values():
        assert "flash_attention" in ops()
    assert "bmm" in ops()


def test_host_time_leaves_out_the_devices_work():
    x = torch.ones(1536, 1536, device="cuda")
    x @ x
    start = time.process_time()
    host = simulator.host_seconds(lambda: x @ x)
    assert 0 < host < (time.process_time() - start) / 2


def test_there_are_two_devices():
    x = torch.arange(4.0, device="cuda:1")
    assert torch.cuda.device_count() == 2 and (x + 1).to("cuda:0").tolist() == [1, 2, 3, 4]
