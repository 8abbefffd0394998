"""BART, T5, Whisper and their like, forward and backward, against the stock models."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fastformer as ff
from tests.harness.compare import ATTENTION, GATED, NORM, check_module, differentiate
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.explained import paths_in_order, steps
from tests.harness.nodes import fused_nodes

from .seq2seq import CONFIGS, LABELS, PAD, REAL, SOURCE, build, pair, source, transformers
from .test_foreign_code import overheard

KERNELS = (*ATTENTION, *NORM) if ON_GPU else None
every_family = pytest.mark.parametrize("family", CONFIGS)
two_families = pytest.mark.parametrize("family", ["Bart", "MT5"])


def scores(model, **inputs):
    out = model(**inputs)
    return out.loss, out.logits * REAL[..., None]


def batch(family):
    return source(family) | {"labels": LABELS}


@every_family
def test_skipping_padding_changes_no_loss_real_logit_or_gradient(family):
    (ours, stock), inputs = pair(family), batch(family)
    gated = GATED if family == "MT5" else ()
    check_module(ours, stock, inputs, KERNELS and (*KERNELS, *gated), scores)
    assert not steps(ours, "model", **inputs)
    if ON_GPU:
        packed_stacks = 1 if family == "Whisper" else 2
        assert paths_in_order(ours, "packing", **inputs) == ["packed"] * packed_stacks
        assert fused_nodes(ours(**inputs).loss) == 4


@every_family
def test_by_default_every_output_is_stocks(family):
    def everything(model, **inputs):
        out = model(**inputs, output_hidden_states=True)
        return out.loss, out.logits, *out.encoder_hidden_states, *out.decoder_hidden_states

    check_module(*pair(family, skip_padding=False), batch(family), call=everything)


@every_family
def test_embeddings_in_place_of_ids_and_a_tuple_in_place_of_the_output(family):
    ours, stock = pair(family, skip_padding=False)
    inputs = source(family) | {"decoder_inputs_embeds": torch.randn(3, 5, 16).to(DEVICE)}
    if inputs.pop("input_ids", None) is not None:
        inputs["inputs_embeds"] = torch.randn(3, 7, 16).to(DEVICE)
    check_module(ours, stock, inputs | {"use_cache": False, "return_dict": False})


@pytest.mark.parametrize("states", [False, True])
def test_mbart_whose_config_asks_for_tuples(states):
    """Its base model follows the config, whatever the head passes to it."""
    ours, stock = pair("MBart")
    inputs = batch("MBart") | {"output_hidden_states": states, "use_cache": False}
    expected = ours(**inputs).to_tuple()
    ours.config.return_dict = stock.config.return_dict = False
    actual = ours(**inputs)
    assert type(actual) is tuple and len(actual) == len(stock(**inputs))
    torch.testing.assert_close(actual, expected)


def test_mbarts_tuple_keeps_the_attention_maps():
    ours, stock = pair("MBart", attn_implementation="eager", return_dict=False)
    inputs = batch("MBart") | {"output_attentions": True, "use_cache": False}
    actual, expected = [*ours(**inputs)], [*stock(**inputs)]
    logits, encoder_states = 1, 4
    actual[logits], expected[logits] = actual[logits][REAL], expected[logits][REAL]
    expected[encoder_states] = expected[encoder_states] * inputs["attention_mask"][..., None]
    torch.testing.assert_close(actual, expected)


@two_families
def test_the_output_layer_is_spared_the_padding_unless_someone_sees_it(family, monkeypatch):
    ours, stock = pair(family)
    inputs, heights, linear = batch(family), [], nn.functional.linear
    (call,) = overheard(ours, "lm_head", lambda model: heights.append(model(**inputs).logits))
    assert call[0].shape == (3, 5, 16) and not call[0][~REAL].any()
    monkeypatch.setattr(
        nn.functional, "linear", lambda x, *a: heights.append(len(x)) or linear(x, *a)
    )
    torch.testing.assert_close(ours(**inputs).logits, heights[0])
    assert heights[-1] == REAL.sum() + 1
    loss, logits = ours(**inputs, return_dict=False)[:2]
    torch.testing.assert_close((loss, logits), (stock(**inputs).loss, heights[0]))


@two_families
def test_holes_left_padding_and_labels_under_the_decoders_mask(family):
    """Packing must keep T5's distances across a hole."""
    mask = torch.tensor([[1, 0, 0, 1, 0, 1, 0], [0, 0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0]])
    own = torch.tensor([[1, 0, 0, 0, 0], [1, 0, 1, 0, 1], [1, 1, 1, 0, 0]])
    inputs = batch(family) | {
        "attention_mask": mask.to(DEVICE),
        "decoder_attention_mask": own.to(DEVICE),
    }
    ours, stock = pair(family)
    check_module(ours, stock, inputs, KERNELS, scores)
    assert paths_in_order(ours, "packing", **inputs) == ["packed"] * 2
    assert not ours(**inputs).encoder_last_hidden_state[mask == 0].any()


@pytest.mark.parametrize(
    "family, name",
    [
        (f, n)
        for f in ("Bart", "Whisper")
        for n in ("dropout", "attention_dropout", "activation_dropout")
    ],
)
def test_each_dropout_rate_at_1(family, name):
    check_module(*pair(family, **{name: 1.0}), batch(family), KERNELS, scores)


@pytest.mark.parametrize(
    "site",
    [
        "",
        "block.1.layer.0",
        "block.0.layer.1",
        "block.1.layer.2",
        "block.0.layer.2.DenseReluDense",
        "block.0.layer.0.SelfAttention",
        "block.1.layer.1.EncDecAttention",
    ],
)
def test_each_of_t5s_dropouts_at_1(site):
    models = pair("MT5")
    for model in models:
        owner = model.decoder.get_submodule(site)
        owner.dropout = nn.Dropout(1.0) if isinstance(owner.dropout, nn.Module) else 1.0
    check_module(*models, batch("MT5"), KERNELS, scores)


@pytest.mark.parametrize("family", ["Bart", "M2M100"])
def test_layer_drop_drops_what_stock_does_also_with_graphs(family):
    stock = build(family, encoder_layerdrop=0.5, decoder_layerdrop=0.5)
    ours, losses = ff.accelerate(copy.deepcopy(stock), skip_padding=True, graphs=True), set()
    for seed in range(6):
        results = []
        for model in (ours, stock):
            torch.manual_seed(seed)
            results.append(model(**batch(family)).loss)
        torch.testing.assert_close(*results)
        losses.add(results[0].item())
    assert len(losses) > 3


@two_families
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_with_the_same_dropout(family, reentrant):
    model, grads = pair(family, **{"dropout" if family == "Bart" else "dropout_rate": 0.1})[0], []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for recomputes in (True, False):
        # Layers that run apart draw their seeds apart, so both passes go through a checkpoint.
        if not recomputes:
            model._set_gradient_checkpointing(True, lambda function, *args: function(*args))
        model.zero_grad()
        torch.manual_seed(1)
        model(**batch(family)).loss.backward()
        grads.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*grads)
    assert not steps(model, "model", **batch(family))


def with_lora(model, names):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=names, init_lora_weights=False, task_type="SEQ_2_SEQ_LM"
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    "family, names", [("Bart", ["q_proj", "v_proj"]), ("MT5", ["k", "wi_1", "wo"])]
)
def test_lora(family, names):
    stock = with_lora(build(family), names)
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    check_module(ours, stock, batch(family), KERNELS, scores)
    assert paths_in_order(ours, "packing", **batch(family)) == ["packed"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Bart", "MT5", "Whisper"])
def test_graphs_and_autocast(family):
    (ours, stock), inputs = pair(family), batch(family)
    for name, parameter in (*ours.named_parameters(), *stock.named_parameters()):
        if name.endswith("k_proj.bias"):  # its gradient is rounding alone: see docs/limits.md
            parameter.requires_grad_(False)
    with torch.autocast("cuda", torch.bfloat16):
        check_module(ours, stock, inputs, KERNELS, scores)
    ff.accelerate(ours, graphs=True)
    for _ in range(2):
        check_module(ours, stock, inputs, (), scores)
    assert paths_in_order(ours, "graph", **inputs) == ["replayed"] * 2


@pytest.mark.gpu
def test_t5s_position_bias_may_train_alone():
    models = pair("T5")
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("relative_attention_bias" in name)
    assert len(check_module(*models, batch("T5"), KERNELS, scores)) == 4


@pytest.mark.parametrize("keeps_float32", [False, True])
@pytest.mark.parametrize("family", ["T5", "MT5"])
@torch.no_grad()
def test_t5_in_float16_survives_an_overflow_as_stock_does(family, keeps_float32):
    stock = build(family).half()
    for name, module in stock.named_modules():
        if name.endswith("layer.0.SelfAttention.o") or name.endswith("wo"):
            module.weight.mul_(3e4 / module.weight.abs().max())
        if name.endswith("layer.0.SelfAttention.v"):
            module.weight.mul_(4)
        if keeps_float32 and name.endswith("wo"):
            module.float()
    ours, overflows = ff.accelerate(copy.deepcopy(stock)), []
    first = stock.encoder.block[0].layer[0]
    with first.register_forward_hook(lambda m, args, out: overflows.append(out[0].isinf().any())):
        expected = stock.encoder(**source(family), output_hidden_states=True)
    actual = ours.encoder(**source(family), output_hidden_states=True)
    assert overflows == [True] and not steps(ours.encoder, "model", **source(family))
    assert [x.dtype for x in actual.hidden_states] == [x.dtype for x in expected.hidden_states]
    state, wanted = actual.hidden_states[1].float(), expected.hidden_states[1].float()
    assert state.isfinite().all() and (state - wanted).norm() < 0.01 * wanted.norm()


def test_a_pre_norm_encoder_clamps_in_float16():
    ours, stock = (model.half().model.encoder for model in pair("MBart", skip_padding=False))
    for model in (ours, stock):
        model.layers[0].fc2.bias.data[3] = 65504
    states = [
        m(**source("MBart"), output_hidden_states=True).hidden_states[1] for m in (ours, stock)
    ]
    assert torch.equal(states[0][..., 3], states[1][..., 3]) and states[0].max() == 64512


@two_families
def test_a_cache_is_returned_wherever_a_next_step_may_follow(family):
    ours, stock = (model.eval() for model in pair(family))
    inputs = source(family) | {"decoder_input_ids": SOURCE[:, :2]}
    caches = [model(**inputs).to_tuple()[1] for model in (ours, stock)]
    name = next(name for name in ("cache", "past_key_values") if name in [*stock(**inputs)])
    inputs["decoder_input_ids"] = SOURCE[:, 2:3]
    results = [
        model(**inputs, **{name: cache}).logits for model, cache in zip((ours, stock), caches)
    ]
    torch.testing.assert_close(*results)
    assert "use_cache=False" in steps(ours, "model", **inputs)[0].reason
    assert not steps(ours, "model", **inputs, use_cache=False)


@pytest.mark.parametrize("family", ["Bart", "MT5", "Whisper"])
def test_every_module_inside_is_called_as_in_transformers(family):
    ours, stock = pair(family, skip_padding=False)
    inputs = batch(family) | {"use_cache": False}
    names = [n for n, m in stock.named_modules() if n and not isinstance(m, nn.ModuleList)]
    for name in [name for name in names if ".1." not in name.replace("layer.1", "")]:
        heard = [overheard(model, name, lambda m: m(**inputs)) for model in (ours, stock)]
        heard = [[[*call.values()] for call in calls] for calls in heard]
        torch.testing.assert_close(*heard, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize(
    "family, head, labels",
    [
        ("Bart", "ForSequenceClassification", {"labels": [0, 1, 1]}),
        (
            "Bart",
            "ForQuestionAnswering",
            {"start_positions": [0, 1, 1], "end_positions": [2, 2, 3]},
        ),
        ("T5", "ForTokenClassification", {"labels": (SOURCE % 2).tolist()}),
    ],
)
def test_other_heads_keep_their_loss(family, head, labels):
    inputs = source(family) | {name: torch.tensor(x, device=DEVICE) for name, x in labels.items()}
    if family == "Bart":
        inputs["decoder_attention_mask"] = (SOURCE > 2).long()
    check_module(*pair(family, head), inputs, call=lambda model, **x: model(**x).loss)


def test_t5s_encoder_alone():
    real = (SOURCE != PAD)[..., None]
    check_module(
        *pair("T5", "EncoderModel"), source("T5"), KERNELS, lambda m, **x: m(**x)[0] * real
    )


@two_families
def test_saving_pickling_and_restoring(family, tmp_path):
    ours, stock = (model.eval() for model in pair(family))
    expected = differentiate(lambda: scores(stock, **batch(family)), {}, stock.named_parameters())
    ours.generate(**source(family), max_new_tokens=6)
    ours.save_pretrained(tmp_path)
    saved = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path).to(DEVICE)
    for model in (saved, pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        torch.testing.assert_close(model(**batch(family)).loss, expected["output 0"])
    assert b"fastformer" not in pickle.dumps(ff.restore(ours))


@two_families
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_seq2seq_trainer_trains_and_predicts_with_generate(family, label_smoothing, tmp_path):
    stock = build(family)
    inputs = batch(family)
    inputs["decoder_input_ids"] = stock.prepare_decoder_input_ids_from_labels(LABELS)
    rows = [{name: x[i].cpu() for name, x in inputs.items()} for i in range(3)]

    def run(model):
        arguments = transformers.Seq2SeqTrainingArguments(
            tmp_path, max_steps=3, optim="sgd", learning_rate=0.1, per_device_train_batch_size=2,
            predict_with_generate=True, generation_num_beams=2, generation_max_length=7,
            label_smoothing_factor=label_smoothing, save_strategy="no", report_to=[],
            disable_tqdm=True,
        )  # fmt: skip
        arguments._n_gpu = min(arguments.n_gpu, 1)
        trainer = transformers.Seq2SeqTrainer(model, arguments, train_dataset=rows)
        loss, found = trainer.train().training_loss, trainer.predict(rows)
        return torch.tensor([loss, found.metrics["test_loss"]]), found.predictions

    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True, graphs=True)
    torch.testing.assert_close(run(ours), run(stock))


@pytest.mark.unsimulated
@two_families
def test_compiling_gives_one_graph(family):
    ours, stock = pair(family)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(scores(model, **batch(family)) for model in (compiled, stock)))
