"""Llama, Qwen and Gemma as embedders, rerankers and classifiers, beside stock."""

import copy
import pickle
import sys
import warnings

import pytest
import torch

import fastformer as ff
from tests.harness.compare import GATED_LAYER, check_call, check_module
from tests.harness.device import DEVICE

from .encoders import (
    CLASSES,
    DECODERS,
    IDS,
    INPUTS,
    MASK,
    build,
    check,
    loss,
    pair,
    paths,
    transformers,
)

NORMED = ("norm_and_rotate_forward", "norm_and_rotate_backward")
KERNELS = {
    family: (*GATED_LAYER, *(NORMED if "3" in family else ["rotate_heads"])) for family in DECODERS
}
CLASSIFIER = "ForSequenceClassification"
LEFT = {name: x.flip(1)[:2] for name, x in INPUTS.items()}
LABELS = IDS.masked_fill(MASK == 0, -100)


def has_cache(output):
    return bool({"cache", "past_key_values"} & output.keys())


def real_states(model, **inputs):
    return model(**inputs)[0] * inputs["attention_mask"][..., None]


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("path", ["reference", "kernels"])
def test_a_classifier_skips_padding_without_being_asked(family, path):
    ours, stock = pair(family, CLASSIFIER, {})
    kernels = KERNELS[family] if path == "kernels" else None
    check(ours, stock, INPUTS | {"labels": CLASSES}, kernels, loss)
    assert paths(ours, "packing", **INPUTS) == {"packed"} and not paths(ours, "layer", **INPUTS)


@pytest.mark.parametrize("family", ["Qwen3", "Gemma3Text"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_position_in_half_precision_on_the_kernels(family, dtype):
    ours, stock = (model.to(dtype) for model in pair(family, options={}, attention_bias=True))
    with torch.autocast(DEVICE.type, torch.bfloat16, dtype == torch.float32):
        check(ours, stock, INPUTS, KERNELS[family])


@pytest.mark.parametrize("pad", [1, 5, int(IDS[0, -1])])
@pytest.mark.parametrize("inputs", [INPUTS, LEFT], ids=["right", "left"])
def test_a_classifier_goes_by_pad_token_id_and_not_by_the_mask(pad, inputs):
    ours, stock = pair("Qwen2", CLASSIFIER, pad_token_id=pad)
    check_call(ours, stock, **inputs)
    embeds = stock.get_input_embeddings()(inputs["input_ids"]).detach()
    check_call(ours, stock, inputs_embeds=embeds, attention_mask=inputs["attention_mask"])


@pytest.mark.unsimulated
@pytest.mark.parametrize(
    "family, changes",
    [
        *[(family, {"is_causal": False}) for family in DECODERS],
        ("Gemma3Text", {"use_bidirectional_attention": True, "sliding_window": 4}),
        ("Gemma3Text", {"use_bidirectional_attention": True, "is_causal": False}),
        ("Llama", {"num_key_value_heads": 4, "mlp_bias": True}),
        ("Qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 99.0, "factor": 4.0}}),
    ],
)
def test_causal_or_bidirectional_as_the_config_says(family, changes):
    ours, stock = pair(family, **changes)
    check(ours, stock, INPUTS, call=real_states)
    check(ours, stock, {"input_ids": IDS})
    with torch.no_grad():
        check_call(ff.freeze(ours), stock, real_states, **INPUTS)


@pytest.mark.parametrize("family", ["Llama", "Gemma3Text"])
def test_a_language_models_loss_reads_the_padding_ahead_of_a_first_token(family):
    ours, stock = pair(family, "ForCausalLM")
    check(ours, stock, INPUTS | {"labels": LABELS}, call=loss)
    check_call(ours, stock, loss, **INPUTS, labels=LABELS, shift_labels=IDS)


@pytest.mark.filterwarnings("ignore:fastformer")
def test_eager_attention_runs_as_stock_only_where_a_query_without_keys_is_read():
    """In float64, stock gives NaN for such a query, so the tolerance rule has no oracle."""
    ours, stock = pair("Llama", "ForCausalLM", attn_implementation="eager")
    for rows, path in ((slice(2), set()), (slice(3), {"transformers"})):
        given = {name: x[rows] for name, x in (INPUTS | {"labels": LABELS}).items()}
        torch.testing.assert_close(loss(ours, **given), loss(stock, **given))
        assert paths(ours, "model", **given) == path


def test_a_loss_that_the_caller_computes_gets_the_same_padding():
    def own_loss(model, **inputs):
        logits = model(**inputs).logits[:, :-1]
        return torch.nn.functional.cross_entropy(logits.mT, LABELS[:, 1:])

    check(*pair("Llama", "ForCausalLM"), INPUTS, call=own_loss)


def test_a_window_that_hides_nothing_lets_the_gaps_close():
    ours, stock = pair("Gemma3Text", "ForCausalLM", sliding_window=12)
    given = {name: x[:2] for name, x in INPUTS.items()} | {"logits_to_keep": 1}
    check_call(ours, stock, **given)
    assert paths(ours, "packing", **given) == {"packed"}


@pytest.mark.filterwarnings("ignore:fastformer")
@torch.no_grad()
def test_a_frozen_decoder_inside_another_language_model_keeps_its_cache():
    text, images = build("Llama", use_cache=True).config, build("CLIPVision").config
    config = transformers.LlavaConfig(vision_config=images, text_config=text, image_token_index=0)
    stock = transformers.LlavaForConditionalGeneration(config).to(DEVICE).eval()
    assert has_cache(check_call(ff.freeze(copy.deepcopy(stock)), stock, **INPUTS))


@pytest.mark.parametrize("name", ["create_causal_mask", "_norm"])
@pytest.mark.filterwarnings("ignore:fastformer")
def test_a_patched_step_is_run(name, monkeypatch):
    ours, stock = pair("Gemma3Text")
    before, home = ours(IDS)[0], sys.modules[type(stock).__module__]
    if name == "_norm":
        monkeypatch.setattr(home.Gemma3RMSNorm, name, lambda module, x: x.tanh())
    else:
        monkeypatch.setattr(home, name, transformers.masking_utils.create_bidirectional_mask)
    given = {"input_ids": IDS[:2], "attention_mask": MASK[:2]}
    torch.testing.assert_close(*(real_states(model, **given) for model in (ours, stock)))
    assert not torch.allclose(ours(**given)[0][0], before[0])


def test_always_skipping_scores_no_prediction_from_padding():
    ours, stock = pair("Llama", "ForCausalLM", {"skip_padding": "always"})
    labels = LABELS.masked_fill(MASK.roll(1, 1) == 0, -100)
    torch.testing.assert_close(
        loss(ours, **INPUTS, labels=LABELS), loss(stock, **INPUTS, labels=labels)
    )


@pytest.mark.parametrize("inputs", [INPUTS, LEFT], ids=["right", "left"])
@pytest.mark.parametrize("kept", [0, 1, 3, torch.tensor([2, -1]), [2, 5], slice(2, 5)])
@torch.no_grad()
def test_a_reranker_reads_the_last_position(inputs, kept):
    def scores(model, **given):
        logits = model(**given, logits_to_keep=kept).logits
        return logits[:, -1] if logits.shape[1] == IDS.shape[1] else logits

    ours, stock = pair("Qwen3", "ForCausalLM")
    check_call(ff.freeze(ours), stock, scores, **inputs)
    assert paths(ours, "packing", **inputs, logits_to_keep=kept) == {"packed"}


@pytest.mark.parametrize("prepare", [ff.accelerate, ff.freeze])
@pytest.mark.parametrize("head", ["Model", CLASSIFIER, "ForCausalLM"])
@torch.no_grad()
def test_when_a_cache_is_returned(prepare, head):
    model = prepare(build("Llama", head, use_cache=True).eval())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plain = [has_cache(model(**INPUTS)) for _ in range(2)]
    expected = prepare is ff.accelerate or head == "ForCausalLM"
    assert plain == [expected] * 2
    assert sum("pass use_cache=False" in str(one.message) for one in caught) == expected
    assert not has_cache(model(**INPUTS, use_cache=False))
    assert not paths(model, "model", **INPUTS, use_cache=False)
    if head != "Model":
        assert not has_cache(model(**INPUTS, labels=CLASSES if head == CLASSIFIER else LABELS))
    if prepare is ff.accelerate:
        assert not has_cache(model.train()(**INPUTS))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if prepare is ff.freeze else "error")
        assert has_cache(model(**INPUTS, use_cache=True))


@pytest.mark.unsimulated
@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}])
@pytest.mark.filterwarnings("ignore:fastformer. freeze", "error:fastformer. skip_padding")
def test_generate_stays_right(family, options):
    ours, stock = pair(family, "ForCausalLM", use_cache=True, eos_token_id=None)
    options = options | INPUTS | {"max_new_tokens": 4}
    expected = stock.eval().generate(**options)
    assert torch.equal(ours.eval().generate(**options), expected)
    assert torch.equal(ff.freeze(ours).generate(**options), expected)


@pytest.mark.parametrize("changes", [{}, {"use_cache": True}, {"is_causal": False}])
@pytest.mark.filterwarnings("ignore:fastformer")
def test_restarting_positions_part_a_row_where_they_do_in_stock(changes):
    ours, stock = pair("Qwen2", **changes)
    given = {"input_ids": IDS, "position_ids": torch.arange(12, device=DEVICE)[None] % 5}
    check_call(ours, stock, **given)
    assert bool(paths(ours, "model", **given)) == bool(changes)


@pytest.mark.parametrize(
    "change", ["layer_types", "a module's is_causal", "a hooked head norm", "the call"]
)
@pytest.mark.filterwarnings("ignore:fastformer")
def test_what_they_do_in_another_way_goes_to_transformers(change):
    ours, stock = pair("Qwen3" if "norm" in change else "Qwen2")
    ours(IDS)
    given = {"input_ids": IDS} | ({"is_causal": False} if change == "the call" else {})
    for model in (ours, stock):
        if change == "layer_types":
            model.config.layer_types.reverse()
        elif change == "a module's is_causal":
            model.layers[1].self_attn.is_causal = False
        elif "norm" in change:
            model.layers[0].self_attn.k_norm.register_forward_hook(lambda module, args, out: -out)
    assert paths(ours, "model", **given) == {"transformers"}
    torch.testing.assert_close(ours(**given), stock(**given))


def test_a_config_may_leave_the_last_layers_out():
    ours, stock = pair("Gemma3Text")
    ours.config.num_hidden_layers = stock.config.num_hidden_layers = 1
    check(ours, stock, {"input_ids": IDS})


def test_a_head_with_a_forward_of_its_own_gets_all_the_padding():
    stock = build("Llama", CLASSIFIER)

    class Mean(type(stock)):
        def forward(self, **inputs):
            return self.score(self.model(**inputs)[0].mean(1))

    stock.__class__ = Mean
    with pytest.warns(UserWarning, match="reads the padded positions"):
        check_call(ff.accelerate(copy.deepcopy(stock), skip_padding=True), stock, **INPUTS)


@pytest.mark.parametrize(
    "family, targets", [("Qwen2", ["k_proj", "v_proj"]), ("Gemma3Text", "all-linear")]
)
@pytest.mark.parametrize("path", ["reference", "kernels"])
def test_lora_on_grouped_keys(family, targets, path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=targets, init_lora_weights=False)
    stock = peft.get_peft_model(build(family, CLASSIFIER), config)
    ours, kernels = (
        ff.accelerate(copy.deepcopy(stock)),
        KERNELS[family] if path == "kernels" else None,
    )
    check(ours, stock, INPUTS | {"labels": CLASSES}, kernels, loss)
    with torch.no_grad():
        check_call(ff.freeze(ours), stock.eval(), **INPUTS)


@pytest.mark.gpu
def test_gemma_op_by_op_on_the_kernels():
    ours, stock = pair("Gemma3Text", options={})
    for layer in ours.layers:
        layer.self_attn.k_proj.register_forward_hook(lambda *_: None)
    check(ours, stock, INPUTS, KERNELS["Gemma3Text"])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Qwen3", "Gemma3Text"])
def test_a_replay_follows_each_batchs_positions(family):
    ours, stock = pair(family, CLASSIFIER, {"graphs": True})
    for order in ([0, 1, 2], [2, 0, 1]):
        given = {name: x[order] for name, x in INPUTS.items()} | {"labels": CLASSES}
        check_module(ours, stock, given, [], loss)
        with torch.no_grad():
            check_call(ours, stock, **given)
            assert paths(ours, "graph", **given) == {"replayed"}


@pytest.mark.parametrize("family", ["Qwen2", "Gemma3Text"])
def test_compiling_whole(family):
    ours, stock = pair(family, CLASSIFIER)
    torch.compiler.reset()
    check_call(torch.compile(ours, fullgraph=True, backend="aot_eager"), stock, **INPUTS)


@pytest.mark.parametrize("head", [CLASSIFIER, "ForCausalLM"])
def test_pickling_and_restoring(head):
    ours, stock = pair("Qwen3", head)
    twin = pickle.loads(pickle.dumps(ours))
    assert paths(twin, "attention", **INPUTS) and twin(**INPUTS)[0].equal(ours(**INPUTS)[0])
    assert [*map(type, ff.restore(twin).modules())] == [*map(type, stock.modules())]
