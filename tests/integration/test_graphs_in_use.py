"""Graphs under other libraries, beside other people's graphs, and when a capture fails."""

import copy
import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastformer as ff
from benchmarks import steps
from fastformer.engine import row_wise
from fastformer.engine.state import state_of
from fastformer.kernels.attention import tiles
from tests import simulator
from tests.harness.compare import padding_mask, randn
from tests.harness.explained import paths_in_order
from tests.models import test_bert
from tests.models.test_encoder_decoder import SRC, TGT, small

from .encoders import CLASSES, loss
from .test_foreign_code import lora
from .test_graphed import batch, check, encoder
from .test_huggingface import IDS, INPUTS, MASK, TEXTS, build, saved_with_tokenizer

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.gpu
both_ways = pytest.mark.parametrize(
    "with_graphs",
    [ff.graphed, lambda m: ff.accelerate(m, graphs=True)],
    ids=["graphed", "in place"],
)


def replayed(work):
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as replay:
        result = work()
    assert replay.called
    return result


@both_ways
def test_trainer_trains_evaluates_saves_and_resumes(with_graphs, tmp_path):
    rows = [
        {"input_ids": i, "attention_mask": m, "labels": y}
        for i, m, y in zip(IDS.cpu(), MASK.cpu(), CLASSES.cpu())
    ]

    def run(model, folder, resume=None):
        arguments = transformers.TrainingArguments(
            folder, max_steps=4, save_steps=2, eval_steps=2, eval_strategy="steps", optim="sgd",
            learning_rate=0.1, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            report_to=[], disable_tqdm=True,
        )  # fmt: skip
        arguments._n_gpu = 1
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train(resume)
        saved = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder / "checkpoint-4"
        )
        return torch.tensor(trainer.evaluate()["eval_loss"]), saved.state_dict()

    stock = build()
    ours, resumed = (with_graphs(ff.accelerate(copy.deepcopy(stock))) for _ in range(2))
    expected = run(stock, tmp_path / "stock")
    torch.testing.assert_close(replayed(lambda: run(ours, tmp_path / "ours")), expected)
    torch.testing.assert_close(
        run(resumed, tmp_path / "again", tmp_path / "ours/checkpoint-2"), expected
    )


@both_ways
def test_pipeline_and_sentence_transformers(with_graphs, tmp_path):
    folder = saved_with_tokenizer(build(), tmp_path)
    stock = transformers.pipeline("text-classification", folder)
    model = with_graphs(ff.accelerate(copy.deepcopy(stock.model)))
    ours = transformers.pipeline("text-classification", model, tokenizer=stock.tokenizer)

    def scores(classify):
        return torch.tensor([row["score"] for row in classify(TEXTS, batch_size=2)])

    torch.testing.assert_close(replayed(lambda: scores(ours)), scores(stock))
    stock = pytest.importorskip("sentence_transformers").SentenceTransformer(folder)
    ours = with_graphs(ff.accelerate(copy.deepcopy(stock), skip_padding=True))
    torch.testing.assert_close(replayed(lambda: ours.encode(TEXTS)), stock.encode(TEXTS))


@both_ways
def test_ddp(with_graphs, tmp_path):
    stock = build()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        ours = nn.parallel.DistributedDataParallel(with_graphs(ff.accelerate(copy.deepcopy(stock))))
        for _ in range(3):  # DDP rebuilds its buckets in the second step
            replayed(lambda: loss(ours, **INPUTS, labels=CLASSES).backward())
            loss(stock, **INPUTS, labels=CLASSES).backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, stock)))


@both_ways
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_data_parallel(with_graphs):
    ours = ff.models.BertModel(test_bert.SIZES).cuda()
    for model in (ff.accelerate(build("Bert", "Model"), skip_padding=True), ours):
        twin, parallel = copy.deepcopy(model), nn.DataParallel(with_graphs(model), [0, 1])
        results = []
        for module in (parallel, twin):
            out = module(IDS, MASK)[0]
            out.sin().sum().backward()
            results.append(
                [out, *(p.grad for p in module.parameters() if p.grad is not None and p.grad.any())]
            )
        torch.testing.assert_close(*results)


def test_a_layer_used_twice_trains_and_no_parameter_is_ever_swapped():
    model = lora(build(num_hidden_layers=1))
    layers = model.base_model.bert.encoder.layer
    layers.append(layers[0])
    layers[0].output.LayerNorm.requires_grad_()
    ff.accelerate(model)
    before, linear = [*map(id, model.parameters())], torch.nn.functional.linear

    def watchful(*args):
        assert [*map(id, model.parameters())] == before
        return linear(*args)

    with mock.patch.object(torch.nn.functional, "linear", watchful):
        replayed(lambda: check(ff.graphed(model), model, INPUTS | {"labels": CLASSES}, call=loss))


def test_a_capture_that_fails_leaves_the_model_and_cuda_working(monkeypatch):
    def reading(x):
        return x.tanh() if x.abs().max() < 100 else x

    monkeypatch.setattr(row_wise, "_FUNCTIONS", (reading,))
    model, inputs = encoder(), batch(5, 3)
    graphs = ff.graphed(model)
    check(graphs, model, inputs)
    model.layers[0].activation = reading
    for _ in range(2):
        check(graphs, model, inputs)
    (step,) = [step for step in ff.explain(graphs, **inputs) if step.op == "graph"]
    assert step.path == "eager" and "capture failed" in step.reason
    assert not torch.equal(torch.rand(8, device="cuda"), torch.rand(8, device="cuda"))
    model.layers[0].activation = torch.relu
    torch.cuda.empty_cache()
    replayed(lambda: check(graphs, model, inputs))


def test_tiles_follow_the_batch_whatever_came_before():
    graphs, lengths, choose = ff.graphed(encoder()), [], tiles.choose

    def choosing(arch, dtype, dims, length, dense_mask):
        lengths.append(length)
        return choose(arch, dtype, dims, length, dense_mask)

    with torch.no_grad(), mock.patch.object(tiles, "choose", choosing):
        graphs(**batch(*[4] * 64))
        assert max(lengths) <= 8
        lengths.clear()
        graphs(**batch(128, 127))
    assert min(lengths) >= 128


@pytest.mark.simulator
@pytest.mark.xdist_group("counts")
def test_the_pool_is_as_large_as_the_largest_batch_needs_in_any_order():
    layer = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True)

    def reserved(lengths, graphs=True):
        stack = ff.accelerate(nn.TransformerEncoder(layer, 2).cuda().bfloat16(), graphs=graphs)
        inputs = torch.zeros(32, 512, 768, dtype=torch.bfloat16, device="cuda")

        def build():
            each = iter(lengths)
            return lambda: stack(inputs[:, : next(each)]).sum().backward()

        return steps.reserved_mib(build, len(lengths))

    with simulator.without_values():
        largest = reserved([512])
        assert reserved([200, 250, 320, 400, 512, 320, 200, 400]) <= 1.25 * largest
        # A rehearsal outside the pool would need an eager step's memory on top of the pool's.
        assert largest < 2 * reserved([512], graphs=False)


def test_someone_elses_graph_keeps_its_workspace():
    x, theirs, stream = randn(64, 64), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        before = {*live_blocks()}
        x @ x
        workspace = {*live_blocks()} - before
    with torch.cuda.graph(theirs, stream=stream):
        out = x @ x
    ff.graphed(encoder())(**batch(5, 3)).sum().backward()
    small().generate(SRC, bos_id=1, eos_id=2, max_new_tokens=8)
    gc.collect()
    torch.cuda.empty_cache()
    theirs.replay()
    assert workspace and workspace <= {*live_blocks()} and torch.equal(out, x @ x)


def blocks():
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"]:
            yield address, block["state"]
            address += block["size"]


def live_blocks():
    return [address for address, state in blocks() if state == "active_allocated"]


def test_our_workspace_stays_ours_when_someone_clears_them_all():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), torch.no_grad():
        graphs, inputs, before = ff.graphed(encoder()), batch(5, 3), {*live_blocks()}
        expected = graphs(**inputs)
        held = {*live_blocks()} - before
        torch._C._cuda_clearCublasWorkspaces()
        freed = held - {*live_blocks()}
        torch.cuda.empty_cache()
        spans = [
            range(s["address"], s["address"] + s["total_size"])
            for s in torch.cuda.memory_snapshot()
        ]
        assert freed and all(any(address in span for span in spans) for address in freed)
        assert torch.equal(graphs(**inputs), expected)


def captured(work):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = work()
    return graph, out


@torch.no_grad()
def test_under_a_users_capture_pinned_inputs_are_followed():
    model, x, translator = encoder(), randn(2, 5, 16), small()
    padding, mask = (torch.zeros(n, 5, dtype=torch.bool).pin_memory() for n in (2, 5))
    mask.copy_(torch.ones(5, 5).triu(1))
    src, tgt = (ids.cpu().pin_memory() for ids in (SRC, TGT))

    def work():
        return model(x, mask, padding), translator(src, tgt)

    graph, out = captured(work)
    padding.copy_(padding_mask([5, 2], 5)), mask.zero_(), src.copy_(SRC.flip(0))
    graph.replay()
    torch.testing.assert_close(out, work())


@torch.no_grad()
@pytest.mark.parametrize("case", ["mask", "labels", "offsets", "ids"])
def test_and_others_on_the_cpu_are_refused(case):
    model, x, bert = encoder(), randn(2, 5, 16), ff.models.BertModel(test_bert.SIZES).cuda()
    on_cpu, ids, starts = padding_mask([5, 2], 5).cpu(), IDS.cpu(), torch.tensor([0, 2])
    work = {
        "mask": lambda: model(x, None, on_cpu),
        "labels": lambda: ff.functional.linear_cross_entropy(x, x[0], on_cpu.long()),
        "offsets": lambda: ff.functional.varlen_attention(x, x, x, starts, starts, 2, 2),
        "ids": lambda: bert(ids),
    }[case]
    with pytest.raises(RuntimeError, match="could not follow"):
        captured(lambda: (x + 1, work()))


def test_inductors_graphs_follow_labels_on_the_cpu():
    torch.compiler.reset()
    weight = randn(50, 16)
    compiled = torch.compile(ff.functional.linear_cross_entropy, mode="reduce-overhead")
    for _ in range(4):
        hidden, target = randn(8, 16), torch.randint(50, (8,))
        expected = nn.functional.cross_entropy(hidden @ weight.T, target.cuda())
        torch.testing.assert_close(compiled(hidden, weight, target), expected)


def test_in_place_graphs_keep_the_class_and_survive_a_copy():
    model = ff.accelerate(small(), graphs=True)
    for twin in (model, copy.deepcopy(model)):
        assert type(twin) is ff.models.EncoderDecoder
        assert paths_in_order(twin.loss, "graph", SRC, TGT) == ["replayed"]
    assert paths_in_order(ff.restore(model).loss, "graph", SRC, TGT) == []


def test_training_and_evaluation_in_turn_stop_capturing():
    graphs = ff.graphed(encoder())

    def cycle():
        for length in (5, 12, 20):
            graphs(**batch(length)).sum().backward()
        with torch.no_grad():
            graphs(**batch(9)), graphs(**batch(30))

    cycle(), cycle()
    with mock.patch.object(torch.cuda.CUDAGraph, "capture_begin") as begin:
        replayed(cycle)
    assert graphs.graph_count == 5 and not begin.called


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_evaluating_under_data_parallel_captures_nothing():
    model = ff.accelerate(build("Bert", "Model"), graphs=True)
    with torch.no_grad():
        nn.DataParallel(model, [0, 1])(IDS, MASK)
    assert not state_of(model).graphs.places


def test_a_capture_changes_no_dropout_and_a_transposed_weight_is_seen():
    model, inputs = encoder(dropout=0.5), batch(5, 3)
    graphs, results = ff.graphed(model), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(graphs(**inputs).detach())
    assert torch.equal(*results)
    check(graphs.eval(), model, inputs)
    weight = model.layers[0].self_attn.out_proj.weight
    weight.data = weight.data.T
    check(graphs, model, inputs)


def test_a_batch_too_large_for_a_graph_runs_eagerly_and_smaller_ones_do_not():
    model = encoder()
    graphs, large = ff.graphed(model), batch(30, 3)
    with mock.patch("fastformer.graphs.job.run_passes", side_effect=torch.OutOfMemoryError("full")):
        torch.testing.assert_close(graphs(**large), model(**large))
    paths = [paths_in_order(graphs, "graph", **inputs) for inputs in (large, batch(5, 3))]
    assert paths == [["eager"], ["replayed"]]


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_own_checkpoint_around_a_stack_drops_the_same_elements(with_graphs, reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(16, 1, 32, 0.3)
            self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

        def forward(self, x):
            return checkpoint(self.encoder, x, use_reentrant=reentrant)

    model, x, grads = ff.accelerate(Model().cuda()), randn(5, 3, 16).requires_grad_(), []
    for run in (copy.deepcopy(model.encoder), with_graphs(model)):
        torch.manual_seed(1)
        run(x).sin().sum().backward()
        grads.append(x.grad)
        x.grad = None
    assert torch.equal(*grads)


def test_merged_adapters_that_no_longer_reach_the_output():
    model = ff.accelerate(lora(build("Bert", "Model")))
    model.merge_adapter()
    torch.testing.assert_close(ff.graphed(model)(**INPUTS)[0], model(**INPUTS)[0])


def test_a_capture_is_no_step_for_a_spectral_norm():
    model, inputs = encoder(), batch(5, 3)
    linear = nn.utils.parametrizations.spectral_norm(model.layers[0].linear1)
    linear.parametrizations.weight.original.data.normal_()  # far from where it has converged
    graphs = ff.graphed(copy.deepcopy(model))
    for _ in range(2):
        torch.testing.assert_close(replayed(lambda: graphs(**inputs)).detach(), model(**inputs))


def test_a_model_made_from_a_views_class_is_an_ordinary_one():
    view = ff.graphed(ff.models.BertModel(test_bert.SIZES))
    assert type(copy.deepcopy(type(view)(view.config))) is ff.models.BertModel
