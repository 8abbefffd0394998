"""A frozen model on the CPU runs on the native engine, whole wherever it can."""

import copy
import gc
import random
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer import native
from fastformer.engine.state import state_of
from fastformer.freeing import return_free_memory
from fastformer.native import executable
from fastformer.native.extension import ISA_VARIABLE
from tests.harness.compare import check_call, padding_mask, randn, randomized
from tests.harness.processes import python, resident_mib
from tests.integration import encoders, seq2seq

from .checks import (
    check,
    frozen,
    needs_the_engine,
    on_the_cpu,
    real_states,
    without_the_native_engine,
)

pytestmark = [on_the_cpu, needs_the_engine]


def native_calls(function, *args, **kwargs):
    """How often C++ runs a program, once the weights are packed."""
    function(*args, **kwargs)
    run = executable.Executable.run
    with mock.patch.object(executable.Executable, "run", autospec=True, side_effect=run) as counted:
        function(*args, **kwargs)
    return counted.call_count


def reasons(function, op, *args, **kwargs):
    return {step.reason for step in ff.explain(function, *args, **kwargs) if step.op == op}


@pytest.mark.parametrize("family", encoders.CONFIGS)
@pytest.mark.parametrize("dtype", [None, torch.int8])
@torch.no_grad()
def test_an_encoder_is_one_call(family, dtype):
    assert native_calls(frozen(encoders.build(family), dtype), **encoders.inputs(family)) == 1


@pytest.mark.parametrize("family", seq2seq.CONFIGS)
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}])
def test_a_decoding_step_is_one_call(family, options):
    model, options = frozen(seq2seq.build(family)), seq2seq.source(family) | options
    short, long = (
        native_calls(model.generate, **options, min_new_tokens=count, max_new_tokens=count)
        for count in (3, 20)
    )
    assert long - short == 17


@pytest.mark.parametrize(
    "instruction_set", [] if native.load_error() else native.instruction_sets()
)
def test_a_variable_forces_an_instruction_set_and_explain_names_it(instruction_set, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, instruction_set)
    stock = encoders.build("ModernBert")
    check(ours := frozen(stock), stock, real_states, **encoders.INPUTS)
    expected = f"matmuls by the native engine, in float32 with {instruction_set}"
    assert reasons(ours, "attention", **encoders.INPUTS) == {expected}


def test_an_unknown_instruction_set_is_refused_before_anything_changes(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "avx3")
    model = encoders.build("Bert")
    with pytest.raises(ValueError, match=f"{ISA_VARIABLE} is 'avx3', expected one of"):
        ff.freeze(model)
    assert model.training and state_of(model).frozen is None


@pytest.mark.parametrize("family", ["Bert", "ModernBert"])
def test_attention_weights_come_op_by_op_from_the_same_packed_weights(family):
    stock = encoders.build(family, attn_implementation="eager").eval()
    inputs = {"input_ids": encoders.IDS, "output_attentions": True}
    with torch.no_grad():
        check_call(ours := frozen(stock), stock, **inputs)
    assert reasons(ours, "layer", **inputs) == {"the attention weights were asked for"}
    assert all("native engine" in reason for reason in reasons(ours, "feed_forward", **inputs))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("case", ["plain", "padding", "dense mask", "float padding", "unbatched"])
def test_torchs_encoder_under_every_kind_of_mask(batch_first, case):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    stock = randomized(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    x, padding = randn(3, 5, 16), padding_mask([5, 2, 4], 5)
    inputs = {"src": x[0] if case == "unbatched" else x if batch_first else x.transpose(0, 1)}
    inputs |= {
        "padding": {"src_key_padding_mask": padding},
        "dense mask": {"mask": randn(5, 5)},
        "float padding": {"src_key_padding_mask": randn(3, 5)},
    }.get(case, {})
    real = ~(padding if batch_first else padding.T)[..., None] if case == "padding" else 1
    check(frozen(stock), stock, lambda model, **x: model(**x) * real, **inputs)


def test_half_precision_goes_to_torchs_libraries_by_a_rule():
    stock = encoders.build("Bert")
    for model in (frozen(stock, torch.bfloat16), frozen(copy.deepcopy(stock).bfloat16())):
        assert not native_calls(model, **encoders.INPUTS)
        (reason,) = reasons(model, "feed_forward", **encoders.INPUTS)
        assert reason in ("matmuls by oneDNN", "matmuls by torch")


@pytest.mark.parametrize("family", ["Bert", "ModernBert", "MPNet"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_half_precision_model_in_int8_computes_as_its_float32_twin_does(family, dtype):
    half = encoders.build(family, hidden_size=64, initializer_range=0.05).to(dtype)
    ours = frozen(half, torch.int8)
    assert native_calls(ours, **encoders.INPUTS) == 1
    states, exact = (
        real_states(ours, **encoders.INPUTS),
        real_states(half.float(), **encoders.INPUTS),
    )
    assert states.dtype is dtype and torch.cosine_similarity(states.float(), exact).min() > 0.999


@pytest.mark.parametrize("dtype", [None, torch.int8])
@torch.no_grad()
def test_a_sequence_depends_on_neither_its_neighbours_nor_the_threads(dtype):
    model, threads = frozen(encoders.build("Bert"), dtype), torch.get_num_threads()
    alone = model(encoders.IDS[1:2, :4])[0]
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            for copies in (1, 30):
                batch = {name: x.repeat(copies, 1) for name, x in encoders.INPUTS.items()}
                assert torch.equal(model(**batch)[0][1:2, :4], alone)
    finally:
        torch.set_num_threads(threads)


def test_in_int8_a_search_scores_its_best_candidates_exactly():
    stock = seq2seq.build("Bart", tie_word_embeddings=False, vocab_size=500).eval()
    with torch.no_grad():  # so that the logits depend on the output layer alone
        stock.model.decoder.layers[-1].final_layer_norm.weight.zero_()
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}

    def best_logits(model):
        logits = model.generate(**seq2seq.source("Bart"), **options).logits[0]
        return logits.to(model.dtype).topk(8).values

    check_call(frozen(stock, torch.int8), stock, best_logits)


def test_layers_that_share_their_weights_share_the_packed_copy():
    stock = encoders.build("Bert")
    stock.encoder.layer[1] = stock.encoder.layer[0]
    check(ours := frozen(stock), stock, real_states, **encoders.INPUTS)
    packed = state_of(ours).frozen.copies["layers"].copies.matrices
    assert len(packed) == 8 and len({id(one.matrix.packed) for one in packed.values()}) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("dtype", [None, torch.int8, torch.bfloat16])
@torch.no_grad()
def test_memory_does_not_grow_with_the_shapes_seen(dtype):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 64}
    model, draw = frozen(encoders.build("Bert", **sizes), dtype), random.Random(0)

    def resident_after(calls):
        for _ in range(calls):
            lengths = torch.tensor([[draw.randint(1, 64)] for _ in range(draw.randint(1, 32))])
            mask = (torch.arange(int(lengths.max())) < lengths).long()
            model(5 * mask, mask)
        gc.collect()
        return_free_memory()
        return resident_mib()

    before = resident_after(1)
    assert resident_after(300) - before < 30


FORKED = """
import os, signal, torch
from fastformer.engine.state import state_of
from tests.serving.checks import frozen
from tests.integration import encoders
torch.set_num_threads(2)
model = frozen(encoders.build("Bert", "ForTokenClassification"), torch.int8, keep_weights=False)
call = torch.no_grad()(lambda: model(**encoders.INPUTS).logits)
expected = call()
state_of(model.bert).frozen.lock.acquire()  # as by a thread that is in the middle of a call
if os.fork() == 0:
    signal.alarm(60)
    os._exit(not torch.equal(call(), expected))
assert os.wait()[1] == 0
"""


@pytest.mark.offline
def test_a_forked_worker_serves_the_parents_model():
    assert python("-c", FORKED).returncode == 0


@pytest.mark.parametrize("family", ["Bert", "ModernBert", "MPNet"])
def test_without_the_engine_freeze_says_once_what_it_would_gain(family, recwarn):
    stock = encoders.build(family)
    with without_the_native_engine(warned=False):
        for _ in range(2):
            check(frozen(stock), stock, real_states, **encoders.INPUTS)
    (message,) = [str(one.message) for one in recwarn if "native" in str(one.message)]
    assert "was not built" in message and "as fast" in message and "GCC or Clang" in message
