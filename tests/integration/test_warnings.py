"""What was asked for by name, and does not happen, draws one warning with the reason."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import fastformer as ff
from tests.harness.device import ON_GPU

from . import seq2seq
from .encoders import IDS, INPUTS, LABELS, MASK, build, transformers


@contextmanager
def warns_once(pattern):
    with pytest.warns(UserWarning, match=pattern) as caught:
        yield
    assert len([one for one in caught if "fastformer" in str(one.message)]) == 1


def twice(function, *args, **kwargs):
    return function(*args, **kwargs), function(*args, **kwargs)


def hook(module):
    module.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("seq2seq_head", [False, True])
def test_fused_loss_under_trainers_label_smoothing(seq2seq_head, tmp_path):
    model = seq2seq.build("T5") if seq2seq_head else build("Bert", "ForMaskedLM")
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS.cpu()]
    if seq2seq_head:
        rows = [row | {"decoder_input_ids": row["labels"]} for row in rows]
    settings = transformers.TrainingArguments(
        tmp_path, label_smoothing_factor=0.1, max_steps=2, save_strategy="no", use_cpu=True
    )
    model = ff.accelerate(model.cpu(), fused_loss=True)
    with warns_once("fused_loss has no effect.*label_smoothing_factor"):
        transformers.Trainer(model, settings, train_dataset=rows).train()


def test_fused_loss_under_a_hooked_head():
    model = ff.accelerate(build("Bert", "ForMaskedLM"), fused_loss=True)
    hook(model.cls)
    with warns_once("fused_loss has no effect.*its cls is custom or has hooks"):
        assert twice(model, **INPUTS, labels=LABELS)[1].logits is not None


def test_fused_loss_with_an_adapter_on_the_output_layer():
    peft, model = pytest.importorskip("peft"), seq2seq.build("T5")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"]), model)
    ff.accelerate(model, fused_loss=True)
    with warns_once("fused_loss still makes logits, since the output layer is custom"):
        twice(model, **seq2seq.source("T5"), labels=seq2seq.LABELS)


def test_skip_padding_under_a_hook_and_under_a_head_that_reads_it():
    model = ff.accelerate(build("Bert"), skip_padding=True)
    hook(model.encoder.layer[0].output.dense)
    with warns_once("skip_padding has no effect.*a Linear is custom or has hooks"):
        twice(model, **INPUTS)
    model = ff.accelerate(build("Bert", "ForQuestionAnswering"), skip_padding=True)
    with warns_once("skip_padding has no effect.*head reads the padded positions"):
        twice(model, **INPUTS)


def test_skip_padding_under_a_dense_mask():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    model = ff.accelerate(nn.TransformerEncoder(layer, 1), skip_padding=True)
    with warns_once("skip_padding has no effect.*says more than padding"):
        twice(model, torch.randn(3, 12, 16), torch.randn(12, 12), (MASK.cpu() == 0) * -1e9)


def test_graphs_that_cannot_run():
    model = ff.accelerate(build("Bert"), graphs=True)
    with warns_once(f"graphs has no effect.*{'hidden states' if ON_GPU else 'not on a GPU'}"):
        twice(model, **INPUTS, output_hidden_states=True)


@torch.no_grad()
def test_freeze_when_the_original_forward_or_search_runs():
    model = ff.freeze(build("Bert"))
    with warns_once("freeze has no effect.*original forward runs.*selects layers"):
        twice(model, **INPUTS, output_hidden_states=[1])
    model = ff.freeze(seq2seq.build("T5"))
    with pytest.warns(UserWarning, match="freeze has no effect.*stock search runs.*use_cache"):
        model.generate(**seq2seq.source("T5"), max_new_tokens=2, use_cache=False)


def test_the_ordinary_cases_draw_no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fastformer")
        options = {"skip_padding": True, "fused_loss": True, "graphs": ON_GPU}
        model = ff.accelerate(build("Bert", "ForMaskedLM"), **options)
        model(**INPUTS, labels=LABELS).loss.backward()
        with torch.no_grad():
            model.eval()(**INPUTS, labels=LABELS), model(IDS), ff.freeze(model)(**INPUTS)
        model = ff.accelerate(seq2seq.build("Bart"), **options)
        model(**seq2seq.source("Bart"), labels=seq2seq.LABELS).loss.backward()
        ff.freeze(model).generate(**seq2seq.source("Bart"), max_new_tokens=2)
