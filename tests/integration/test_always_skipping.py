"""`skip_padding="always"`, under which no head counts the padding."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fastformer as ff
from tests.harness.compare import EVERYTHING, check_call, check_module

from . import seq2seq
from .encoders import ANSWERS, IDS, INPUTS, MASK, TEXT, loss, pair, paths, with_head

ALWAYS = {"skip_padding": "always"}


def over_real_positions(model, start_positions, end_positions, **inputs):
    out, padding = model(**inputs), inputs["attention_mask"] == 0
    logits = [x.masked_fill(padding, -torch.inf) for x in (out.start_logits, out.end_logits)]
    return sum(map(F.cross_entropy, logits, (start_positions, end_positions))) / 2


def check_answers(ours, stock, inputs, kernels=None):
    check_module(ours, stock, inputs | ANSWERS, kernels, loss, over_real_positions)
    real = inputs["attention_mask"] == 1
    for actual in ours(**inputs, return_dict=False)[:2]:
        assert (actual[~real] == torch.finfo(actual.dtype).min).all()
    check_call(ours, stock, lambda model: [x[real] for x in model(**inputs, return_dict=False)[:2]])
    assert paths(ours, "packing", **inputs) == {"packed"}


@pytest.mark.unsimulated
@pytest.mark.parametrize("family", with_head(TEXT, "ForQuestionAnswering"))
def test_question_answering(family):
    check_answers(*pair(family, "ForQuestionAnswering", ALWAYS), INPUTS)


def test_on_the_kernels_after_an_earlier_accelerate():
    ours, stock = pair("Bert", "ForQuestionAnswering")
    assert paths(ours, "packing", **INPUTS) == {"padded"}
    check_answers(ff.accelerate(ff.accelerate(ours, **ALWAYS)), stock, INPUTS, EVERYTHING)
    torch.testing.assert_close(ff.restore(ours)(**INPUTS), stock(**INPUTS))


@pytest.mark.parametrize("family", ["Bart", "T5"])
def test_the_question_answering_of_encoder_decoders(family):
    ours, stock = seq2seq.pair(family, "ForQuestionAnswering", "always", use_cache=False)
    check_answers(ours, stock, seq2seq.source(family))


def test_an_answer_on_the_padding_or_past_the_end_is_ignored():
    ours, _ = pair("Bert", "ForQuestionAnswering", ALWAYS)
    positions = torch.tensor([[3], [9], [50]], device=IDS.device)
    alone = loss(ours, input_ids=IDS[:1], start_positions=positions[0], end_positions=positions[0])
    together = loss(ours, **INPUTS, start_positions=positions, end_positions=positions)
    torch.testing.assert_close(together, alone)


def test_modernbert_scales_its_loss_by_the_count_of_items():
    ours, stock = pair("ModernBert", "ForQuestionAnswering", ALWAYS)
    scaled = loss(ours, **INPUTS, **ANSWERS, num_items_in_batch=6)
    torch.testing.assert_close(2 * scaled, over_real_positions(stock, **INPUTS, **ANSWERS))


@pytest.mark.parametrize("head", ["ForTokenClassification", "ForMaskedLM"])
def test_labels_on_the_padding_are_ignored(head):
    ours, stock = pair("Bert", head, ALWAYS)
    expected = loss(stock, **INPUTS, labels=(IDS % 2).masked_fill(MASK == 0, -100))
    torch.testing.assert_close(loss(ours, **INPUTS, labels=IDS % 2), expected)
    assert paths(ours, "packing", **INPUTS, labels=IDS % 2) == {"packed"}


def test_labels_under_a_decoders_mask_are_ignored():
    stock = seq2seq.build("Bart")
    ours, labels = ff.accelerate(copy.deepcopy(stock), **ALWAYS), seq2seq.LABELS.clamp(min=3)
    given = seq2seq.source("Bart") | {"decoder_attention_mask": seq2seq.REAL.long()}
    expected = loss(stock, **given, labels=labels.masked_fill(~seq2seq.REAL, -100))
    torch.testing.assert_close(loss(ours, **given, labels=labels), expected)


def test_a_summary_of_the_last_position_keeps_its_padding():
    ours, stock = pair("Electra", "ForMultipleChoice", ALWAYS, summary_type="last")
    choices = {name: x[None] for name, x in INPUTS.items()}
    torch.testing.assert_close(ours(**choices), stock(**choices))


def test_a_question_answering_head_of_the_users_is_warned_of():
    stock = pair("Bert", "ForQuestionAnswering")[1]

    class Own(type(stock)):
        def forward(self, **inputs):
            return super().forward(**inputs)

    with pytest.warns(UserWarning, match="keep the padding out of its softmax"):
        ff.accelerate(Own(stock.config), **ALWAYS)


def test_another_word_is_refused():
    with pytest.raises(ValueError, match="skip_padding must be False, True or 'always'"):
        pair("Bert", options={"skip_padding": "all"})
