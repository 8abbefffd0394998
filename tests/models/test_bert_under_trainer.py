"""Our `BertForPreTraining` in the hands of transformers' `Trainer`, and from its checkpoints."""

import copy

import pytest
import torch

from fastformer.models import BertConfig, BertForPreTraining, BertModel
from fastformer.reference import tolerance
from tests.harness.compare import assert_within_tolerance
from tests.integration.encoders import CLASSES, CONFIGS, IDS, INPUTS, LABELS, build, transformers

pytest.importorskip("accelerate")


def trainer(model, folder, with_pairs, **options):
    batch = INPUTS | {"labels": LABELS} | ({"next_sentence_label": CLASSES} if with_pairs else {})
    rows = [{name: x[i].cpu() for name, x in batch.items()} for i in range(3)]
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, eval_steps=2, eval_strategy="steps", optim="sgd",
        learning_rate=0.1, report_to=[], disable_tqdm=True, load_best_model_at_end=True,
    )  # fmt: skip
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, **options)


@pytest.mark.unsimulated
@pytest.mark.parametrize("with_pairs", [False, True])
def test_it_saves_resumes_and_reports_an_evaluation_loss(with_pairs, tmp_path):
    model = BertForPreTraining(BertConfig(**CONFIGS["Bert"]))
    resumed, head = copy.deepcopy(model), model.cls.seq_relationship.weight.clone()
    whole = trainer(model, tmp_path, with_pairs)
    whole.train()
    trainer(resumed, tmp_path / "again", with_pairs).train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict())
    pairs = CLASSES if with_pairs else None
    expected = model.eval()(**INPUTS, labels=LABELS, next_sentence_label=pairs).loss
    assert whole.evaluate()["eval_loss"] == pytest.approx(expected.item())
    assert model.cls.seq_relationship.weight.cpu().equal(head) != with_pairs
    state, tied = resumed.state_dict(), resumed.bert.embeddings.word_embeddings.weight
    assert state["cls.predictions.decoder.weight"].data_ptr() == tied.data_ptr()


@pytest.mark.unsimulated
def test_metrics_get_both_heads_logits(tmp_path):
    def shapes(prediction):
        words, follows = prediction.predictions
        return {"words": words.shape[-1], "classes": follows.shape[-1]}

    model = BertForPreTraining(BertConfig(**CONFIGS["Bert"]))
    losses = []
    model.register_forward_hook(lambda module, args, out: losses.append(out.loss.item()))
    found = trainer(model, tmp_path, True, compute_metrics=shapes).evaluate()
    assert (found["eval_words"], found["eval_classes"]) == (23, 2) and [
        found["eval_loss"]
    ] == losses


def test_a_masked_lm_checkpoint_opens_with_a_fresh_pooler(tmp_path):
    stock = build("Bert", "ForMaskedLM").eval()
    stock.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks 4 .* Pass fresh_pooler=True"):
        BertForPreTraining.from_pretrained(tmp_path)
    ours = BertForPreTraining.from_pretrained(tmp_path, fresh_pooler=True).to(IDS.device)
    assert_within_tolerance(
        {"logits": ours(IDS).prediction_logits},
        lambda model: {"logits": model(IDS).logits},
        {"model": stock},
        tolerance.MODEL,
    )
    assert 0.2 < ours.bert.pooler.dense.weight.std() < 0.4
    assert BertModel.from_pretrained(tmp_path, fresh_pooler=True).pooler is not None


def test_a_fresh_pooler_excuses_no_other_weight_and_replaces_a_saved_one(tmp_path):
    stock = build("Bert").cpu()
    stock.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks .*cls\.predictions"):
        BertForPreTraining.from_pretrained(tmp_path, fresh_pooler=True)
    ours = BertModel.from_pretrained(tmp_path, fresh_pooler=True)
    assert not ours.pooler.dense.weight.equal(stock.pooler.dense.weight)
