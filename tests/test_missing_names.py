"""A private name that is gone costs speed at most, and draws one warning."""

import copy
import warnings
from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastformer as ff
from fastformer import compat
from fastformer.compat import names
from fastformer.diagnostics.clock import Clock
from fastformer.reference import tolerance
from tests.harness.compare import assert_within_tolerance, differentiate, randn, randomized
from tests.harness.device import DEVICE
from tests.harness.private_names import hidden, nothing_reported
from tests.harness.processes import python
from tests.integration import encoders, seq2seq, whisper
from tests.integration.encoders import transformers
from tests.serving.checks import without_the_native_engine

IDS, MASK = encoders.IDS[:2, :6], encoders.MASK[:2, :6]
SOURCE = {"input_ids": seq2seq.SOURCE[1:], "attention_mask": (seq2seq.SOURCE[1:] != 1).long()}


def bert():
    return encoders.build("Bert", num_hidden_layers=1)


def t5():
    return seq2seq.build("T5", num_layers=1, num_decoder_layers=1).eval()


def torch_encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
    return randomized(nn.TransformerEncoder(layer, 1, nn.LayerNorm(16), enable_nested_tensor=False))


def real_states(model):
    mask = MASK.to(model.device)
    return model(IDS.to(model.device), mask).last_hidden_state * mask[..., None]


def compare(ours, stock, call, gradients=True, **inputs):
    """By the tolerance rule, on whatever route `auto` takes. Returns what `explain` says of it."""

    def run(module, **inputs):
        if gradients:
            return differentiate(partial(call, module), inputs, module.named_parameters())
        with torch.no_grad():
            return {"output": call(module, **inputs)}

    actual = {}
    steps = ff.explain(lambda: actual.update(run(ours, **inputs)))
    with sdpa_kernel(SDPBackend.MATH):
        assert_within_tolerance(actual, run, {"module": stock} | inputs, tolerance.MODEL)
    return steps


def train(stock=None, **options):
    stock = stock or bert()
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True, **options)
    return compare(ours, stock, real_states)


def train_checkpointed():
    stock = bert()
    stock.gradient_checkpointing_enable()
    return train(stock)


def train_t5():
    stock, labels = t5(), seq2seq.LABELS[1:]
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    return compare(ours, stock, lambda model: model(**SOURCE, labels=labels).loss)


def train_with_a_hook():
    stock = torch_encoder()
    stock.layers[0].linear1.register_forward_hook(lambda module, args, output: output.flip(1))
    ours = ff.accelerate(copy.deepcopy(stock))
    return compare(ours, stock, lambda model, x: model(x), x=randn(2, 3, 16))


def train_as_a_graph():
    return train(graphs=True)


def train_a_parametrisation_as_a_graph():
    stock = bert()
    nn.utils.parametrizations.weight_norm(stock.encoder.layer[0].output.dense)
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True, graphs=True)
    return compare(ours, stock, real_states)


def train_through_a_view():
    stock = bert()
    view = ff.graphed(ff.accelerate(copy.deepcopy(stock), skip_padding=True))
    return compare(view, stock, real_states)


def serve(dtype=None, device=DEVICE):
    """Also after a weight has been written to, and another replaced."""
    stock = bert().eval().to(device)
    ours = ff.freeze(copy.deepcopy(stock), dtype)
    with torch.no_grad():
        real_states(ours)
        for model in (ours, stock):
            model.encoder.layer[0].attention.self.value.weight[0, 0] += 1
        compare(ours, stock, real_states, gradients=False)
        for model in (ours, stock):
            query = model.encoder.layer[0].attention.self.query
            query.weight = nn.Parameter(-query.weight)
    return compare(ours, stock, real_states, gradients=False)


def serve_without_the_originals():
    stock = bert().eval().cpu()
    ours = ff.freeze(copy.deepcopy(stock), keep_weights=False)
    return compare(ours, stock, real_states, gradients=False)


def serve_on_onednn(dtype=None):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    with without_the_native_engine():
        return serve(dtype, "cpu")


def serve_in_16_bits(dtype):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    stock = bert().eval().to("cpu", dtype)
    return compare(ff.freeze(copy.deepcopy(stock)), stock, real_states, gradients=False)


def serve_t5_in_float16():
    stock = t5().half().encoder
    ours = ff.freeze(copy.deepcopy(stock), torch.float16)
    return compare(ours, stock, real_states, gradients=False)


def generate():
    stock, steps = t5(), []
    ours = ff.freeze(copy.deepcopy(stock))
    for beams in (1, 2):
        options, found = SOURCE | {"max_new_tokens": 4, "num_beams": beams}, []
        steps += ff.explain(lambda o=options, f=found: f.append(ours.generate(**o)))
        assert torch.equal(found[0], stock.generate(**options))
    return steps


def transcribe():
    (ours, stock), inputs, found = whisper.pair(ff.accelerate), whisper.recordings(40), []
    options = {"return_timestamps": True, "return_token_timestamps": True, "temperature": 0.0}
    options |= {"logprob_threshold": -9.0, "no_speech_threshold": 0.5, "max_new_tokens": 4}
    steps = ff.explain(lambda: found.append(whisper.transcribe(ours, inputs, **options)))
    whisper.assert_same_transcript(found[0], whisper.transcribe(stock, inputs, **options))
    return steps


def train_on_a_subclass():
    class Tagged(torch.Tensor):
        pass

    def call(model, x):
        padding = MASK == 0
        return model(x.as_subclass(Tagged), src_key_padding_mask=padding) * MASK[..., None]

    stock = torch_encoder()
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    return compare(ours, stock, call, x=randn(2, 6, 16))


def time_the_gpu():
    x = torch.zeros(1, device=DEVICE)
    steps = ff.explain(Clock(DEVICE).gpu_seconds, lambda: x.add_(1))
    assert x.item() > 5
    return steps


RECOMPUTATION = (
    "_is_fwd_grad_enabled",
    "_top_saved_tensors_default_hooks",
    "_current_graph_task_id",
)
MODES = ("_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_current_level")
EVERY_ROUTE = [train, train_with_a_hook, serve, generate]
# For each name, the workloads that need it.
ON_ANY_DEVICE = {
    **dict.fromkeys((*names.OWN_HOOKS, *names.GLOBAL_HOOKS), (train, train_with_a_hook)),
    **dict.fromkeys(("_modules", "_parameters", "_forward_hooks", *MODES[1:]), EVERY_ROUTE),
    **dict.fromkeys(("_buffers", "_is_replica", "_version", MODES[0]), (serve, generate)),
    **dict.fromkeys(("_attn_implementation", "ALL_ATTENTION_FUNCTIONS"), (train, generate)),
    **dict.fromkeys(
        (
            *names.SEARCH_METHODS, *names.INPUT_METHODS, *names.LOOP_METHODS,
            names.ASSISTED_SEARCH, "_reorder_cache", "_is_user_defined",
            "_pad_token_tensor", "_eos_token_tensor",
        ),
        (generate,),
    ),
    **dict.fromkeys(
        (
            *names.WINDOW_METHODS, *names.ALIGNMENT_FUNCTIONS, names.NEXT_PROMPT,
            "_no_speech_prob", "_detect_timestamp_from_logprob",
        ),
        (transcribe,),
    ),
    **dict.fromkeys(names.PACKED_OPS, (serve_on_onednn,)),
    **dict.fromkeys(names.INT8_OPS, (partial(serve_on_onednn, torch.int8),)),
    "_is_mkldnn_bf16_supported": [partial(serve_in_16_bits, torch.bfloat16)],
    "_is_mkldnn_fp16_supported": [partial(serve_in_16_bits, torch.float16)],
    names.MOVE_METHOD: [serve_without_the_originals],
    "TensorGuards": [train, serve],
    "_subclasses": [train_on_a_subclass],
    "_keep_in_fp32_modules": [serve_t5_in_float16],
    "_gradient_checkpointing_func": [train_checkpointed],
    "_relative_position_bucket": [train_t5, generate],
    names.MASK_METHOD: [train, serve],
}  # fmt: skip
ON_A_GPU = {
    **dict.fromkeys(("_modules", "_version", MODES[0]), (train_as_a_graph,)),
    **dict.fromkeys(RECOMPUTATION[1:], (train_as_a_graph, train_through_a_view)),
    RECOMPUTATION[0]: [train_through_a_view],
    **dict.fromkeys(names.POOL_FUNCTIONS, (train_as_a_graph,)),
    **dict.fromkeys(
        (
            *names.DISPATCH_TYPES, *names.DISPATCH_KEYS, "_empty_strided_cuda",
            "_cuda_getCurrentRawStream",
            *[name for name, private in names.TABLE.items() if private.home.startswith("triton")],
        ),
        (train,),
    ),
    "_cuda_releasePool": [train_as_a_graph, generate],
    "_cache_enabled": [train_a_parametrisation_as_a_graph],
    "_foreach_copy_": [serve],
    "_sleep": [time_the_gpu],
}  # fmt: skip
CASES = [
    pytest.param(name, work, id=f"{name}-{getattr(work, 'func', work).__name__}", marks=marks)
    for table, marks in ((ON_ANY_DEVICE, pytest.mark.unsimulated), (ON_A_GPU, pytest.mark.gpu))
    for name, workloads in table.items()
    for work in workloads
]


@contextmanager
def our_warnings():
    """Those of the block that come from fastformer, once it has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    texts = [(str(one.message), one.filename) for one in caught]
    messages += [
        text for text, file in texts if "site-packages" not in file or "fastformer" in text
    ]


@cache
def has_run_whole(work):
    """So the classes and caches of an earlier model are there, as they may be for a user."""
    with our_warnings() as messages:
        steps = work()
    assert not any(step.path == "unavailable" for step in steps)
    assert not any("does not use" in message for message in messages)


def test_every_name_is_taken_away():
    assert {*ON_ANY_DEVICE, *ON_A_GPU, "_dynamo_marked_constant"} == {*names.TABLE}


@pytest.mark.parametrize(("name", "work"), CASES)
def test_without_a_name_results_are_stocks_and_one_warning_says_so(name, work):
    if not isinstance(work, partial):  # in 8 or 16 bits, the whole route is meant to round
        has_run_whole(work)
    with hidden(name), our_warnings() as messages:
        steps = work()
    feature = names.TABLE[name].feature
    assert len(messages) == 1 and name in messages[0] and feature in messages[0], messages
    assert any(step.op == feature and name in step.reason for step in steps)


@pytest.mark.parametrize(
    ("name", "work", "op", "path"),
    [
        ("_prefill", generate, "search", "transformers"),
        ("_update_finished_beams", generate, "search", "cached"),
        ("_forward_hooks", train, "model", "transformers"),
        ("_current_level", serve, "weights", "unfrozen"),
        pytest.param(
            "_cuda_releasePool", train_as_a_graph, "graph", "eager", marks=pytest.mark.gpu
        ),
        pytest.param("AutocastCUDA", train, "layer", "unfused", marks=pytest.mark.gpu),
    ],
)
def test_the_route_that_steps_aside_gives_the_reason(name, work, op, path):
    with hidden(name), pytest.warns(UserWarning, match=name):
        steps = [step for step in work() if step.op == op and step.path != "graph"]
    assert steps and all(step.path == path and name in step.reason for step in steps)


@pytest.mark.unsimulated
@pytest.mark.parametrize("name", [names.ASSISTED_SEARCH, "_sample"])
def test_a_method_that_transformers_has_really_renamed(name):
    generation = transformers.generation.utils
    stock = t5()
    stock.__class__ = type("NeverAccelerated", (type(stock),), {})
    with nothing_reported() as patch, our_warnings() as messages:
        mixin, modes = generation.GenerationMixin, generation.GENERATION_MODES_MAPPING
        patch.setattr(mixin, "renamed", getattr(mixin, name), raising=False)
        patch.delattr(mixin, name)
        for mode in [mode for mode, method in modes.items() if method == name]:
            patch.setitem(modes, mode, "renamed")
        ours, options = ff.accelerate(copy.deepcopy(stock)), SOURCE | {"max_new_tokens": 3}
        assert torch.equal(ours.generate(**options), stock.generate(**options))
        paths = encoders.paths(ours.generate, "search", **options)
    assert len(messages) == 1 and name in messages[0]
    assert ("fused" in paths, "transformers" in paths) == (name != "_sample", name == "_sample")


@pytest.mark.unsimulated
@pytest.mark.parametrize("name", ["_modules", "_parameters", "_global_forward_hooks"])
def test_a_model_still_compiles_whole(name):
    stock = torch_encoder()
    torch.compiler.reset()
    with hidden(name), pytest.warns(UserWarning, match=name):
        ours = ff.accelerate(copy.deepcopy(stock))
        ours.compile(backend="eager", fullgraph=True)
        x = randn(2, 3, 16)
        with torch.no_grad():
            actual = {"output": ours(x)}
    torch.compiler.reset()
    inputs = {"module": stock, "x": x}
    assert_within_tolerance(
        actual, lambda module, x: {"output": module(x)}, inputs, tolerance.MODEL
    )


def test_without_dynamos_mark_the_public_decorator_is_used(monkeypatch):
    marked = []
    monkeypatch.setattr(torch.compiler, "assume_constant_result", marked.append)
    compat.constant_when_compiled(lambda: 0)
    assert not marked
    with hidden("_dynamo_marked_constant"):
        compat.constant_when_compiled(print)
    assert marked == [print]


GONE_BEFORE_THE_IMPORT = """
import copy, functools, sys, warnings, torch
removed = []
for path in sorted(sys.argv[1:], key=len, reverse=True):
    *home, name = path.split(".")
    owner = functools.reduce(getattr, home[1:], torch)
    if name in vars(owner):
        removed.append((owner, name, vars(owner)[name]))
        delattr(owner, name)
warnings.simplefilter("error")
import fastformer as ff
warnings.simplefilter("always")
for owner, name, value in removed:
    if name.startswith(("_global", "_apply", "_are_functorch")):  # no module of torch runs without
        setattr(owner, name, value)
layer = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
stock, x = torch.nn.TransformerEncoder(layer, 1), torch.randn(2, 3, 8)
actual, expected = ff.freeze(copy.deepcopy(stock))(x), stock(x)
for owner, name, value in removed:  # `assert_close` imports parts of torch that need them
    setattr(owner, name, value)
torch.testing.assert_close(actual, expected)
print(len(removed))
"""


@pytest.mark.unsimulated
def test_names_that_are_gone_before_the_import():
    paths = [
        f"{private.home}.{name}"
        for name, private in names.TABLE.items()
        if private.home.startswith("torch") and not private.in_code
        # Torch's own `torch.library`, which our import calls, needs these two.
        and name not in ("_subclasses", "DispatchKeySet")
    ]  # fmt: skip
    done = python("-c", GONE_BEFORE_THE_IMPORT, *paths)
    assert int(done.stdout) > 15 and "fastformer does not use" in done.stderr
