"""When serving, the graph also holds stock's embeddings, pooler and classifier."""

import pytest
import torch
from torch import nn

import fastformer as ff
from tests import simulator
from tests.harness.compare import check_call
from tests.integration.encoders import CLASSES, IDS, INPUTS, MASK, TEXT, build
from tests.serving.checks import frozen

from .counting import counted

pytestmark = pytest.mark.gpu
CLASSIFIER = "ForSequenceClassification"
_OF_THE_ENDS = {"aten::native_layer_norm", "aten::addmm", "aten::mm", "aten::tanh"}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def real(model, **inputs):
    """All the outputs, but for the padded positions."""
    fields = dict(model(**inputs))
    if "last_hidden_state" in fields and "attention_mask" in inputs:
        fields["last_hidden_state"] = fields["last_hidden_state"][inputs["attention_mask"] == 1]
    return fields


@pytest.mark.parametrize("head", ["Model", CLASSIFIER])
@pytest.mark.parametrize("family", [family for family in TEXT if family != "DebertaV2"])
def test_results_are_stocks_and_nothing_is_left_outside(family, head):
    stock = build(family, head, **{"classifier_pooling": "cls"} if family == "ModernBert" else {})
    model = frozen(stock)
    five = {name: x[[0, 1, 2, 1, 1]] for name, x in INPUTS.items()}  # so one sequence is filler
    for inputs in (five, {"input_ids": IDS[:1]}):
        check_call(model, stock, real, **inputs)
    assert type(model(**five)) is type(stock(**five))
    if simulator.ACTIVE:
        events = simulator.trace(lambda: model(**five))
        assert events.count_of("replay") == 1 and not _OF_THE_ENDS & {*events.names("launch")}


def test_debertas_graph_holds_the_layers_alone():
    stock = build("DebertaV2", CLASSIFIER)
    model = frozen(stock)
    five = {name: x[[0, 1, 2, 1, 1]] for name, x in INPUTS.items()}
    for inputs in (five, {"input_ids": IDS[:1]}):
        check_call(model, stock, real, **inputs)
    if simulator.ACTIVE:
        events = simulator.trace(lambda: model(**five))
        launched = events.names("launch")
        assert events.count_of("replay") == 1 and launched["aten::native_layer_norm"]
        assert not any("disentangled" in name for name in launched)


def test_token_types_positions_and_narrow_ids():
    stock = build("Bert", CLASSIFIER)
    model, positions = frozen(stock), torch.arange(12, device="cuda")[None] + 3
    others = [{"token_type_ids": IDS % 2}, {"position_ids": positions}, {"labels": CLASSES}]
    others += [{"input_ids": IDS.int(), "attention_mask": MASK.bool(), "return_dict": False}]
    with counted() as counts:
        for given in others:
            check_call(model, stock, **INPUTS | given)
    assert counts["replays"] == 4


def test_a_batch_of_padding_alone_gives_zeros():
    states = frozen(build("DistilBert"))(IDS, torch.zeros_like(MASK)).last_hidden_state
    assert states.shape == (3, 12, 16) and not states.any()


def test_a_sequence_beyond_the_table_of_positions_gets_stocks_error():
    with pytest.raises(RuntimeError, match="size"):
        frozen(build("Bert"))(IDS.repeat(1, 4))


def test_changes_to_the_ends_are_followed():
    stock, fresh = build("Bert", CLASSIFIER), nn.Linear(16, 5).cuda()
    model = frozen(stock)
    changes = [
        lambda m: m.bert.embeddings.word_embeddings.weight.data.mul_(2),
        lambda m: setattr(m.bert.pooler.dense.bias, "data", m.bert.pooler.dense.bias + 1),
        lambda m: setattr(m.bert.embeddings.LayerNorm, "eps", 0.5),
        lambda m: setattr(m.bert.pooler, "activation", nn.ReLU()),
        lambda m: setattr(m.classifier, "weight", nn.Parameter(-m.classifier.weight)),
        lambda m: setattr(m, "classifier", fresh),
        lambda m: m.classifier.register_forward_hook(lambda module, args, out: out.flip(0)),
        lambda m: m.bert.embeddings.register_forward_hook(lambda module, args, out: out.flip(1)),
    ]
    model(**INPUTS)
    for change in changes:
        change(model), change(stock)
        with counted() as counts:
            check_call(model, stock, **INPUTS)
        assert counts["replays"] == 1


def test_under_autocast_and_with_half_matmuls_the_dtypes_are_those_without_graphs():
    stock = build("Electra", CLASSIFIER).eval()
    for dtype, autocast in ((torch.bfloat16, False), (None, True)):
        models = [frozen(stock, dtype, graphs=graphs) for graphs in (True, False)]
        with torch.autocast("cuda", torch.bfloat16, autocast):
            results = [(one(**INPUTS).logits, one.electra(**INPUTS)[0]) for one in models]
        torch.testing.assert_close(*results)


def test_dropout_in_the_ends_stays_outside_and_so_keeps_its_mask():
    eager = ff.accelerate(build("Bert", CLASSIFIER, hidden_dropout_prob=0.3).train())
    results = []
    for model in (eager, ff.graphed(eager)):
        torch.manual_seed(0)
        with counted() as counts:
            results.append(model(**INPUTS).logits)
    torch.testing.assert_close(*results)
    assert counts["replays"] == 1
