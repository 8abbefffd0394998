import copy

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer.graphs.buckets import bucket, rounded
from tests.harness.compare import EVERYTHING, check_module, forward, padding_mask, randn, randomized
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.explained import paths_in_order
from tests.harness.kernels import fused
from tests.models import test_bert
from tests.models.test_encoder_decoder import SRC, TGT, small

REPLAYED = "replayed" if ON_GPU else "uncaptured"


def encoder(skip_padding=True, dropout=0.0):
    layer = nn.TransformerEncoderLayer(16, 1, 32, dropout, "gelu", batch_first=True)
    stack = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    return ff.accelerate(randomized(stack), skip_padding=skip_padding)


def batch(*lengths):
    padding = padding_mask(lengths, max(lengths))
    return {"src": randn(len(lengths), max(lengths), 16), "src_key_padding_mask": padding}


def check(graphs, model, inputs, kernels=None, call=None):
    """Against the same model run eagerly on the reference."""
    eager = call or forward

    def reference(module, **inputs):
        with ff.backend("reference"):
            return eager(module, **inputs)

    # A replay launches nothing that Python sees, so on a GPU no kernel can be named.
    check_module(graphs, model, inputs, () if ON_GPU else kernels, call, reference)


@pytest.mark.parametrize("skip_padding", [False, True])
def test_batches_of_changing_lengths_equal_eager(skip_padding):
    model = encoder(skip_padding)
    graphs = ff.graphed(model)
    for lengths in [(5, 3), (2, 4), (9, 1, 7), (1, 1, 1, 1, 1, 1), (3, 0, 2), (40, 2)]:
        check(graphs, model, batch(*lengths))
    assert paths_in_order(graphs, "graph", **batch(4, 4)) == [REPLAYED]
    assert graphs.state_dict().keys() == model.state_dict().keys()


def test_filler_rows_on_the_kernels_and_after_a_nan():
    model = encoder()
    graphs = ff.graphed(model)
    with fused(*EVERYTHING):
        poisoned = batch(5, 3)
        graphs(
            **poisoned | {"src": poisoned["src"].fill_(torch.nan).requires_grad_()}
        ).sum().backward()
    check(graphs, model, batch(2, 3), EVERYTHING)
    assert graphs.graph_count == 1


def test_the_encoder_decoder_and_bert():
    model = small(tie_weights=True)
    graphs = ff.graphed(model)
    for rows in (3, 2):
        check(
            graphs, model, {"src": SRC[:rows], "tgt": TGT[:rows]}, call=lambda m, **x: m.loss(**x)
        )
    assert paths_in_order(graphs, "graph", SRC, TGT) == [REPLAYED]
    model = randomized(ff.models.BertForPreTraining(test_bert.SIZES))
    inputs = test_bert.INPUTS | test_bert.TARGETS
    check(ff.graphed(model), model, inputs, call=lambda m, **x: m(**x).loss)
    assert paths_in_order(ff.graphed(model), "graph", **inputs) == [REPLAYED]


def test_a_whole_torch_transformer():
    model = ff.accelerate(
        randomized(nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True)), skip_padding=True
    )
    inputs = batch(5, 2) | {"tgt": randn(2, 3, 16), "tgt_is_causal": True}
    check(ff.graphed(model), model, inputs)
    assert paths_in_order(ff.graphed(model), "graph", **inputs)[-1] == REPLAYED


@pytest.mark.parametrize("skip_padding", [False, True])
def test_transformers(skip_padding):
    from .test_huggingface import INPUTS, pair

    model, _ = pair("Roberta", "Model", skip_padding=skip_padding)
    graphs = ff.graphed(model)
    for inputs in (INPUTS, {"input_ids": INPUTS["input_ids"]}):
        check(graphs, model, inputs)
        assert paths_in_order(graphs, "graph", **inputs) == [REPLAYED]
    assert graphs.config is model.config


def test_accumulation_and_outstanding_results():
    model = encoder()
    twin, graphs = copy.deepcopy(model), ff.graphed(model)
    batches = [batch(5, 3), batch(4, 3), batch(20, 1)]
    results = []
    for module in (graphs, twin):
        outs = []
        for inputs in batches:  # one at a time, and then all before any backward
            outs.append(module(**inputs))
            outs[-1].sin().sum().backward()
        sum(module(**inputs).sin().sum() for inputs in batches).backward()
        results.append(outs + [parameter.grad for parameter in module.parameters()])
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_a_backward_may_be_repeated_also_after_a_later_forward():
    graphs, inputs = ff.graphed(encoder()), batch(5, 3)
    loss, weights = graphs(**inputs).sin().sum(), [*graphs.parameters()]
    grads = [torch.autograd.grad(loss, weights, retain_graph=True) for _ in range(2)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)
    graphs(**batch(4, 4))
    torch.testing.assert_close(torch.autograd.grad(loss, weights), grads[0], rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_changes_to_the_model_are_followed():
    model, inputs = encoder(dropout=0.5), batch(5, 3)
    graphs, layer = ff.graphed(model), model.layers[0]
    assert not torch.equal(graphs(**inputs).detach(), graphs(**inputs).detach())
    changes = [
        graphs.eval,
        lambda: layer.linear1.weight.data.mul_(2),
        lambda: setattr(layer.linear2, "weight", nn.Parameter(randn(16, 32))),
        lambda: setattr(layer, "norm_first", True),
        lambda: layer.norm1.requires_grad_(False),
        lambda: layer.linear1.register_forward_hook(lambda module, args, out: -out),
    ]
    for change in changes:
        change()
        check(graphs, model, inputs)
        with torch.inference_mode():
            torch.testing.assert_close(graphs(**inputs), model(**inputs))
    assert paths_in_order(graphs, "graph", **inputs) == ["eager" if ON_GPU else "uncaptured"]


def test_autocast_sees_each_update_of_the_weights():
    model, inputs = encoder(), batch(5, 3)
    graphs = ff.graphed(model)
    for _ in range(2):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            check(graphs, model, inputs)
        model.layers[0].linear1.weight.data.neg_()


@pytest.mark.gpu
def test_the_number_of_graphs_is_bounded():
    graphs = ff.graphed(encoder(), max_graphs=2)
    assert [paths_in_order(graphs, "graph", **batch(n)) for n in (40, 8, 20, 7)] == [
        [REPLAYED],
        [REPLAYED],
        ["eager"],
        [REPLAYED],
    ]
    assert graphs.graph_count == 2 and copy.deepcopy(graphs).graph_count == 0


def test_on_the_cpu_graphs_change_nothing():
    model, inputs = encoder(False).cpu(), {name: x.cpu() for name, x in batch(5, 3).items()}
    graphs = ff.graphed(model)
    steps = [step for step in ff.explain(graphs, **inputs) if step.op != "graph"]
    assert steps == ff.explain(model, **inputs) and graphs.graph_count == 0
    assert isinstance(graphs, type(model)) and torch.equal(graphs(**inputs), model(**inputs))


@pytest.mark.gpu
def test_graphs_outlive_other_graphs_and_an_emptied_cache():
    model = ff.accelerate(randomized(nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True)))
    graphs, inputs = ff.graphed(model), batch(5, 2) | {"tgt": randn(2, 3, 16)}
    translator, reserved = small(), []
    for _ in range(3):
        check(graphs, model, inputs)
        torch.cuda.empty_cache()
        for _ in range(20):
            translator.generate(SRC, bos_id=1, eos_id=2, max_new_tokens=8, beams=2)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[2] <= reserved[1]


def test_buckets_hold_their_tokens_with_little_filler():
    assert all(
        n <= bucket(n) <= 1.15 * n + 8 and bucket(bucket(n)) == bucket(n) for n in range(1, 5000)
    )
    assert bucket(128) == 128
    assert [*map(rounded, (0, 1, 2, 3, 5, 7, 32, 33, 49))] == [1, 1, 2, 3, 6, 8, 32, 48, 64]
