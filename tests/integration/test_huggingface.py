import copy
import inspect
import pickle

import pytest
import torch

import fastformer as ff
from fastformer.engine import execute
from fastformer.integrations.huggingface import encoder
from tests.harness.compare import ATTENTION, EVERYTHING, NORM, check_module, randomized
from tests.harness.device import DEVICE
from tests.models.test_bert import IDS, KEPT, LABELS, MASK, SIZES, TARGETS

from .encoders import CLASSES, loss

transformers = pytest.importorskip("transformers")

INPUTS = {"input_ids": IDS, "attention_mask": MASK}
DISTILLED = {
    "vocab_size": 23,
    "dim": 16,
    "n_layers": 2,
    "n_heads": 2,
    "hidden_dim": 32,
    "initializer_range": 0.3,
}
DISTILLED |= dict.fromkeys(
    ["dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"], 0.0
)
HEADS = {
    "ForSequenceClassification": {"labels": CLASSES},
    "ForMaskedLM": {"labels": LABELS},
    "ForTokenClassification": {"labels": IDS % 2},
    "ForQuestionAnswering": {"start_positions": CLASSES, "end_positions": CLASSES + 2},
}


def build(family="Bert", head="ForSequenceClassification", **changes):
    config = getattr(transformers, f"{family}Config")(
        **(DISTILLED if family == "DistilBert" else SIZES) | changes
    )
    return randomized(getattr(transformers, family + head)(config))


def pair(*names, skip_padding=True, **changes):
    stock = build(*names, **changes)
    return ff.accelerate(copy.deepcopy(stock), skip_padding=skip_padding), stock


def fused_throughout(model, **inputs):
    return {step.op for step in ff.explain(model, **inputs)} >= {"attention", "add_norm"}


@pytest.mark.parametrize("family", ["Bert", "Roberta", "XLMRoberta", "DistilBert"])
@pytest.mark.parametrize("head", HEADS)
def test_skipping_padding_changes_no_loss_or_gradient(family, head):
    ours, stock = pair(family, head)
    check_module(ours, stock, INPUTS | HEADS[head], call=loss)
    assert fused_throughout(ours, **INPUTS)


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_a_classifier_finishes_only_position_0_unless_someone_sees_more(family, monkeypatch):
    ours, stock = pair(family)
    states, rows, run_stack = [], [], encoder.run_stack

    def counting(*args):
        out = run_stack(*args)
        rows.append(out.numel() // 16)
        return out

    monkeypatch.setattr(encoder, "run_stack", counting)
    torch.testing.assert_close(ours(IDS).logits, stock(IDS).logits)
    ours.base_model(IDS)
    ours.base_model.register_forward_hook(lambda module, args, out: states.append(out[0]))
    ours(IDS)
    assert rows == [3, 18, 18] and states[0].any(-1).all()


def test_the_other_heads():
    check_module(*pair("Bert", "ForPreTraining"), INPUTS | TARGETS, call=loss)
    check_module(
        *pair("Bert", "ForNextSentencePrediction"), INPUTS | {"labels": CLASSES}, call=loss
    )
    choices = {name: x[None] for name, x in INPUTS.items()} | {"labels": CLASSES[1:2]}
    check_module(*pair("Roberta", "ForMultipleChoice"), choices, call=loss)


@pytest.mark.parametrize("family, skip_padding", [("Bert", False), ("DistilBert", True)])
def test_on_the_kernels(family, skip_padding):
    inputs = INPUTS | {"labels": CLASSES}
    check_module(*pair(family, skip_padding=skip_padding), inputs, EVERYTHING, loss)


@pytest.mark.parametrize("skip_padding", [False, True])
def test_hidden_states_and_attentions(skip_padding):
    stock = build("Bert", "Model", attn_implementation="eager")
    flags = {"output_hidden_states": True, "output_attentions": True}
    expected = stock(**INPUTS, **flags)  # this leaves transformers' recording hooks behind
    ours = ff.accelerate(stock, skip_padding=skip_padding)
    states = [state * (KEPT if skip_padding else 1) for state in expected.hidden_states]
    torch.testing.assert_close(ours(**INPUTS, output_hidden_states=True).hidden_states, states)
    out = ours(IDS, MASK, **flags, return_dict=False)
    torch.testing.assert_close(
        out,
        (
            states[-1],
            expected.pooler_output,
            states,
            expected.attentions,
            expected.cross_attentions,
        ),
    )
    assert type(ours(IDS)) is type(expected) and fused_throughout(ours, **INPUTS)


def test_what_is_not_covered_goes_to_transformers():
    ours, stock = pair("Bert", "Model", skip_padding=False)
    for extra in (
        {"attention_mask": MASK[:, None, None].bool().expand(3, 1, 6, 6)},
        {"encoder_attention_mask": MASK},
    ):
        assert ff.explain(ours, IDS, **extra)[0].path == "transformers"
        torch.testing.assert_close(ours(IDS, **extra)[0], stock(IDS, **extra)[0])
    embeds = {"inputs_embeds": stock.get_input_embeddings()(IDS)}
    torch.testing.assert_close(ours(**embeds)[0], stock(**embeds)[0])


@pytest.mark.parametrize(
    "name", ["", ".attention.output", ".attention.self.key", ".output.LayerNorm"]
)
def test_hooks_take_effect(name):
    stock = build()
    stock.get_submodule(f"bert.encoder.layer.0{name}").register_forward_hook(
        lambda m, a, out: out.sin()
    )
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    check_module(ours, stock, INPUTS | {"labels": CLASSES}, call=loss)
    assert fused_throughout(ours, **INPUTS) == (name not in ("", ".attention.output"))


def test_other_models_and_instances_are_untouched():
    ours, stock = pair()
    assert type(stock.bert) is transformers.BertModel is not type(ours.bert)
    assert inspect.signature(ours.bert.forward) == inspect.signature(stock.bert.forward)
    other = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=23, n_embd=8, n_layer=1, n_head=1)
    )
    for model, reason in (
        (other, "it is not of a covered type"),
        (build(is_decoder=True), "is_decoder=True"),
    ):
        classes = [type(module) for module in model.modules()]
        with pytest.warns(UserWarning, match=f"nothing to accelerate.*{reason}"):
            ff.accelerate(model)
        assert [type(module) for module in model.modules()] == classes


def test_saving_copying_and_accelerating_twice(tmp_path):
    ours, stock = pair("Roberta", "ForMaskedLM")
    classes = [type(module) for module in ours.modules()]
    for twin in (ff.accelerate(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert [type(module) for module in twin.modules()] == classes
        assert ff.explain(twin, **INPUTS)[0].path == "packed"
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path).to(DEVICE)
    assert type(loaded) is type(stock) and loaded.config.architectures == ["RobertaForMaskedLM"]
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_with_the_same_dropout(reentrant, monkeypatch):
    model, _ = pair(hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2)

    def gradients():
        torch.manual_seed(1)
        model.zero_grad()
        steps = ff.explain(model, **INPUTS, output_hidden_states=True)
        loss(model, **INPUTS, labels=CLASSES, output_hidden_states=True).backward()
        assert steps[0].path == "packed"
        return [parameter.grad for parameter in model.parameters()]

    expected, calls = gradients(), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    run_layer = execute._run_section
    monkeypatch.setattr(execute, "_run_section", lambda *a: calls.append(1) or run_layer(*a))
    torch.testing.assert_close(gradients(), expected)
    assert len(calls) == 3 * 2  # explain, forward, and the recomputation of each layer


@pytest.mark.parametrize("accelerate_first", [False, True])
def test_lora(accelerate_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            task_type="SEQ_CLS", target_modules=["query", "value", "dense"], init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    base = build()
    stock, ours = adapted(copy.deepcopy(base)), copy.deepcopy(base)
    ours = (
        adapted(ff.accelerate(ours))
        if accelerate_first
        else ff.accelerate(adapted(ours), skip_padding=True)
    )
    check_module(ours, stock, INPUTS | {"labels": CLASSES}, (*ATTENTION, *NORM), loss)


def test_trainer_takes_the_same_steps(tmp_path):
    pytest.importorskip("accelerate")
    rows = [
        {"input_ids": i, "attention_mask": m, "labels": y}
        for i, m, y in zip(IDS.cpu(), MASK.cpu(), LABELS.cpu())
    ]
    models, results = pair("Bert", "ForMaskedLM"), []
    for model in models:
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, optim="sgd", learning_rate=0.1, report_to=[], disable_tqdm=True
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        results.append(
            torch.tensor([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
        )
    torch.testing.assert_close(*results)
    assert fused_throughout(models[0], **INPUTS)


def saved_with_tokenizer(model, folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqr"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


TEXTS = ["a b c d e f", "g", "h i j"]


def test_pipeline(tmp_path):
    classify = transformers.pipeline("text-classification", saved_with_tokenizer(build(), tmp_path))
    expected = classify(TEXTS, batch_size=3)
    ff.accelerate(classify.model, skip_padding=True)
    actual = classify(TEXTS, batch_size=3)
    assert [row["label"] for row in actual] == [row["label"] for row in expected]
    torch.testing.assert_close(
        *(torch.tensor([row["score"] for row in rows]) for rows in (actual, expected))
    )


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(saved_with_tokenizer(build("Bert", "Model"), tmp_path))
    expected = model.encode(TEXTS, convert_to_tensor=True)
    ff.accelerate(model, skip_padding=True)
    torch.testing.assert_close(model.encode(TEXTS, convert_to_tensor=True), expected)
    assert ff.explain(model, dict(INPUTS))[0].path == "packed"
