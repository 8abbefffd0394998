"""`generate` of transformers gives stock's tokens, on whichever of the three routes it takes."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import fastformer as ff
from tests.harness.compare import check_results
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.explained import steps
from tests.harness.kernels import fused
from tests.harness.private_names import hidden

from .seq2seq import CONFIGS, EOS, PAD, SOURCE, START, build, pair, source, transformers
from .test_seq2seq import with_lora

PROMPT = torch.tensor([[START, 4, 5], [START, 6, 6], [START, 7, 3]], device=DEVICE)


def searching(family, skip_padding=True, **changes):
    """Random weights would repeat one word, and never end."""
    stock = build(family, **changes).eval()
    layer = stock.get_output_embeddings()
    layer.weight = torch.nn.Parameter(
        torch.randn_like(layer.weight) * (2 if family == "T5" else 0.5)
    )
    layer.weight.data[EOS] *= 1.5
    return ff.accelerate(copy.deepcopy(stock), skip_padding=skip_padding), stock


def generate(model, inputs, **options):
    torch.manual_seed(3)
    return transformers.GenerationMixin.generate(model, **inputs, **{"max_new_tokens": 9} | options)


def check(models, inputs, route, **options):
    results = []
    found = steps(lambda: results.append(generate(models[0], inputs, **options)), "search")
    assert [step.path for step in found if step.path != "graph"] == [route], found
    expected = generate(models[1], inputs, **options)
    assert (
        getattr(results[0], "sequences", results[0]).tolist()
        == getattr(expected, "sequences", expected).tolist()
    )
    return results[0], expected


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_greedy_with_beams_and_from_a_prompt(family):
    models, inputs = searching(family), source(family)
    with fused("cached_attention", "beam_topk", "search_advance") if ON_GPU else torch.no_grad():
        check(models, inputs, "fused", max_new_tokens=6)
    check(models, inputs, "fused", num_beams=3, max_new_tokens=6, decoder_input_ids=PROMPT)
    check(models, inputs, "cached", do_sample=True, max_new_tokens=4)


OURS = [
    {"length_penalty": 2.0, "early_stopping": True},
    {"length_penalty": 0.0, "num_return_sequences": 3},
    {"early_stopping": "never", "length_penalty": 1.5, "num_return_sequences": 2},
    {"early_stopping": "never", "length_penalty": -1.0},
    {
        "no_repeat_ngram_size": 2,
        "min_length": 6,
        "forced_bos_token_id": 5,
        "forced_eos_token_id": EOS,
    },
    {"repetition_penalty": 1.7, "min_new_tokens": 3},
    {"repetition_penalty": 1.7, "no_repeat_ngram_size": 1, "num_beams": 1},
    {"eos_token_id": [EOS, 7, 11], "pad_token_id": 0},
    {"eos_token_id": [EOS, 7, 11], "num_beams": 1},
    {"bad_words_ids": [[PAD], [9]], "renormalize_logits": True},
    {
        "suppress_tokens": [3, 4, 5, 99],
        "begin_suppress_tokens": [EOS, 8, 9, 10],
        "decoder_input_ids": PROMPT,
    },
]


@pytest.mark.parametrize("options", OURS, ids=lambda options: " ".join(options))
def test_settings_that_our_search_covers(options):
    for family in ["T5"] if ON_GPU else ["T5", "Bart", "Marian"]:
        check(searching(family), source(family), "fused", **{"num_beams": 3} | options)


class Halved(transformers.LogitsProcessor):
    def __call__(self, ids, scores):
        return torch.where(
            torch.arange(29, device=DEVICE) % 2 == ids.shape[1] % 2, scores - 3, scores
        )


class AtSeven(transformers.StoppingCriteria):
    def __call__(self, ids, scores, **kwargs):
        return ids[:, -1] % 7 == 0


THEIR_LOOP = [
    {"do_sample": True, "top_k": 5, "top_p": 0.9, "temperature": 1.3, "num_return_sequences": 2},
    {"do_sample": True, "num_beams": 2, "decoder_input_ids": PROMPT},
    {"logits_processor": [Halved()], "num_beams": 2},
    {"stopping_criteria": [AtSeven()]},
    {"bad_words_ids": [[4, 5]], "encoder_no_repeat_ngram_size": 1, "num_beams": 2},
    {
        "prefix_allowed_tokens_fn": lambda sentence, ids: [3 + sentence, 8, 9, 10, EOS],
        "num_beams": 2,
    },
    {
        "suppress_tokens": [*range(3, 29)],
        "num_beams": 4,
        "num_return_sequences": 4,
        "max_new_tokens": 1,
    },
]


@pytest.mark.parametrize("options", THEIR_LOOP, ids=lambda options: " ".join(options))
def test_settings_that_run_our_step_under_their_loop(options):
    check(searching("MT5"), source("MT5"), "cached", **{"max_new_tokens": 6} | options)


@pytest.mark.parametrize("family, beams", [("T5", 1), ("Bart", 3)])
def test_scores_logits_and_a_real_cache_come_back(family, beams):
    wanted = dict.fromkeys(["return_dict_in_generate", "output_scores", "output_logits"], True)
    models, options = searching(family, False), {"num_beams": beams, "max_new_tokens": 5} | wanted
    results = check(models, source(family), "cached", **options)
    assert [*results[0]] == [*results[1]]

    def tensors(output):
        cache = output.to_tuple()[-1]
        parts = (*cache.self_attention_cache.layers, *cache.cross_attention_cache.layers)
        return output.to_tuple()[:-1], [(part.keys, part.values) for part in parts]

    def search(model):
        return tensors(model.generate(**source(family), **options))

    check_results(tensors(results[0]), models[1], search)
    ours, stock = (output.to_tuple() for output in results)
    assert ours[-1].is_updated == stock[-1].is_updated
    assert beams == 1 or torch.equal(results[0].beam_indices, results[1].beam_indices)


def test_a_streamer_gets_each_token():
    streamers = [mock.Mock(), mock.Mock()]
    for model, streamer in zip(searching("T5"), streamers):
        generate(model, {"input_ids": SOURCE[:1]}, streamer=streamer, min_new_tokens=5)
    ours, stock = (
        [(name, [x.tolist() for x in args]) for name, args, _ in s.mock_calls] for s in streamers
    )
    assert ours == stock and len(ours) > 6


STOCK = [
    {"use_cache": False},
    {"return_dict_in_generate": True, "output_hidden_states": True},
    {"cache_implementation": "static", "disable_compile": True},
    {"decoder_input_ids": PROMPT, "decoder_attention_mask": (PROMPT != 6).long()},
]


@pytest.mark.parametrize("options", STOCK, ids=lambda options: " ".join(options))
def test_what_is_not_covered_runs_the_stock_code(options):
    check(searching("Bart"), source("Bart"), "transformers", max_new_tokens=3, **options)


@pytest.mark.parametrize(
    "name", ["", "model", "model.decoder.embed_tokens", "model.decoder.layers.1.fc1", "lm_head"]
)
def test_a_hook_is_called_at_every_step(name):
    models, calls = searching("Bart"), []
    models[0].get_submodule(name).register_forward_hook(lambda *args: calls.append(1))
    check(models, source("Bart"), "transformers", max_new_tokens=3, min_new_tokens=3)
    assert len(calls) == 3


def test_lora_and_an_assistant():
    stock = with_lora(searching("T5")[1], ["q", "v", "wo"]).eval()
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    options = source("T5") | {"max_new_tokens": 6, "num_beams": 2}
    assert ours.generate(**options).tolist() == stock.generate(**options).tolist()
    assert steps(ours.generate, "search", **options)[0].path == "fused"
    (ours, stock), options = searching("T5"), {"input_ids": SOURCE[:1], "max_new_tokens": 5}
    assert (
        ours.generate(**options, assistant_model=ours).tolist()
        == stock.generate(**options).tolist()
    )


def test_the_autocast_that_accelerate_wraps_around_forward():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        model = accelerate.Accelerator(mixed_precision="bf16").prepare(searching("T5")[0])
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    options = source("T5") | {"max_new_tokens": 4, "return_dict_in_generate": True}
    assert steps(model.generate, "search", **options)[0].path == "cached"
    cache = model.generate(**options).to_tuple()[-1]
    assert cache.self_attention_cache.layers[0].keys.dtype == torch.bfloat16


def test_threads_share_a_model():
    ours, stock = searching("T5")
    batches = [
        {"input_ids": ids, "attention_mask": ids != PAD} for ids in (SOURCE, SOURCE.flip(0))
    ] * 2
    options = {"max_new_tokens": 6, "num_beams": 2}
    with ThreadPoolExecutor(2) as pool:
        found = [*pool.map(lambda batch: ours.generate(**batch, **options).tolist(), batches)]
    assert found == [stock.generate(**batch, **options).tolist() for batch in batches]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "route, options", [("fused", {}), ("cached", {"logits_processor": [Halved()]})]
)
def test_the_graph_is_kept_and_follows_the_batch_and_the_weights(route, options):
    models, options = searching("T5", num_decoder_layers=1), options | {"num_beams": 2}
    check(models, source("T5"), route, **options)
    for model in models:
        block = model.decoder.block[0].layer[0].SelfAttention
        block.k.weight.data.neg_(), block.relative_attention_bias.weight.data.mul_(9)
    with mock.patch.object(torch.cuda.CUDAGraph, "capture_begin") as begin:
        check(models, {"input_ids": SOURCE.flip(0)[:, :3]}, route, **options)
    assert not begin.called
    for model in models:
        model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    check(models, source("T5"), route, **options)
    held = torch.cuda.memory_allocated()
    models[0].train()
    assert torch.cuda.memory_allocated() < held


@pytest.mark.gpu
def test_a_kept_graph_outlives_autocast_and_its_cache_of_casts():
    model, inputs = searching("Bart", decoder_layers=1)[0], source("Bart")

    def low(model):
        with torch.autocast("cuda", torch.bfloat16):
            return generate(model, inputs).tolist()

    before = low(model)
    model.lm_head.weight.data.neg_()
    assert low(model) == low(copy.deepcopy(model)) != before


@pytest.mark.parametrize(
    "route, options", [("fused", {}), ("cached", {"logits_processor": [Halved()]})]
)
def test_a_search_that_outgrows_its_room(route, options, monkeypatch):
    for name in ("_FIRST_POSITIONS", "_FIRST_POSITIONS_ON_GPU"):
        monkeypatch.setattr(ff.generation.search, name, 2)
    models = searching("T5", num_decoder_layers=1)
    check(
        models,
        source("T5"),
        route,
        num_beams=2,
        min_new_tokens=8,
        decoder_input_ids=PROMPT,
        **options,
    )


def test_inputs_that_a_subclass_changes_at_each_step_are_followed():
    stock = searching("Bart")[1]

    class Blinkered(type(stock)):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            inputs = super().prepare_inputs_for_generation(*args, **kwargs)
            return inputs | {"attention_mask": (SOURCE > 8).long()}

    stock.__class__ = Blinkered
    check((ff.accelerate(copy.deepcopy(stock)), stock), source("Bart"), "transformers")


def test_a_method_that_transformers_has_dropped_is_no_error():
    with hidden("_has_unfinished_sequences"), pytest.warns(UserWarning, match="its own search"):
        check(searching("Bart"), source("Bart"), "cached")


def test_what_generates_with_the_stock_code_says_so():
    (ours, stock), options = searching("Bart"), {"input_ids": SOURCE[:1], "max_new_tokens": 3}
    found = steps(ours.generate, "search", **options, prompt_lookup_num_tokens=2)
    assert [step.path for step in found] == ["transformers"]

    class Own(type(stock)):
        def forward(self, **inputs):
            return super().forward(**inputs)

    stock.__class__ = Own
    with pytest.warns(UserWarning, match="its generate runs the stock code"):
        ff.accelerate(stock)
    with pytest.warns(UserWarning, match="a decoder without an encoder"):
        ff.accelerate(build("Bart", "ForCausalLM"))


def test_a_model_is_freed_after_a_search_without_the_garbage_collector():
    model = searching("T5")[0]
    gc.collect()
    gc.disable()
    try:
        model.generate(SOURCE, max_new_tokens=9, min_new_tokens=9)
        weight = weakref.ref(model.lm_head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_the_hook_that_checkpointing_leaves_does_not_stop_our_search():
    ours, stock = (model.eval() for model in pair("T5"))
    ours.enable_input_require_grads()
    options = source("T5") | {"max_new_tokens": 8}
    assert "fused" in [step.path for step in steps(ours.generate, "search", **options)]
    assert ours.generate(**options).tolist() == stock.generate(**options).tolist()


def test_one_source_serves_several_prompts():
    ours, stock = (model.eval() for model in pair("Bart"))
    options = {"decoder_input_ids": PROMPT[:2], "max_new_tokens": 3}
    assert ours.generate(SOURCE[:1], **options).equal(stock.generate(SOURCE[:1], **options))


def test_without_a_cache_the_loop_reads_the_padded_end_of_a_prompt():
    prompts = torch.tensor([[0, 4, 1], [0, 5, 6], [0, 1, 1]], device=SOURCE.device)
    options = source("Bart") | {
        "decoder_input_ids": prompts, "decoder_attention_mask": (prompts != 1).long(),
        "use_cache": False, "max_new_tokens": 2, "return_dict_in_generate": True,
        "output_logits": True,
    }  # fmt: skip
    torch.testing.assert_close(*(model.eval().generate(**options).logits for model in pair("Bart")))


def test_after_a_nan_the_loop_of_transformers_chooses_the_tokens():
    models = searching("Bart")
    for model in models:
        model.final_logits_bias[0, 9] = torch.nan
    tokens, _ = check(models, source("Bart"), "cached", max_new_tokens=3)
    assert (tokens[:, 1] == 9).all()  # torch's argmax takes a NaN for the largest


def test_a_float32_model_searches_while_the_default_dtype_is_float64():
    models = searching("Bart")
    torch.set_default_dtype(torch.float64)
    try:
        check(models, source("Bart"), "fused", max_new_tokens=4, min_new_tokens=2, num_beams=2)
    finally:
        torch.set_default_dtype(torch.float32)
