"""The kernels that are bound by memory, forward plus backward.

Targets: on an H100, the norm and the activation reach 85% of the copy bandwidth at 32,768 rows. On
any device, the loss takes a fifth of eager's memory at 16,384 tokens and 30,522 words.
"""

import pytest
import torch
import torch.nn.functional as F

from fastformer import functional
from fastformer.diagnostics.clock import forward_backward

from .measuring import DEVICE, ON_GPU


def leaves(*shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("name", ["fastformer", "eager", "torch.compile", "Liger"])
@pytest.mark.parametrize("rows, width", [(32768, 768), (32768, 1024), (32768, 4096), (512, 768)])
def test_add_norm(bench, name, rows, width):
    case, rows = f"{rows} rows of {width}", bench.size(rows, 4)
    inputs = leaves(*[(rows, width)] * 2, *[(width,)] * 3)

    def ours(x, residual, weight, bias, x_bias):
        return functional.dropout_add_layer_norm(
            x, residual, weight, bias, dropout_p=0.1, x_bias=x_bias
        )

    def eager(x, residual, weight, bias, x_bias):
        return F.layer_norm(residual + F.dropout(x + x_bias, 0.1), (width,), weight, bias)

    def liger(x, residual, weight, bias, x_bias):
        from liger_kernel.transformers.functional import liger_layer_norm

        return liger_layer_norm(residual + F.dropout(x + x_bias, 0.1), weight, bias, 1e-5)

    def build():
        function = {"fastformer": ours, "Liger": liger}.get(name, eager)
        function = bench.compile(function) if name == "torch.compile" else function
        return forward_backward(lambda: function(*inputs), inputs)

    # Forward reads two tensors and writes two, and so does backward.
    bench("add + LayerNorm", case, name, build, moved=8 * inputs[0].nbytes)


@pytest.mark.parametrize("name", ["fastformer", "eager", "torch.compile"])
@pytest.mark.parametrize("rows, activation", [(32768, "gelu"), (32768, "relu"), (512, "gelu")])
def test_activation(bench, name, rows, activation):
    inputs = leaves((bench.size(rows, 4), 3072), (3072,))

    def ours(x, bias):
        return functional.bias_activation_dropout(x, bias, activation, dropout_p=0.1)

    def eager(x, bias):
        return F.dropout(getattr(F, activation)(x + bias), 0.1)

    def build():
        function = (
            bench.compile(eager)
            if name == "torch.compile"
            else ours
            if name == "fastformer"
            else eager
        )
        return forward_backward(lambda: function(*inputs), inputs)

    case = f"{rows} rows of 3072, {activation}"
    bench("bias + activation", case, name, build, moved=5 * inputs[0].nbytes)


@pytest.mark.any_device
@pytest.mark.parametrize(
    "name", ["fastformer", "eager", "F.linear_cross_entropy", "torch.compile", "Liger"]
)
def test_loss(bench, name):
    tokens, words, width = bench.size((16384, 30522, 768), (8, 50, 16))
    # Most CPUs emulate bf16 products.
    inputs = leaves(
        (tokens, width), (words, width), dtype=torch.bfloat16 if ON_GPU else torch.float32
    )
    inputs[1].data *= 0.02
    target = torch.randint(words, (tokens,), device=DEVICE)

    def eager(hidden, weight, target):
        return F.cross_entropy(F.linear(hidden, weight), target)

    def chunked(hidden, weight, target):
        if not hasattr(F, "linear_cross_entropy"):
            raise NotImplementedError("this torch does not have it")
        return F.linear_cross_entropy(
            hidden, weight, target, options=torch.nn.LinearCrossEntropyOptions()
        )

    def liger(hidden, weight, target):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        return LigerFusedLinearCrossEntropyLoss()(weight, hidden, target)

    if name == "torch.compile" and not ON_GPU:
        pytest.skip("measured on a GPU only")
    peers = {
        "fastformer": functional.linear_cross_entropy,
        "F.linear_cross_entropy": chunked,
        "Liger": liger,
    }

    def build():
        function = bench.compile(eager) if name == "torch.compile" else peers.get(name, eager)
        if name == "Liger":
            pytest.importorskip("liger_kernel")
        return lambda: torch.autograd.grad(function(*inputs, target), inputs)

    repeats = {"rounds": 10} if ON_GPU else {"rounds": 1, "warmup": 0}
    case = f"16384 tokens, 30522 words, {str(inputs[0].dtype)[6:]}"
    bench("linear + cross entropy", case, name, build, **repeats)


@pytest.mark.parametrize("name", ["fastformer", "reference"])
@pytest.mark.parametrize("kernel", ["cached attention", "beam top-k"])
def test_decoding(bench, name, kernel):
    from fastformer.ops import decoding as ops
    from fastformer.reference import decoding as reference

    sentences, words = bench.size((64, 32000), (1, 50))
    module, rows = ops if name == "fastformer" else reference, 4 * sentences
    qkv, cache, logits = (
        x.detach() for x in leaves((rows, 1536), (rows, 32, 2, 8, 64), (rows, words))
    )
    origins = torch.randint(rows, (rows, 32), dtype=torch.int32, device=DEVICE)
    step, scores = torch.tensor([31], device=DEVICE), torch.randn(sentences, 4, device=DEVICE)
    if kernel == "cached attention":
        call, moved = lambda: module.cached_attention(qkv, cache, origins, step), cache.nbytes
    else:
        call, moved = lambda: module.beam_topk(logits, scores, 8, [0, 1]), logits.nbytes
    bench("decoding", f"{kernel}, 64 sentences, beam 4", name, lambda: call, moved=moved)
