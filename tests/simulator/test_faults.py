"""Each of the simulator's checks catches a planted fault, and passes the same kernel without it."""

import ctypes

import pytest
import torch

from tests.harness.processes import python

from .control import driver
from .environment import STRICT

pytestmark = pytest.mark.simulator

# PTX, since Triton would put in the barriers that a fault leaves out.
KERNEL = """PTX
.version 8.0
.target sm_80
.address_size 64
.visible .entry planted(.param .u64 pointer) {
    .reg .b32 %thread, %block, %slot, %value;
    .reg .b64 %base, %own;
    .shared .align 4 .b8 slots[256];
    ld.param.u64 %base, [pointer];
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.wide.u32 %own, %block, 4, %base;
    BODY
    ret;
}
"""


def launch(body, blocks=1, threads=1):
    """Returns the two integers that the kernel's pointer leads to."""
    cuda, out = driver(), torch.zeros(2, dtype=torch.int32, device="cuda")
    module, function, message = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_char_p()
    parameters = ctypes.byref(ctypes.pointer(ctypes.c_uint64(out.data_ptr())))
    error = (
        cuda.cuModuleLoadData(ctypes.byref(module), KERNEL.replace("BODY", body).encode())
        or cuda.cuModuleGetFunction(ctypes.byref(function), module, b"planted")
        or cuda.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, None, parameters, None)
    )
    if error:
        cuda.cuGetErrorString(error, ctypes.byref(message))
        raise RuntimeError(message.value.decode())
    return out.tolist()


@pytest.fixture
def strict(monkeypatch):
    """Races and the order are read at each launch."""
    for name in ("SIMULATED_GPU_RACES", "SIMULATED_GPU_ORDER"):
        monkeypatch.setenv(name, STRICT[name])


@pytest.mark.parametrize(
    "body",
    [
        "st.global.u32 [%base], %block;",
        "st.global.u32 [%base], 7;",
        "st.global.u32 [%own], 7; st.global.u8 [%base+7], 1;",
    ],
    ids=["other values", "the same value", "one byte"],
)
def test_two_blocks_storing_to_one_address(body):
    with pytest.raises(RuntimeError, match="two blocks store to one global address"):
        launch(body, blocks=2)


def test_blocks_may_store_side_by_side_and_share_an_atomic():
    assert launch("st.global.u32 [%own], 7; st.global.u32 [%own], %block;", 2) == [0, 1]
    assert launch("atom.global.add.u32 %value, [%base], 1;", 2) == [2, 0]


SWAP_BETWEEN_WARPS = """
    mov.u32 %slot, slots;
    mad.lo.u32 %value, %thread, 4, %slot;
    st.shared.u32 [%value], %thread;
    BARRIER
    ld.shared.u32 %value, [%slot+252];
    st.global.u32 [%base], %value;
"""


def test_a_missing_barrier(strict):
    assert launch(SWAP_BETWEEN_WARPS.replace("BARRIER", "bar.sync 0;"), threads=64) == [63, 0]
    with pytest.raises(RuntimeError, match="shared-memory race"):
        launch(SWAP_BETWEEN_WARPS.replace("BARRIER", ""), threads=64)


def test_a_dependence_on_the_order_of_blocks(strict, monkeypatch):
    body = "atom.global.exch.b32 %value, [%base], %block;"
    assert launch(body, blocks=3) == [0, 0]
    monkeypatch.delenv("SIMULATED_GPU_ORDER")
    assert launch(body, blocks=3) == [2, 0]


@pytest.mark.parametrize(
    "offset, message", [(2**30, "out of bounds"), (2, "misaligned")], ids=["far", "misaligned"]
)
def test_a_stray_read(offset, message):
    with pytest.raises(RuntimeError, match=message):
        launch(f"mad.wide.u32 %own, {offset}, {offset}, %base; ld.global.u64 %own, [%own];")


ONE_PAST_THE_END = """
from tests.simulator.test_faults import launch
print(launch("st.global.u32 [%base+4], 7;"))
launch("st.global.u32 [%base+8], 7;")
"""


def test_exact_bounds_catch_a_store_one_past_the_end():
    done = python("-m", "tests.simulator", "--strict", "-c", ONE_PAST_THE_END, ok=False)
    assert done.stdout == "[0, 7]\n" and "is out of bounds" in done.stderr


def test_a_graph_whose_kernel_has_been_unloaded():
    cuda, graph = driver(), torch.cuda.CUDAGraph()
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    parameters = ctypes.byref(ctypes.pointer(ctypes.c_uint64(0)))
    cuda.cuModuleLoadData(ctypes.byref(module), KERNEL.replace("BODY", "").encode())
    cuda.cuModuleGetFunction(ctypes.byref(function), module, b"planted")
    with torch.cuda.graph(graph):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert not cuda.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters, None)
    graph.replay()
    cuda.cuModuleUnload(module)
    with pytest.raises(RuntimeError, match="after its module's unloading"):
        graph.replay()


def test_a_replay_draws_what_an_eager_call_would():
    x, graph = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph()

    def draw():
        return torch.nn.functional.dropout(x, 0.5), torch.rand_like(x)

    with torch.cuda.graph(graph):
        replayed = draw()
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert all(map(torch.equal, replayed, draw()))
