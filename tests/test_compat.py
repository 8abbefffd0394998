"""A canary for each private name of another library, and a check that they stay in one package."""

import ast
import re
import sys

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import fastformer as ff
from fastformer import compat
from fastformer.compat import names, probes
from tests.harness.compare import NORM, randn
from tests.harness.device import DEVICE
from tests.harness.kernels import fused
from tests.harness.processes import ROOT


def test_private_names_stand_nowhere_else():
    source = [path for path in ROOT.glob("fastformer/**/*.py") if path.parent.name != "compat"]
    text = "\n".join(path.read_text() for path in source)
    defined = re.findall(r"(?:def |class |^\s*|\")(_[A-Za-z]\w*)(?:\(|:| =|\")", text, re.M)
    defined += re.findall(r"self\.(_[A-Za-z]\w*)(?=[^=\n(]* = )", text)
    used = re.findall(r"[\w)\]]\.(_[A-Za-z]\w*)", text)
    of_tuples, extensions = ("_replace", "_asdict", "_fields", "_field_defaults"), ("_C", "_cpu")
    assert len(source) > 50 and {*used} - {*defined, *of_tuples, *extensions} == set()
    assert not re.search(r"torch\._[A-Za-z]|import _[a-z]\w*(?<!_old_names)\b", text)


def words_in(paths):
    """The attributes, keywords, imports and strings of these files, also as parts of a path."""
    fields = {
        ast.Attribute: "attr", ast.keyword: "arg", ast.ImportFrom: "module", ast.alias: "name",
        ast.Constant: "value",
    }  # fmt: skip
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    found = [getattr(node, fields[type(node)]) for node in nodes if type(node) in fields]
    dotted = [one for one in found if isinstance(one, str) and re.fullmatch(r"[\w.]+", one)]
    return {word for one in dotted for word in one.split(".") if re.match("_[A-Za-z]", word)}


def test_no_string_elsewhere_is_a_private_name():
    source = [path for path in ROOT.glob("fastformer/**/*.py") if path.parent.name != "compat"]
    words = words_in(source)
    assert "_fastformer" in words and not words & {*names.TABLE, *dir(nn.Module())}


def test_the_table_has_every_private_name_of_compat():
    paths = {part for private in names.TABLE.values() for part in private.home.split(".")}
    harmless = {
        "_POOL_HANDLE",  # only a type checker reads it
        "_original_forward",  # without it, accelerate's wrapper counts as a hook
        names.SHALLOW_COPY_QUERY,  # we recognise torch's call of it, and never call it ourselves
        *("_stock_head", "_now", "_Function", "_Tensor"),  # ours
    }
    assert words_in(ROOT.glob("fastformer/compat/*.py")) - {*names.TABLE, *paths} == harmless


@pytest.mark.parametrize("private", names.TABLE.values(), ids=names.TABLE)
def test_each_name_in_the_table_is_there(private):
    pytest.importorskip(private.home.partition(".")[0])
    if "cuda" in private.name and not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch")
    if private.home.startswith("torch.ops") and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    assert probes.exists(private) and not probes.exists(private._replace(name="_never_there"))


def test_a_modules_entries():
    module = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2, bias=False))
    assert compat.children(module) == dict(module.named_children())
    for child in module:
        assert [*map(id, compat.weight_and_bias(child))] == [id(child.weight), id(child.bias)]
    vars(module[0])["weight"] = shadow = torch.ones(2, 2)
    assert compat.weight_and_bias(module[0])[0] is shadow
    assert type(nn.MultiheadAttention(2, 1).out_proj) in compat.torch_modules._PLAIN


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    module = nn.Linear(2, 2)
    on_all = getattr(nn.modules.module, f"register_module_{kind}_hook")
    for register in (getattr(module, f"register_{kind}_hook"), on_all):
        with register(lambda *args: None):
            assert compat.has_hooks(module) and compat.has_hooks(module, compat.FSDP_HOOKS)
        assert not compat.has_hooks(module)


def test_the_idle_hooks_and_the_checkpoints_of_transformers():
    from tests.integration.test_huggingface import IDS, build

    model = build("Bert", "Model")
    layer = model.encoder.layer[0]
    model(IDS, output_hidden_states=True)
    assert layer._forward_hooks and not compat.has_hooks(layer)
    assert compat.checkpoint_function(layer) is None
    model.gradient_checkpointing_enable()
    assert compat.checkpoint_function(layer)(torch.neg, torch.ones(1, requires_grad=True)) == -1


@pytest.mark.parametrize("base", [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer])
def test_the_steps_of_torchs_layers(base):
    steps = [name for name, value in vars(base).items() if re.match("_[a-z]", name) and value]
    assert len(steps) >= 2 and not compat.overrides_blocks(base(2, 1, 2), base)
    for name in steps:
        assert compat.overrides_blocks(type("Own", (base,), {name: print})(2, 1, 2), base)


def test_replicas():
    module = nn.Sequential(nn.Linear(2, 2))
    assert compat.is_replica(module._replicate_for_data_parallel()) and not compat.is_replica(
        module
    )
    weight, zeros = module[0].weight, torch.zeros(2, 2)
    assert torch.equal(compat.replica(module, {id(weight): zeros})(torch.ones(2)), module[0].bias)
    assert module[0].weight is weight


def test_the_constant_mark_is_dynamos():
    marked = torch.compiler.assume_constant_result(lambda: 0)
    assert vars(compat.constant_when_compiled(lambda: 0)) == vars(marked)


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_runs_of_a_checkpoint_are_seen_and_inference_is_not(reentrant):
    seen, outside = [], compat.recomputation_scope()

    def work(x):
        seen.append((compat.recomputation_scope() != outside, compat.in_checkpoint()))
        assert not compat.offloads_activations()
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    torch.utils.checkpoint.checkpoint(work, x, use_reentrant=reentrant).backward()
    for mode in (torch.no_grad, torch.inference_mode):
        mode()(work)(x)
    assert seen == [(True, not reentrant)] * 2 + [(False, False)] * 2


def test_modes_and_transforms_are_seen():
    blocks = {
        compat.in_dispatch_mode: FlopCounterMode(display=False),
        compat.in_forward_mode: forward_ad.dual_level(),
        compat.offloads_activations: torch.autograd.graph.save_on_cpu(),
    }
    for active, block in blocks.items():
        with block:
            assert active()
        assert not active()
    assert torch.vmap(lambda x: x * compat.in_func_transform())(torch.ones(1))
    assert not compat.in_func_transform() and not compat.is_tracer_tensor(torch.ones(1))
    with FakeTensorMode():
        assert compat.is_tracer_tensor(torch.ones(1))


def test_a_copy_of_many_tensors():
    sources = [randn(2, 3), randn(4)]
    flat = torch.zeros(10, dtype=torch.bfloat16, device=DEVICE)
    compat.copy_all([*(flat[:6].view(2, 3), flat[6:])], sources)
    assert torch.equal(flat, torch.cat([x.flatten() for x in sources]).bfloat16())


@pytest.mark.gpu
def test_below_autograd_nothing_is_recorded_or_cast():
    x = randn(2, 2).requires_grad_()
    with torch.autocast("cuda"), compat.below_autograd():
        product, view = x @ x, x.view(4)
    assert (product.dtype, product.grad_fn, view._base) == (torch.float32, None, None)


@pytest.mark.gpu
def test_allocations_and_streams_follow_the_current_device():
    last, stream = torch.cuda.device_count() - 1, torch.cuda.Stream()
    with torch.cuda.device(last):
        made = compat.empty_matrix(2, 3, torch.half), compat.empty_vector(5, torch.half)
    assert [(x.shape, x.stride()) for x in made] == [((2, 3), (3, 1)), ((5,), (1,))]
    assert {(x.device.index, x.dtype) for x in made} == {(last, torch.half)}
    with torch.cuda.stream(stream):
        assert compat.current_stream(0) == stream.cuda_stream


@pytest.mark.gpu
def test_memory_can_come_from_a_pool_that_outlives_its_tensors():
    pool = torch.cuda.graph_pool_handle()
    with compat.allocating_from(pool):
        address = torch.empty(8, device="cuda").data_ptr()
    torch.cuda.empty_cache()
    kept = [segment["address"] for segment in torch.cuda.memory_snapshot()]
    assert address in kept and torch.empty(8, device="cuda").data_ptr() != address


def test_a_repeated_launch_computes_and_tritons_profilers_hear_of_it():
    x, heard = randn(4, 16), []
    with fused(NORM[0]):
        from triton import knobs

        results = [ff.functional.dropout_add_layer_norm(x, None, None, None) for _ in range(2)]
        knobs.runtime.launch_enter_hook.add(heard.append)
        try:
            results.append(ff.functional.dropout_add_layer_norm(x, None, None, None))
        finally:
            knobs.runtime.launch_enter_hook.remove(heard.append)
    assert len(heard) == 1 and all(torch.equal(result, results[0]) for result in results)


def test_the_parts_of_generate_and_of_t5():
    from tests.integration.seq2seq import EOS, PAD, SOURCE, build

    model, seen = build("T5").eval(), []
    assert not compat.changes_search(model, type(model)) and not compat.changes_loop(model)
    attention = model.encoder.block[0].layer[0].SelfAttention
    assert compat.t5_buckets(attention)(torch.tensor([-9, 0, 9]), True, 8, 6).tolist() == [3, 0, 7]
    assert torch.equal(compat.t5_shift(model, SOURCE)[:, 1:], SOURCE[:, :-1])

    def search(model, input_ids, logits_processor, stopping_criteria, generation_config, **given):
        cache = given.get("cache", given.get("past_key_values"))
        pad, ends = compat.special_ids(generation_config)
        seen.append((pad, ends.tolist(), compat.is_users_cache(cache)))

    model.__class__ = type("Own", (type(model),), dict.fromkeys(compat.SEARCH_METHODS, search))
    caches = sys.modules["transformers.cache_utils"]
    given = caches.EncoderDecoderCache(caches.DynamicCache(), caches.DynamicCache())
    model.generate(SOURCE, num_beams=2), model.generate(SOURCE, past_key_values=given)
    assert seen == [(PAD, [EOS], False), (PAD, [EOS], True)]
    assert compat.changes_search(model, type(model))


def test_the_parts_of_whisper():
    from tests.integration.whisper import tiny_whisper, transformers

    model, config = tiny_whisper(), transformers.GenerationConfig(no_timestamps_token_id=9)
    assert not compat.changes_windows(model, type(model))
    assert not compat.changes_prompts(model, type(model))
    for by_total in (False, True):
        rules = transformers.WhisperTimeStampLogitsProcessor(config, 1, by_total)
        assert compat.times_by_total(rules) is by_total
    detector = transformers.generation.logits_process.WhisperNoSpeechDetection(8, 1)
    compat.tell_silence(detector, probabilities := torch.rand(2))
    assert compat.silence_obstacle() is None and detector.no_speech_prob is probabilities


def test_the_parts_of_the_encoders():
    from tests.integration.encoders import build, transformers

    bert, modern = build("Bert"), build("ModernBert")
    assert not compat.changes_masks(bert, type(bert)) and hasattr(bert, names.MASK_METHOD)
    assert not compat.parts_packed_sequences(transformers.DistilBertModel)
    assert compat.is_unpatched(type(modern.layers[0].attn))
    assert compat.is_own_function(type(modern).__module__, "apply_rotary_pos_emb")
    buckets = compat.mpnet_buckets(build("MPNet").encoder)
    assert buckets(torch.tensor([-128, 0, 128]), 32, 128).tolist() == [15, 0, 31]
    modern.config._attn_implementation = "flash_attention_2"
    assert compat.uses_flash_attention(modern.config)
    assert not (
        compat.uses_flash_attention(bert.config) or compat.uses_eager_attention(bert.config)
    )
    assert compat.uses_eager_attention(build("MPNet").config)


def test_what_trainer_looks_for_and_where_it_calls_from(tmp_path):
    transformers, seen = pytest.importorskip("transformers"), []

    class Model(torch.nn.Linear):
        @compat.optional_label("other_label")
        def forward(self, labels, other_label=None):
            seen.append(compat.trainer_call("prediction_step")["prediction_loss_only"])
            return (other_label.sum(),)

        def state_dict(self):
            seen.append(compat.trainer_call("save_model") is not None)
            return super().state_dict()

    arguments = transformers.TrainingArguments(tmp_path, report_to=[], disable_tqdm=True)
    trainer = transformers.Trainer(Model(1, 1), arguments)
    assert trainer.evaluate([{"labels": 1, "other_label": 2.0}])["eval_loss"] == 2
    trainer.save_model()
    assert trainer.label_names == ["labels"] and seen == [True, True]
    assert compat.trainer_call("save_model") is None


def test_changes_in_place_are_counted_and_a_load_hook_can_be_removed():
    module, loaded = nn.Linear(2, 2), []
    module.register_load_state_dict_post_hook(loaded.insert)
    compat.remove_load_hooks(module, loaded)
    before = compat.version_of(module.weight)
    module.load_state_dict(module.state_dict())
    assert compat.version_of(module.weight) > before and not loaded


@pytest.mark.skipif(not compat.onednn_takes(torch.float32), reason="needs oneDNN")
def test_the_products_of_onednn():
    x, weight, ones = torch.full((1, 8), 2.0), torch.full((4, 8), 3.0), torch.ones(4)
    assert (compat.onednn_linear(x, compat.onednn_pack(weight), ones, "none", "") == 49).all()
    packed, zeros = compat.onednn_pack(weight.to(torch.int8)), torch.zeros(4, dtype=torch.int64)
    assert (compat.onednn_int8_linear(x.byte(), packed, ones / 2, zeros) == 24).all()
