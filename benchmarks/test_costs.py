"""What can be counted without a GPU: launches, saved bytes, host time, FLOPs and graphs."""

import gc
import statistics
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import fastformer as ff
from fastformer.graphs.buckets import bucket
from fastformer.kernels import extension
from fastformer.memory import saved_bytes
from tests.harness.offline_compile import compile_only

from . import lengths
from .measuring import ON_GPU, forward_backward, host_ms
from .test_layer import layer_step

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(ON_GPU, reason="they stub the GPU out")]
aten = torch.ops.aten


@contextmanager
def stubbed_launches():
    """The whole host path runs, Triton's dispatch included, and no kernel does."""
    calls = []
    stub = SimpleNamespace(
        bias_activation_chunks=lambda rows: 1,
        bias_activation_forward=lambda *args: calls.append(1),
        bias_activation_backward=lambda *args: calls.extend([1] * (1 + bool(args[-1]))),
    )
    with (
        compile_only(90) as kernels,
        mock.patch.object(extension, "host_build", stub),
        ff.backend("fused"),
    ):
        yield lambda: len(kernels) + len(calls), kernels


@contextmanager
def torch_as_on_a_gpu():
    """There attention and dropout are one kernel each, and dropout keeps a byte per element."""

    def attention(q, k, v, mask, *args):
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)[0]

    def dropout(x, p, *args):
        return torch.native_dropout(x, p, True)[0]

    with mock.patch.multiple(F, scaled_dot_product_attention=attention, dropout=dropout):
        yield lambda: 0, []


def inside_the_ops():
    """Keeps our ops on their eager path, so that a dispatch mode sees what they call."""
    return mock.patch.object(torch._C, "_len_torch_dispatch_stack", lambda: 0)


class CountLaunches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not (op.is_view or "empty" in op.name() or op is aten._unsafe_view.default)
        return op(*args, **kwargs or {})


class CountFlops(TorchDispatchMode):
    """Torch's own counter puts hooks on every module, which would switch the packing off."""

    flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        packet = aten.addmm if op.overloadpacket is aten.addmm_ else op.overloadpacket
        if packet in flop_registry:
            self.flops += flop_registry[packet](*args, out_val=out)
        return out


@pytest.mark.parametrize("name", ["fastformer", "eager"])
def test_launches_and_saved_bytes(bench, name):
    batch, length, width = 2, 128, bench.size(768, 64)
    module, forward, leaves = layer_step(name, batch, length, width)
    with stubbed_launches() if name == "fastformer" else torch_as_on_a_gpu() as (launched, _):
        step, saved = forward_backward(forward, leaves), saved_bytes(module, forward)
        before = launched()
        with CountLaunches() as counter, inside_the_ops():
            step()
        row = {
            "launches": counter.count + launched() - before,
            "saved_bytes": saved / (batch * length * width),
        }
    bench.record("layer costs", "768 wide, bf16, per token and dimension", name, **row)


def test_host_time(bench):
    """In float32, whose CPU arithmetic is negligible here. The two take turns, against noise."""
    contexts, times = {"fastformer": stubbed_launches, "eager": torch_as_on_a_gpu}, {}
    for _ in range(bench.size(100, 1)):
        for name, context in contexts.items():
            with context():
                step = forward_backward(*layer_step(name, 2, 2, 16, dtype=torch.float32)[1:])
                step()
                times.setdefault(name, []).append(host_ms(step, 5))
    for name, values in times.items():
        bench.record(
            "host time",
            "encoder layer, 2 x 2 tokens, 16 wide",
            name,
            host_ms=statistics.median(values),
        )


def test_changing_lengths_compile_nothing_and_leak_nothing(bench):
    model = ff.models.make_model(50, 50, layers=1, d_model=64, d_ff=64, heads=1).bfloat16()
    batches = iter(lengths.translation_batches(16, bench.size(210, 12), 50))

    def live_bytes():
        gc.collect()
        return sum(x.nbytes for x in gc.get_objects() if type(x) is torch.Tensor)

    with stubbed_launches() as (_, kernels):

        def run(steps):
            for _, batch in zip(steps, batches):
                model.loss(*batch).backward()
            return {kernel.metadata.hash for kernel in kernels}, live_bytes()

        for length in (9, 40):  # one batch for each row of the tile table
            model.loss(*torch.randint(1, 50, (2, 3, length))).backward()
        (seen, before), (all_seen, after) = run(range(10)), run(range(200))
    row = {
        "kernels": len(seen),
        "later_compilations": len(all_seen - seen),
        "bytes_gained": after - before,
    }
    bench.record("changing lengths", "200 steps after the first 10", "fastformer", **row)


@pytest.mark.parametrize(
    "data, batch", [("sst2", 32), ("wikitext", 64), ("multi30k", 32), ("multi30k", 256)]
)
def test_buckets(bench, data, batch):
    count = bench.size(5000, 20)
    totals = lengths.draw(data, batch * count).view(count, batch, -1).sum(1).tolist()
    keys = [tuple(map(bucket, total)) for total in totals]
    served = [*dict.fromkeys(keys)][:16]  # graphs go to the first buckets that come
    row = {
        "graphs": len(served),
        "share_served": sum(Counter(keys)[key] for key in served) / count,
        "share_of_filler": sum(map(sum, keys)) / sum(map(sum, totals)) - 1,
    }
    bench.record("graph buckets", f"{data}, batch {batch}", "fastformer", **row)


def test_bert_flops(bench):
    sizes = bench.size({}, {"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1})
    config = ff.models.BertConfig(**sizes, hidden_dropout_prob=0.0)
    model, (inputs,) = (
        ff.models.BertForPreTraining(config),
        lengths.bert_batches("wikitext", bench.size(8, 2), 1),
    )
    with CountFlops() as counter, inside_the_ops():
        model(**inputs).loss.backward()
    real, width = inputs["attention_mask"].sum(1), config.hidden_size
    layer = real * width * (4 * width + 2 * config.intermediate_size + 2 * real)
    head = (inputs["labels"] != -100).sum() * width * (width + config.vocab_size)
    needed = 6 * int(config.num_hidden_layers * layer.sum() + head)
    case = "BERT-base pre-training step, WikiText lengths, batch 8"
    bench.record("matrix FLOPs", case, "fastformer", times_needed=counter.flops / needed)
