"""`compare`: what it reports, that a planted error shows, and that it leaves no trace."""

import copy
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer.diagnostics import memory
from fastformer.diagnostics.compare import cost
from fastformer.engine.layout import Layout
from fastformer.engine.state import state_of
from tests.harness.compare import randn
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.explained import paths_in_order

from . import encoders, seq2seq
from .encoders import CLASSES, INPUTS, LABELS, MASK

DROPOUT = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}


@pytest.fixture(autouse=True)
def one_timed_call(monkeypatch):
    monkeypatch.setattr(cost, "_CALLS", 1)
    monkeypatch.setattr(cost, "_GPU_WARM_UP_CALLS", 0)


def bert(head="Model", **options):
    return encoders.pair("Bert", head, {"skip_padding": True} | options, **DROPOUT)[0]


def assert_same(report, *rows):
    assert [*report.differences] == [*rows]
    assert report.largest_difference < 1e-3, report
    assert report.least_cosine is None or report.least_cosine > 0.9999, report
    assert "no stock form" not in str(report)


def plant(monkeypatch, error):
    """Into our result alone, as a faulty kernel would."""
    right = Layout.output
    monkeypatch.setattr(Layout, "output", lambda layout, x: error(right(layout, x)))


def test_training_compares_outputs_and_gradients_without_dropout():
    report = ff.compare(bert("ForSequenceClassification"), **INPUTS, labels=CLASSES)
    assert_same(report, "loss", "logits", "gradients")
    assert report.stock.seconds > 0 and report.ours.seconds > 0
    assert all(word in str(report) for word in ("least cosine", "time", "peak memory", "Dropout"))


@pytest.mark.unsimulated
@pytest.mark.parametrize("family", [*encoders.CONFIGS, *seq2seq.CONFIGS])
def test_dropout_is_turned_off_in_every_family(family):
    source = encoders if family in encoders.CONFIGS else seq2seq
    config = vars(source.build(family).config)
    rates = {n: 0.3 for n, value in config.items() if "drop" in n and isinstance(value, float)}
    model = source.pair(family, **rates)[0]
    if source is encoders:
        report = ff.compare(model, **encoders.inputs(family))
    else:
        report = ff.compare(model, **seq2seq.source(family), labels=seq2seq.LABELS)
    assert "gradients" in report.differences and report.least_cosine > 0.9999, report


@pytest.mark.parametrize("head", ["Model", "ForTokenClassification"])
@pytest.mark.parametrize("position", [(0, 11), (1, 3), (2, 6)])
def test_an_error_at_one_real_position_shows(monkeypatch, head, position):
    model = bert(head).eval()
    assert ff.compare(model, **INPUTS).largest_difference < 1e-3
    wrong = torch.zeros_like(MASK).index_put((*torch.tensor(position),), MASK.new_ones(()))
    plant(monkeypatch, lambda x: x * (1 - wrong[..., None]))
    report = ff.compare(model, **INPUTS)
    assert report.largest_difference > 0.1 and report.least_cosine < 0.99


def test_a_nan_shows(monkeypatch):
    plant(monkeypatch, lambda x: x.index_fill(2, torch.tensor([3], device=DEVICE), torch.nan))
    report = ff.compare(bert().eval(), **INPUTS)
    assert report.largest_difference == torch.inf and report.least_cosine == 0


def test_an_error_in_the_gradients_alone_shows(monkeypatch):
    skew = torch.linspace(0, 2, 16, device=DEVICE)
    plant(monkeypatch, lambda x: x.detach() + (x - x.detach()) * skew)
    outputs, _, gradients = ff.compare(bert(), **INPUTS).differences.values()
    assert outputs.largest < 1e-3 and gradients.least_cosine < 0.99
    assert gradients.remark.startswith("least in")


def test_a_loss_that_runs_its_backward_pass_in_a_hook():
    """As the cached losses of sentence-transformers do."""
    model = bert("ForSequenceClassification")

    def cached():
        loss = model(**INPUTS, labels=CLASSES).loss
        leaf = loss.detach().requires_grad_()
        leaf.register_hook(loss.backward)
        return leaf

    assert_same(ff.compare(cached), "output", "gradients")


def test_code_that_reads_the_padding_shows():
    model = bert().eval()

    def mean(mask):
        return (model(**INPUTS).last_hidden_state * mask[..., None]).mean(1)

    assert_same(ff.compare(mean, MASK), "output")
    assert ff.compare(mean, torch.ones_like(MASK)).least_cosine < 0.99


def test_a_mask_hides_nothing_of_an_output_that_only_shares_its_shape(monkeypatch):
    model, inputs = seq2seq.pair("Bart")[0].eval(), seq2seq.source("Bart")
    inputs |= {"decoder_input_ids": seq2seq.SOURCE, "use_cache": False}
    assert_same(ff.compare(model, **inputs), "logits", "encoder_last_hidden_state")
    padding = inputs["attention_mask"] == 0
    plant(monkeypatch, lambda x: x + padding[..., None] * (x != 0))
    assert ff.compare(model, **inputs).differences["logits"].largest > 0.1


def test_a_pooled_output_that_is_as_wide_as_the_batch_is_long_is_compared_whole():
    ours, noise = type(model := bert().eval()), 1 + randn(3, 12).abs()

    def pooled():
        return model(**INPUTS).pooler_output[:, :12] + (1 - MASK) * noise * (type(model) is ours)

    assert ff.compare(pooled).largest_difference > 1


@pytest.mark.unsimulated
@pytest.mark.parametrize(
    "reshape",
    [lambda x: x.flatten(0, 1), lambda x: torch.stack([x, x]), list, torch.Tensor.tolist],
)
def test_padding_is_found_in_a_reshaped_output_and_a_zeroed_token_is_not(reshape, monkeypatch):
    model = bert().eval()
    assert_same(report := ff.compare(lambda: reshape(model(**INPUTS)[0])), "output")
    assert "padded positions" in str(report)
    plant(monkeypatch, lambda x: x.index_fill(1, torch.tensor([2], device=DEVICE), 0))
    assert ff.compare(lambda: reshape(model(**INPUTS)[0])).least_cosine == 0


def test_labels_of_tokens_are_compared_at_the_real_positions():
    model = bert("ForTokenClassification").eval()
    assert_same(ff.compare(lambda: model(**INPUTS).logits.argmax(-1)), "output")


@pytest.mark.parametrize("kind", ["transformers", "torch"])
def test_a_forward_that_a_wrapper_has_kept_turns_stock_too(kind, monkeypatch):
    """As Accelerate keeps it for mixed precision."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, inputs = bert("ForTokenClassification"), INPUTS
    if kind == "torch":
        model = ff.accelerate(nn.TransformerEncoder(layer, 1).to(DEVICE))
        inputs = {"src": randn(3, 12, 16)}
    model.forward = partial(model.forward)
    plant(monkeypatch, lambda x: -x)
    report = ff.compare(model, **inputs)
    assert report.least_cosine < 0.9 and "no stock form" not in str(report)
    assert not paths_in_order(ff.restore(model), "attention", **inputs)


def test_trained_tensors_outside_the_model_are_compared_and_keep_their_gradients():
    ours = type(model := bert())
    prompt, temperature = nn.Parameter(randn(3, 12, 16)), nn.Parameter(randn(1))
    temperature.grad = torch.ones_like(temperature)

    def loss(prompt, error):
        changed = temperature.detach() + (temperature - temperature.detach()) * (
            error if type(model) is ours else 1
        )
        return (model(inputs_embeds=prompt, attention_mask=MASK).pooler_output * changed).sum()

    assert_same(ff.compare(loss, prompt, 1), "output", "gradients")
    assert ff.compare(loss, prompt, -1).least_cosine == -1
    assert prompt.grad is None and temperature.grad.item() == 1


def test_a_gradient_whose_memory_the_call_reuses_keeps_its_values():
    """As DDP's buckets are with `gradient_as_bucket_view`."""
    model = bert()
    bias = model.pooler.dense.bias
    bias.grad = bucket = torch.ones_like(bias)
    bias.register_hook(lambda gradient: bucket.copy_(gradient).clone())
    ff.compare(model, **INPUTS)
    assert bias.grad is bucket and (bucket == 1).all()


@pytest.mark.unsimulated
def test_a_module_that_is_built_during_the_call_after_the_compiler_has_run():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    model = bert("ForSequenceClassification")
    assert_same(ff.compare(lambda: model(**INPUTS, labels=CLASSES).loss), "output", "gradients")


def test_it_says_when_nothing_is_accelerated():
    with pytest.warns(UserWarning, match="found nothing to accelerate"):
        report = str(ff.compare(nn.Linear(4, 4).to(DEVICE), randn(2, 4)))
    assert "both sides ran the stock code" in report and "fast path" not in report


def test_an_output_that_ours_loses_is_a_difference():
    ours = type(model := bert().eval())
    report = ff.compare(lambda: model(**INPUTS, output_hidden_states=type(model) is not ours))
    assert report.largest_difference == torch.inf


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_encoder_and_its_inputs_gradient(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.3, batch_first=batch_first)
    model = ff.accelerate(nn.TransformerEncoder(layer, 2, None, False), skip_padding=True)
    x = randn(*(3, 12) if batch_first else (12, 3), 16).requires_grad_()
    assert_same(ff.compare(model.to(DEVICE), x, None, MASK == 0), "output", "gradients")
    assert x.grad is None


@pytest.mark.skipif(ON_GPU, reason="int8 is for the CPU")
def test_int8_is_set_beside_float32_and_stays_packed():
    model = ff.freeze(bert(), torch.int8)
    model(**INPUTS)
    copies = dict(state_of(model).frozen.copies)
    report = ff.compare(model, **INPUTS)
    assert 0.99 < report.least_cosine < 0.999999 and "frozen in int8" in str(report)
    assert state_of(model).frozen.copies == copies
    with pytest.raises(RuntimeError, match="keep_weights"):
        ff.compare(ff.freeze(model, keep_weights=False), **INPUTS)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}])
def test_generate(options):
    model, inputs = ff.freeze(seq2seq.build("Bart")), seq2seq.source("Bart")
    search = partial(model.generate, max_new_tokens=4, **options)
    assert_same(report := ff.compare(search, **inputs), "output")
    assert "3 of 3 are equal" in str(report)


@pytest.mark.unsimulated
def test_other_tokens_show():
    ours = type(model := bert().eval())

    def tokens(stock, changed):
        model(**INPUTS)
        return torch.tensor(changed if type(model) is ours else stock)

    report = ff.compare(tokens, [[5, 2], [6, 2]], [[5, 2, 1], [6, 7, 2]])
    assert "1 of 2 are equal" in str(report) and report.largest_difference == torch.inf
    assert ff.compare(tokens, [[5, 6, 2]], [[5, 6]]).largest_difference == torch.inf


def test_it_lists_what_missed_the_fast_path():
    model = bert().eval()
    model.encoder.layer[1].output.dense.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="skip_padding"):
        report = ff.compare(model, **INPUTS)
    assert "padded" in {step.path for step in report.slow_steps}
    assert "encoder.layer.1.output.dense" in str(report) and "has hooks" in str(report)


def test_an_output_that_one_side_lacks_is_named():
    report = ff.compare(bert("ForMaskedLM", fused_loss=True), **INPUTS, labels=LABELS)
    assert_same(report, "loss", "logits", "gradients")
    assert report.differences["logits"].remark.endswith("ours none")


def test_a_model_without_a_stock_form_is_set_beside_the_reference():
    model = ff.models.make_model(23, 23, layers=1, d_model=16, d_ff=16, heads=2).to(DEVICE)
    report = ff.compare(model.loss, INPUTS["input_ids"], INPUTS["input_ids"])
    assert report.least_cosine > 0.9999 and "no stock form" in str(report)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.norm = encoders.build("Bert", **DROPOUT), nn.BatchNorm1d(16).to(DEVICE)

    def forward(self, **inputs):
        random.random(), np.random.rand()
        return self.norm(self.encoder(**inputs).pooler_output)[:, :3].exp().sum()


def everything_about(model):
    modules = [(type(one), one.training, [*one._forward_pre_hooks]) for one in model.modules()]
    rates = [one.p for one in model.modules() if isinstance(one, nn.Dropout)]
    tensors = [*model.state_dict().values(), *(x.grad for x in model.parameters())]
    tensors += [torch.get_rng_state(), torch.cuda.get_rng_state() if ON_GPU else None]
    values = [None if x is None else x.tolist() for x in tensors]
    settings = model.encoder.config.to_dict(), state_of(model.encoder).options
    return modules, rates, values, settings, random.getstate(), str(np.random.get_state())


@pytest.mark.parametrize("form", ["stock", "accelerated", "graphs", "checkpointed"])
@pytest.mark.parametrize("call", ["module", "function with backward", "failing"])
@pytest.mark.filterwarnings("ignore:fastformer")
def test_it_leaves_everything_as_it_was(form, call):
    model = Classifier()
    if form != "stock":
        ff.accelerate(model, skip_padding=True, graphs=form == "graphs")
    if form == "checkpointed":
        model.encoder.gradient_checkpointing_enable({"use_reentrant": True})
    model(**INPUTS).backward()
    before, gradient = everything_about(model), model.norm.weight.grad

    def step():
        (loss := model(**INPUTS)).backward()
        if call == "failing":
            torch.optim.SGD(model.parameters(), 1.0).step()
        return loss

    if call == "failing":
        with pytest.raises(RuntimeError, match="must not step an optimizer"):
            ff.compare(step)
    else:
        report = ff.compare(model, **INPUTS) if call == "module" else ff.compare(step)
        assert "gradients" in report.differences and report.least_cosine > 0.999, report
    assert everything_about(model) == before and model.norm.weight.grad is gradient


def test_a_stock_model_is_tried_frozen_and_stays_stock():
    model = encoders.build("Bert").eval()
    twin = copy.deepcopy(model)
    report = ff.compare(model, **INPUTS)
    assert_same(report, "last_hidden_state", "pooler_output")
    assert "frozen, for this comparison only" in str(report)
    assert not paths_in_order(model, "attention", **INPUTS)
    assert [vars(one).keys() for one in model.modules()] == [vars(o).keys() for o in twin.modules()]


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="module or a function, got str"):
        ff.compare("bert-base-uncased")
    with pytest.raises(TypeError, match="in place of an iterator"):
        ff.compare(list, iter("abc"))
    with pytest.raises(ValueError, match="returns no tensor"):
        ff.compare(lambda: None)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_peak_counts_memory_that_the_call_has_freed_again():
    peak = memory.peak_bytes(lambda: torch.ones(2**24, device=DEVICE).sum(), DEVICE)
    assert 2**26 - 2**21 < peak < 2**26 + 2**24
