"""What only a GPU has: huge tensors, streams, devices, graphs, TF32 and compiled kernels."""

from functools import partial

import pytest
import torch

import fastformer as ff
from fastformer import functional
from fastformer.functional import scaled_dot_product_attention as sdpa
from fastformer.reference import attention as reference
from tests.harness.compare import (
    ACTIVATION,
    ATTENTION,
    EVERYTHING,
    NORM,
    check_op,
    differentiate,
    randn,
)
from tests.harness.kernels import fused
from tests.harness.launchers import triton_launches

pytestmark = pytest.mark.gpu


def require_memory(gib):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


ROW_OPS = {
    "norm": (lambda x: functional.dropout_add_layer_norm(x, None, None, None), NORM),
    "activation": (lambda x: functional.bias_activation_dropout(x, None, "gelu"), ACTIVATION),
    "attention": (lambda x: sdpa(*[x.view(-1, 1, 16, 64)] * 3).view(x.shape), ATTENTION),
}


@pytest.mark.huge
@pytest.mark.parametrize("name", ROW_OPS)
def test_over_two_billion_elements(name):
    """For attention this is also a batch of far more than 65,535."""
    require_memory(40)
    op, kernels = ROW_OPS[name]
    x = torch.randn(2**21 + 64, 1024, dtype=torch.bfloat16, device="cuda")

    def last_rows(x):
        y = op(x.requires_grad_())
        return y.detach()[-64:].clone(), torch.autograd.grad(y, x, x.detach())[0][-64:].clone()

    with fused(*kernels):
        torch.testing.assert_close(
            last_rows(x), last_rows(x.detach()[-64:].clone()), rtol=0, atol=0
        )
    del x
    torch.cuda.empty_cache()


@pytest.mark.huge
def test_over_four_billion_scores_with_dropout():
    rows = 2**16 + 256
    q = torch.zeros(1, 1, rows, 64, dtype=torch.half, device="cuda")
    with fused(ATTENTION[0]):
        out = sdpa(q, q, torch.randn_like(q), dropout_p=0.5)
    assert len(out[0, 0].unique(dim=0)) == rows  # a wrapped counter would repeat a row's mask


@pytest.mark.huge
def test_a_loss_over_two_billion_logits():
    hidden = torch.randn(1, 16, dtype=torch.bfloat16, device="cuda").expand(2**16 + 2**13, 16)
    weight, target = randn(2**15, 16, dtype=torch.bfloat16), torch.zeros(len(hidden)).long()
    with fused("cross_entropy_rows"):
        losses = functional.linear_cross_entropy(hidden, weight, target, reduction="none")
    assert losses.min() == losses.max() > 0


def small_layer(dropout=0.0):
    layer = ff.nn.TransformerEncoderLayer(64, 2, 128, dropout, batch_first=True, device="cuda")
    return layer, torch.randn(2, 40, 64, device="cuda")


def test_kernels_run_on_the_current_stream():
    layer, x = small_layer()
    with fused(*EVERYTHING):
        expected = differentiate(layer, {"src": x})
        late, stream = torch.zeros_like(x), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the zeros
            actual = differentiate(layer, {"src": late.copy_(x)})
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu_than_the_current_one():
    layer, x = small_layer()
    with fused(*EVERYTHING):
        expected = differentiate(layer, {"src": x})
        actual = differentiate(layer.to("cuda:1"), {"src": x.to("cuda:1")})
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(actual, expected, check_device=False)


def test_each_graph_replay_draws_new_masks():
    layer, x = small_layer(dropout=0.3)
    graph = torch.cuda.CUDAGraph()
    with fused(ATTENTION[0], NORM[0], ACTIVATION[0]), torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph):
            out = layer(x)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


def test_a_layer_never_waits_for_the_gpu():
    layer, x = small_layer(dropout=0.1)
    mask, padding = torch.randn(40, 40, device="cuda"), x[..., 0] > 0
    with fused(*EVERYTHING):
        layer(x, mask, padding).sum().backward()
        torch.cuda.set_sync_debug_mode("error")
        try:
            layer(x, mask, padding).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_float32_follows_torchs_matmul_precision():
    inputs = {name: randn(1, 2, 100, 64) for name in "qkv"}
    exact = check_op(lambda q, k, v: sdpa(q, k, v), reference.explicit, inputs, ATTENTION)
    torch.set_float32_matmul_precision("high")
    try:
        assert not torch.equal(sdpa(*inputs.values()), exact["output 0"])
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("length", [512, 2048])
def test_the_benchmarks_shapes(dim, length):
    inputs = {name: randn(2, 4, length, dim, dtype=torch.bfloat16) for name in "qkv"}
    padding = torch.arange(length, device="cuda") >= torch.tensor([[length], [300]], device="cuda")
    explicit = partial(reference.explicit, padding=padding)
    check_op(lambda q, k, v: sdpa(q, k, v, key_padding_mask=padding), explicit, inputs, ATTENTION)


def test_the_launch_cache_picks_tritons_binary():
    """Whatever was launched before."""
    from fastformer.kernels import launching

    buffer = randn(8, 64)
    views = [buffer[:, :32], buffer[:, 1:33], buffer[:, ::2], buffer[:1, :32]]

    def binaries(forget):
        with triton_launches() as kernels, ff.backend("fused"):
            for x in [*views, buffer.half()[:, :32]] * 2:
                forget()
                functional.dropout_add_layer_norm(x, None, None, None)
        return [kernel.hash for kernel in kernels]

    expected = binaries(launching._compiled.clear)
    assert binaries(lambda: None) == expected and len({*expected}) == 4


def test_auto_takes_the_kernels():
    layer, x = small_layer()
    assert {step.path for step in ff.explain(layer, x)} == {"triton", "cuda"}


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_delivery_fills_its_target_and_nothing_else(dtype):
    from fastformer.kernels.delivery import deliver

    source, targets = randn(4096 + 48, dtype=dtype), torch.zeros(3, 4096 + 48).to("cuda", dtype)
    addresses = torch.tensor([row.data_ptr() for row in targets], device="cuda")
    with fused("copy_to_address"):
        deliver(addresses, 1, source)
    assert torch.equal(targets[1], source) and not targets[::2].any()
