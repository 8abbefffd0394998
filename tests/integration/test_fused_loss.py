"""`accelerate(model, fused_loss=True)` beside stock's loss."""

import copy

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer.integrations.huggingface import encoder
from tests.harness.compare import EVERYTHING, LOSS, check_module

from . import seq2seq
from .encoders import CLASSES, IDS, INPUTS, LABELS, TEXT, build, loss, pair, paths, transformers

FUSED = {"fused_loss": True}
LABELLED = INPUTS | {"labels": LABELS}


def seq2seq_pair(family, **options):
    stock = seq2seq.build(family)
    return ff.accelerate(copy.deepcopy(stock), **FUSED, **options), stock


@pytest.mark.unsimulated
@pytest.mark.parametrize("family", TEXT)
def test_masked_lm_heads(family):
    ours, stock = pair(family, "ForMaskedLM", FUSED)
    check_module(ours, stock, LABELLED, call=loss)
    out = ours(**LABELLED)
    assert type(out) is type(stock(**LABELLED)) and [*out] == ["loss"]
    assert paths(ours, "packing", **LABELLED) == {"packed"}


@pytest.mark.parametrize("family", seq2seq.CONFIGS)
@pytest.mark.parametrize("skip_padding", [False, True])
def test_sequence_to_sequence_heads(family, skip_padding):
    ours, stock = seq2seq_pair(family, skip_padding=skip_padding)
    given = seq2seq.source(family) | {"labels": seq2seq.LABELS}
    check_module(ours, stock, given, call=loss)
    assert [*ours(**given)] == ["loss", "encoder_last_hidden_state"]
    assert ours.eval()(**given).logits.shape == (3, 5, 29)


@pytest.mark.parametrize(
    "labels",
    [LABELS, LABELS.where(IDS % 2 == 0, -100).roll(1, 1), IDS],
    ids=["at position 0", "not at position 0", "on padding too"],
)
def test_the_pre_training_head_on_the_kernels(labels):
    ours, stock = pair("Bert", "ForPreTraining", FUSED)
    given = INPUTS | {"labels": labels, "next_sentence_label": CLASSES}

    def call(model, **given):
        out = model(**given)
        return out.loss, out.seq_relationship_logits

    check_module(ours, stock, given, (*EVERYTHING, *LOSS), call)
    assert ours(**given).prediction_logits is None
    assert ours(**INPUTS, labels=labels).loss is None  # as in transformers


@pytest.mark.parametrize("graphs", [False, True])
def test_bart_and_modernbert_on_the_kernels(graphs):
    given = seq2seq.source("Bart") | {"labels": seq2seq.LABELS}
    check_module(*seq2seq_pair("Bart", skip_padding=True, graphs=graphs), given, LOSS, loss)
    models = pair("ModernBert", "ForMaskedLM", FUSED | {"graphs": graphs})
    check_module(*models, LABELLED, LOSS, loss)
    assert paths(models[0], "graph", **LABELLED) == ({"replayed"} if graphs else set())


def test_the_last_layer_finishes_only_the_scored_rows(monkeypatch):
    rows, run_stack = [], encoder.run_stack
    monkeypatch.setattr(encoder, "run_stack", lambda *a: rows.append(a[3].rows) or run_stack(*a))
    pair("Bert", "ForMaskedLM", FUSED)[0](**LABELLED)
    assert len(rows[0]) == (LABELS != -100).sum()


def test_evaluation_and_calls_without_labels_return_logits():
    ours, stock = pair("Bert", "ForMaskedLM", FUSED)
    torch.testing.assert_close(ours(**INPUTS), stock(**INPUTS))
    torch.testing.assert_close(ours.eval()(**LABELLED), stock.eval()(**LABELLED))
    assert ff.restore(ours).train()(**LABELLED).logits is not None


@pytest.mark.parametrize("family, count", [("Bert", 50), ("ModernBert", None), ("ModernBert", 50)])
def test_no_label_at_all_gives_stocks_loss_and_gradients(family, count):
    results = []
    for model in pair(family, "ForMaskedLM", FUSED):
        out = model(**INPUTS, labels=LABELS * 0 - 100, num_items_in_batch=count)
        assert (out.logits is None) == (not results)
        results.append((out.loss, torch.autograd.grad(out.loss, [*model.parameters()])))
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("family", ["Bert", "ModernBert", "MPNet", "T5"])
def test_trainer_accumulates_to_the_same_weights(family, tmp_path):
    pytest.importorskip("accelerate")
    if family == "T5":
        models, batch = seq2seq_pair(family), seq2seq.source(family) | {"labels": seq2seq.LABELS}
    else:
        models, batch = pair(family, "ForMaskedLM", FUSED), LABELLED
    rows, results = [{name: x[i % 3].cpu() for name, x in batch.items()} for i in range(8)], []
    steps = []
    models[0].register_forward_hook(
        lambda model, args, out: steps.append((model.training, "logits" in out))
    )
    for model in models:
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, optim="sgd", learning_rate=0.1, report_to=[], disable_tqdm=True,
            per_device_train_batch_size=1, gradient_accumulation_steps=3, save_strategy="no",
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        losses = torch.tensor([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
        results.append((losses, model.state_dict()))
    torch.testing.assert_close(*results)
    assert {*steps} == {(True, False), (False, True)}


def test_the_loss_has_stocks_dtype():
    for family in ("Bert", "ModernBert"):
        ours, stock = (model.cpu().bfloat16() for model in pair(family, "ForMaskedLM", FUSED))
        given = {name: x.cpu() for name, x in LABELLED.items()}
        assert loss(ours, **given).dtype == loss(stock, **given).dtype


@pytest.mark.parametrize(
    "name, has_logits",
    [
        ("bert", False),
        ("bert.encoder.layer.1", False),
        ("cls", True),
        ("cls.predictions.decoder", True),
    ],
)
def test_hooks_see_what_they_see_in_stock(name, has_logits):
    (ours, stock), seen = pair("Bert", "ForMaskedLM", FUSED), []
    for model in (ours, stock):
        model.get_submodule(name).register_forward_hook(lambda m, args, out: seen.append(out[0]))
    out, expected = ours(**LABELLED), stock(**LABELLED)
    torch.testing.assert_close((out.loss, seen[0]), (expected.loss, seen[1]))
    assert (out.logits is not None) == has_logits


def test_hidden_states_come_whole():
    given = seq2seq.source("T5") | {"labels": seq2seq.LABELS}
    for models, batch in (
        (pair("Bert", "ForMaskedLM", FUSED), LABELLED),
        (seq2seq_pair("T5"), given),
    ):
        out, expected = (model(**batch, output_hidden_states=True) for model in models)
        assert out.logits is None and len(out) >= 2
        torch.testing.assert_close(dict(out), {name: expected[name] for name in out})


def test_a_loss_of_the_users_is_kept():
    distilled, modern = (pair(name, "ForMaskedLM", FUSED) for name in ("DistilBert", "ModernBert"))
    for first, second in zip(distilled, modern):
        first.mlm_loss_fct = nn.CrossEntropyLoss(label_smoothing=0.3)
        second.loss_function = lambda logits, labels, **options: logits.square().mean()
    for ours, stock in (distilled, modern):
        torch.testing.assert_close(loss(ours, **LABELLED), loss(stock, **LABELLED))
        assert paths(ours, "loss", **LABELLED) == {"transformers"}


def test_lora_on_the_output_layer():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["query", "decoder"], init_lora_weights=False)
    stock = peft.get_peft_model(build("Bert", "ForMaskedLM", tie_word_embeddings=False), config)
    ours = ff.accelerate(copy.deepcopy(stock), **FUSED)
    check_module(ours, stock, LABELLED, call=loss)
    assert ours(**LABELLED).logits is None


def test_a_bad_label_is_named_and_a_model_without_such_a_head_is_warned_of():
    with pytest.raises(ValueError, match="is 23, but there are 23 words"):
        pair("Bert", "ForMaskedLM", FUSED)[0](**INPUTS, labels=LABELS.where(LABELS < 0, 23))
    with pytest.warns(UserWarning, match="fused_loss has no effect"):
        pair("Bert", "ForTokenClassification", FUSED)


def trainers_loss(model, labels, num_items_in_batch=None, **inputs):
    """As Trainer takes it with a `label_smoothing_factor` of 0.2."""
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)
    smoother = transformers.trainer_pt_utils.LabelSmoother(0.2)
    return smoother(model(**inputs), labels, num_items_in_batch=num_items_in_batch)


def smoothed_case(family, **options):
    if family in seq2seq.CONFIGS:
        stock, given = seq2seq.build(family), seq2seq.source(family) | {"labels": seq2seq.LABELS}
    else:
        sparse = {"sparse_prediction": True} if family == "ModernBert" else {}
        stock, given = build(family, "ForMaskedLM", **sparse), LABELLED
    return ff.accelerate(copy.deepcopy(stock), **FUSED, **options), stock, given


@pytest.mark.parametrize("count", [None, 20])
@pytest.mark.parametrize("family", ["Bert", "ModernBert", "Bart"])
def test_label_smoothing_is_trainers_in_either_mode_and_on_either_route(family, count):
    ours, stock, given = smoothed_case(family, label_smoothing=0.2)
    given = given | {"num_items_in_batch": count}
    expected = trainers_loss(stock, **given)
    weights = [[*model.parameters()] for model in (ours, stock)]
    grads = [torch.autograd.grad(*one) for one in zip((loss(ours, **given), expected), weights)]
    torch.testing.assert_close(*grads)
    assert ours(**given).logits is None
    torch.testing.assert_close(loss(copy.deepcopy(ours).eval(), **given), expected)
    ours.get_output_embeddings().register_forward_hook(lambda *args: None)
    with pytest.warns(UserWarning, match="fused_loss"):
        torch.testing.assert_close(ours.train()(**given, return_dict=False)[0], expected)


@pytest.mark.parametrize("family", ["Bert", "ModernBert", "T5"])
def test_predicted_tokens_stand_in_for_the_logits(family):
    ours, stock, given = smoothed_case(family, predicted_tokens=True)
    labels, inputs = given["labels"], {k: x for k, x in given.items() if k != "labels"}
    logits = stock(**given if family == "T5" else inputs).logits
    expected = logits.argmax(-1).masked_fill(labels == -100, -100)

    def check(**options):
        out = ours(**given, **options)
        assert out.logits is None and torch.equal(out.predicted_tokens, expected)
        assert isinstance(out, type(stock(**given))) and out.to_tuple()[1] is out.predicted_tokens
        torch.testing.assert_close(out.loss, loss(stock, **given))

    check(), check(output_hidden_states=True)
    ours.eval()
    check()
    assert paths(ours, "linear_cross_entropy", **given)
    ours.get_output_embeddings().register_forward_hook(lambda *args: None)
    with pytest.warns(UserWarning, match="fused_loss"):
        check()
    assert ff.accelerate(ours)(**given).logits is None
    assert ff.accelerate(ours, predicted_tokens=False)(**given).logits is not None


def test_the_pre_training_head_smooths_its_tokens_alone():
    options = FUSED | {"label_smoothing": 0.2, "predicted_tokens": True}
    ours, stock = pair("Bert", "ForPreTraining", options)
    given, out = LABELLED | {"next_sentence_label": CLASSES}, stock(**INPUTS)
    entropy = nn.functional.cross_entropy
    expected = entropy(out.prediction_logits.flatten(0, 1), LABELS.flatten(), label_smoothing=0.2)
    for _ in range(2):
        actual = ours(**given)
        torch.testing.assert_close(actual.loss, expected + entropy(out[1], CLASSES))
        assert [*actual] == ["loss", "predicted_tokens", "seq_relationship_logits"]
        ours.cls.register_forward_hook(lambda *args: None)


@pytest.mark.unsimulated
def test_under_trainer_with_accumulation_and_a_metric(tmp_path):
    rows = [dict(zip(LABELLED, row)) for row in zip(*[x.cpu() for x in LABELLED.values()])] * 2

    def run(model, tokens_of, **options):
        def metric(found):
            labelled = found.label_ids != -100
            return {"sum": int(tokens_of(found.predictions)[labelled].sum())}

        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, optim="sgd", learning_rate=0.1, per_device_train_batch_size=2,
            gradient_accumulation_steps=2, report_to=[], disable_tqdm=True, save_strategy="no",
            **options,
        )  # fmt: skip
        arguments._n_gpu = min(arguments.n_gpu, 1)  # its own smoothed loss grows with their number
        trainer = transformers.Trainer(model, arguments, None, rows, rows, compute_metrics=metric)
        trainer.train()
        results = trainer.evaluate()
        return torch.tensor(results["eval_loss"]), results["eval_sum"], model.state_dict()

    ours, stock, _ = smoothed_case("Bert", label_smoothing=0.2, predicted_tokens=True)
    expected = run(stock, lambda logits: logits.argmax(-1), label_smoothing_factor=0.2)
    torch.testing.assert_close(run(ours, lambda tokens: tokens), expected)


@pytest.mark.unsimulated
def test_an_encoder_decoders_tokens_come_first_among_trainers_predictions(tmp_path):
    ours, _, given = smoothed_case("Bart", predicted_tokens=True)
    rows = [dict(zip(given, row)) for row in zip(*[x.cpu() for x in given.values()])]
    arguments = transformers.Seq2SeqTrainingArguments(tmp_path, report_to=[], disable_tqdm=True)
    predictions = transformers.Seq2SeqTrainer(ours, arguments).predict(rows).predictions
    assert predictions[0].tolist() == ours(**given).predicted_tokens.tolist()


def test_label_smoothing_refuses_to_replace_a_custom_loss(monkeypatch):
    ours, stock, given = smoothed_case("ModernBert")
    ff.accelerate(ours.eval(), label_smoothing=0.2)
    ours.loss_function = lambda logits, *args, **options: logits.sum()
    with pytest.raises(ValueError, match="custom loss function"):
        ours(**given)
    assert (out := ff.accelerate(ours, label_smoothing=0)(**given)).loss == out.logits.sum()

    ours, stock, given = smoothed_case("Bart", label_smoothing=0.2)
    forward = type(stock).forward
    monkeypatch.setattr(type(stock), "forward", lambda *args, **named: forward(*args, **named))
    with pytest.raises(ValueError, match="patched forward"):
        ours.eval()(**given)


def test_the_options_need_a_fused_loss_and_the_warning_names_one():
    with pytest.raises(ValueError, match="need fused_loss=True"):
        ff.accelerate(build("Bert", "ForMaskedLM"), label_smoothing=0.1)
    with pytest.raises(ValueError, match="label_smoothing must be between 0 and 1"):
        ff.accelerate(build("Bert", "ForMaskedLM"), **FUSED, label_smoothing=2)
    with pytest.raises(ValueError, match="need transformers' masked-LM"):
        ff.accelerate(build("Bert"), **FUSED, predicted_tokens=True)
    with pytest.warns(UserWarning, match="pass label_smoothing to fastformer.accelerate"):
        ff.accelerate(build("Bert", "ForMaskedLM"), **FUSED)(**INPUTS)
