"""The encoders other than BERT, beside stock."""

import copy
import functools
import pickle
import sys
from unittest import mock

import pytest
import torch

import fastformer as ff
from fastformer.engine import execute
from tests.harness.compare import EVERYTHING, GATED_LAYER, check_call, check_module, randn

from .encoders import (
    ANSWERS,
    CLASSES,
    IDS,
    IMAGE,
    INPUTS,
    LABELS,
    MASK,
    build,
    check,
    inputs,
    loss,
    pair,
    paths,
    transformers,
    with_head,
)

NOMIC = with_head(["NomicBert", "Gte"])
TEXT = ["ModernBert", "MPNet", "Electra", "Camembert", "Albert", "DebertaV2", *NOMIC]
HEADS = {
    "ForSequenceClassification": {"labels": CLASSES},
    "ForMaskedLM": {"labels": LABELS},
    "ForTokenClassification": {"labels": IDS % 2},
    "ForQuestionAnswering": ANSWERS,
}
ROTARY = (*GATED_LAYER, "rotate_heads")


def classifier(family):
    return "ForImageClassification" if family in IMAGE else "ForSequenceClassification"


@pytest.mark.unsimulated
@pytest.mark.parametrize(
    "family, head", [(family, head) for head in HEADS for family in with_head(TEXT, head)]
)
def test_skipping_padding_changes_no_loss_or_gradient(family, head):
    ours, stock = pair(family, head)
    check(ours, stock, INPUTS | HEADS[head], call=loss)


@pytest.mark.parametrize(
    "family, changes",
    [
        *[(family, {}) for family in with_head(TEXT, "ForMultipleChoice")],
        ("ModernBert", {"classifier_pooling": "mean"}),
        ("Electra", {"summary_type": "mean"}),
        ("Electra", {"summary_type": "last"}),
    ],
)
def test_multiple_choice(family, changes):
    choices = {name: x[None] for name, x in INPUTS.items()} | {"labels": CLASSES[1:2]}
    check(*pair(family, "ForMultipleChoice", **changes), choices, call=loss)


def test_electras_discriminator_skips_the_padding_that_has_a_label():
    ours, stock = pair("Electra", "ForPreTraining")
    check(ours, stock, INPUTS | {"labels": IDS % 2}, call=loss)
    assert paths(ours, "packing", **INPUTS, labels=IDS % 2) == {"packed"}


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_modernberts_classifier_skips_padding_without_being_asked(pooling):
    ours, stock = pair("ModernBert", "ForSequenceClassification", {}, classifier_pooling=pooling)
    check(ours, stock, INPUTS | {"labels": CLASSES}, call=loss)
    assert paths(ours, "packing", **INPUTS) == {"packed"}


@pytest.mark.parametrize(
    "family, changes, kernels",
    [
        ("ModernBert", {}, ROTARY),
        ("ModernBert", {"attention_bias": True, "mlp_bias": True, "norm_bias": True}, ROTARY),
        *[(family, {}, ROTARY) for family in NOMIC],
        ("MPNet", {}, EVERYTHING),
        ("Albert", {}, EVERYTHING),
        ("ViT", {}, EVERYTHING),
        ("Dinov2", {}, EVERYTHING),
        ("Dinov2", {"use_swiglu_ffn": True, "qkv_bias": False}, GATED_LAYER),
        ("Dinov2WithRegisters", {}, EVERYTHING),
    ],
)
@pytest.mark.parametrize("path", ["reference", "kernels"])
def test_a_classifier(family, changes, kernels, path):
    ours, stock = pair(family, classifier(family), **changes)
    given = inputs(family) | {"labels": CLASSES}
    check(ours, stock, given, kernels if path == "kernels" else None, loss)
    assert not paths(ours, "model", **given)


@pytest.mark.parametrize("family, kernels", [("ModernBert", ROTARY), ("Dinov2", EVERYTHING)])
def test_every_position_under_autocast_on_the_kernels(family, kernels):
    ours, stock = pair(family, options={})
    ours.requires_grad_(family == "ModernBert"), stock.requires_grad_(family == "ModernBert")
    for model in (ours, stock):
        for name, parameter in model.named_parameters():
            parameter.requires_grad |= "lambda1" in name  # the scales alone may train too
    with torch.autocast("cuda", torch.bfloat16, torch.cuda.is_available()):
        check(ours, stock, inputs(family), kernels)


@pytest.mark.parametrize("family", TEXT + IMAGE)
def test_hidden_states_attentions_and_tuples(family):
    ours, stock = pair(family, options={}, attn_implementation="eager")
    given = {"input_ids": IDS} if family == "ModernBert" else inputs(family)
    given = given | {"output_hidden_states": True, "output_attentions": True}
    for as_dict in (True, False):
        actual, expected = (model(**given, return_dict=as_dict) for model in (ours, stock))
        assert type(actual) is type(expected)
        assert len(actual) == len(expected)
        check_call(ours, stock, **given, return_dict=as_dict)
    assert not paths(ours, "model", **given)


@pytest.mark.parametrize("family, tied", [("ModernBert", False), ("ViT", True)])
def test_the_config_chooses_whether_the_last_state_is_normed(family, tied):
    ours, stock = pair(family, options={}, tie_last_hidden_states=tied)
    given = inputs(family) | {"output_hidden_states": True}
    check_call(ours, stock, **given)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForMaskedLM"])
def test_mpnets_heads_give_stocks_tuples(head):
    ours, stock = pair("MPNet", head, {})
    given = INPUTS | HEADS[head] | {"return_dict": False, "output_hidden_states": True}
    check_call(ours, stock, **given)
    assert len(ours.mpnet(IDS, return_dict=False)) == len(stock.mpnet(IDS, return_dict=False))


def test_mpnet_beyond_the_reach_of_its_bias():
    ours, stock = pair("MPNet", max_position_embeddings=200)
    check(ours, stock, {"input_ids": IDS[:1].repeat(1, 13)})


def test_modernbert_follows_given_positions_and_stretched_angles():
    ropes = {
        "full_attention": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0},
        "sliding_attention": {"rope_type": "linear", "rope_theta": 10.0, "factor": 2.0},
    }
    ours, stock = pair("ModernBert", "ForMaskedLM", rope_parameters=ropes)
    given = INPUTS | {"labels": LABELS, "position_ids": (IDS % 4).cumsum(1)}
    check(ours, stock, given, call=loss)
    assert paths(ours, "packing", **given) == {"packed"}


@pytest.mark.parametrize("family", NOMIC)
def test_nomic_and_gte_follow_given_positions_token_types_and_stretched_angles(family):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
    changes = {"rope_parameters": rope, "type_vocab_size": 2, "max_position_embeddings": 16}
    ours, stock = pair(family, "ForMaskedLM", **changes)
    given = INPUTS | {"labels": LABELS, "position_ids": (IDS % 9).cumsum(1)}
    assert given["position_ids"].max() > stock.config.max_position_embeddings
    check(ours, stock, given | {"token_type_ids": IDS % 2}, call=loss)
    assert paths(ours, "packing", **given) == {"packed"}


@pytest.mark.parametrize("family", NOMIC)
@pytest.mark.parametrize("change", ["fewer layers", "a hook"])
def test_what_nomic_and_gte_do_in_another_way_goes_to_transformers(family, change):
    ours, stock = pair(family)
    ours(IDS)
    for model in (ours, stock):
        if change == "a hook":
            model.rotary_emb.register_forward_hook(lambda module, args, out: out[::-1])
        else:
            model.config.num_hidden_layers = 1
    assert paths(ours, "model", input_ids=IDS) == {"transformers"}
    torch.testing.assert_close(ours(IDS), stock(IDS))


def test_eager_modernbert_keeps_its_loss_where_padding_sees_no_key():
    ours, stock = pair("ModernBert", "ForQuestionAnswering", attn_implementation="eager")
    torch.testing.assert_close(loss(ours, **INPUTS, **ANSWERS), loss(stock, **INPUTS, **ANSWERS))


def test_modernbert_takes_a_config_that_names_no_positions():
    check(*pair("ModernBert", position_embedding_type="sans_pos"), {"input_ids": IDS})


def test_modernbert_with_windows_alone():
    check(*pair("ModernBert", layer_types=["sliding_attention"] * 3), {"input_ids": IDS})


@pytest.mark.parametrize("change", ["hook", "apply_rotary_pos_emb", "rotate_half", "window"])
def test_what_modernbert_does_in_another_way_goes_to_transformers(change, monkeypatch):
    ours, stock = pair("ModernBert")
    for model in (ours, stock):
        if change == "hook":
            model.rotary_emb.register_forward_hook(lambda module, args, out: out[::-1])
        elif change == "window":
            model.config.local_attention = 8
    if function := getattr(home := sys.modules[type(stock).__module__], change, None):
        swapped = functools.wraps(function)(
            lambda x, *rest, **options: function(-x, *rest, **options)
        )
        monkeypatch.setattr(home, change, swapped)
    assert paths(ours, "model", input_ids=IDS) == {"transformers"}
    torch.testing.assert_close(ours(IDS), stock(IDS))


@pytest.mark.parametrize("family", ["Bert", "Electra"])
def test_is_causal_and_masks_of_the_users_are_left_to_transformers(family):
    ours, stock = pair(family, options={})
    torch.testing.assert_close(ours(**INPUTS, is_causal=True), stock(**INPUTS, is_causal=True))
    for model in (ours, stock):
        model._create_attention_masks = lambda **given: (None, None)
    torch.testing.assert_close(ours(**INPUTS), stock(**INPUTS))


@pytest.mark.parametrize("on_the_class", [False, True])
@pytest.mark.parametrize(
    "family, method",
    [("Bert", "feed_forward_chunk"), ("DistilBert", "ff_chunk"), ("Albert", "ff_chunk")],
)
def test_a_patched_feed_forward_step_is_run(family, method, on_the_class, monkeypatch):
    ours, stock = pair(family)
    before = ours(IDS)[0]
    for model in (stock,) if on_the_class else (ours, stock):
        owner = next(one for one in model.modules() if hasattr(one, method))
        monkeypatch.setattr(type(owner) if on_the_class else owner, method, lambda *x: -2 * x[-1])
    torch.testing.assert_close(ours(IDS), stock(IDS))
    assert not torch.allclose(ours(IDS)[0], before)


def test_vit_with_masked_patches_and_another_size():
    ours, stock = pair("ViT", "ForMaskedImageModeling", encoder_stride=4)
    check(ours, stock, inputs("ViT") | {"bool_masked_pos": IDS[:, :4] % 2 == 0}, call=loss)
    larger = {"pixel_values": randn(2, 3, 12, 16), "interpolate_pos_encoding": True}
    check(*pair("ViT"), larger)


def test_dinov2_drops_the_same_paths():
    def call(model, images):
        torch.manual_seed(0)
        with mock.patch("torch.rand", in_float32):
            return model.train()(images)[0], model.eval()(images)[0]

    def in_float32(shape, dtype, device, rand=torch.rand):
        """The oracle runs in float64, where one seed would give other numbers."""
        return rand(shape, device=device).to(dtype)

    images = inputs("Dinov2")["pixel_values"].cpu()  # a GPU also draws our seeds
    ours, stock = (model.cpu() for model in pair("Dinov2", drop_path_rate=0.5))
    assert not torch.allclose(*check_call(ours, stock, call, images=images))


@pytest.mark.unsimulated
@pytest.mark.parametrize("family", TEXT + IMAGE)
def test_each_dropout_site_at_a_rate_of_1(family):
    given = {"input_ids": IDS} if family == "ModernBert" else inputs(family)
    stock = build(family, attention_dropout=0.5, attn_implementation="eager")
    sites = [
        (name, rate)
        for name, module in stock.named_modules()
        for rate in ("p", "attention_dropout", "dropout_prob")
        if isinstance(vars(module).get(rate), float)
        and not name.endswith("albert_layers.0.dropout")  # which stock never calls
    ]
    for name, rate in sites:
        setattr(stock.get_submodule(name), rate, 0.0)
    whole = stock(**given)[0]
    for name, rate in sites:
        changed = copy.deepcopy(stock)
        setattr(changed.get_submodule(name), rate, 1.0)
        assert not torch.allclose(changed(**given)[0], whole), name
        ours = ff.accelerate(copy.deepcopy(changed))
        check_call(ours, changed, lambda model, **x: model(**x)[0], **given)
        assert not paths(ours, "model", **given)
    assert len(sites) >= 3


@pytest.mark.parametrize("family", ["ModernBert", "MPNet", "Albert", "DebertaV2", "Dinov2"])
def test_copying_saving_and_restoring(family, tmp_path):
    (ours, stock), given = pair(family, classifier(family)), inputs(family)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert paths(twin, "attention", **given) and twin(**given)[0].equal(ours(**given)[0])
    ours.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path).to(IDS.device)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert [*map(type, ff.restore(ours).modules())] == [*map(type, stock.modules())]


@pytest.mark.parametrize("family", ["ModernBert", "NomicBert", "DebertaV2", "Qwen3", "Dinov2"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant, monkeypatch):
    runs, run_layer = [], execute._run_section
    monkeypatch.setattr(execute, "_run_section", lambda *given: runs.append(1) or run_layer(*given))

    def gradients(model, **given):
        can_reenter = model is ours or family != "DebertaV2"  # stock's backward would raise
        model.gradient_checkpointing_enable({"use_reentrant": reentrant and can_reenter})
        model.zero_grad()
        loss(model, **given, labels=CLASSES).backward()
        return {name: p.grad for name, p in model.named_parameters() if "layer" in name}

    ours, stock = pair(family, classifier(family))
    check_call(ours, stock, gradients, **inputs(family))
    assert len(runs) == 2 * ours.config.num_hidden_layers


def test_lora_on_modernbert():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["Wqkv", "Wi", "Wo"], init_lora_weights=False)
    stock = peft.get_peft_model(build("ModernBert", "ForMaskedLM"), config)
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    check(ours, stock, INPUTS | {"labels": LABELS}, ROTARY, loss)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", ["ModernBert", "MPNet", "Dinov2", "Albert", "DebertaV2", *NOMIC[-1:]]
)
def test_a_replay_follows_each_batchs_positions(family):
    ours, stock = pair(family, classifier(family), {"skip_padding": True, "graphs": True})
    for order in ([0, 1, 2], [2, 0, 1], [1, 2, 0]):
        given = {name: x[order] for name, x in inputs(family).items()} | {"labels": CLASSES}
        check_module(ours, stock, given, [], loss)
        with torch.no_grad():
            assert paths(ours, "graph", **given) == {"replayed"}


@pytest.mark.parametrize(
    "family", ["ModernBert", "NomicBert", "Albert", "MPNet", "DebertaV2", "ViT"]
)
def test_compiling_whole(family):
    (ours, stock), given = pair(family, classifier(family)), inputs(family)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    check_call(compiled, stock, **given)


def test_mpnet_under_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    words = ["<s>", "<pad>", "</s>", "[UNK]", "<mask>", *"abcdefghijklmnopqr"]
    transformers.MPNetTokenizer({w: i for i, w in enumerate(words)}).save_pretrained(tmp_path)
    build("MPNet").save_pretrained(tmp_path)
    model, texts = library.SentenceTransformer(str(tmp_path)), ["a b c d e f", "g", "h i j"]
    expected = model.encode(texts, convert_to_tensor=True)
    ff.accelerate(model, skip_padding=True)
    torch.testing.assert_close(model.encode(texts, convert_to_tensor=True), expected)
    assert ff.explain(model, {"input_ids": IDS, "attention_mask": MASK})[0].path == "packed"
