"""`keep_weights=False`: serving goes on, and what needs the originals raises without harm."""

import copy
import gc
import pickle
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer.engine.freed import FreedWeight
from tests.harness.compare import randn, randomized
from tests.integration import encoders, seq2seq

from .checks import frozen, on_the_cpu, real_states, without_the_native_engine

NAMES_THE_OPTION = "keep_weights=False"


def freed_names(model):
    return {name for name, x in model.named_parameters() if isinstance(x, FreedWeight)}


def both(stock, dtype=None):
    return frozen(stock, dtype, keep_weights=False), frozen(stock, dtype)


@on_the_cpu
@pytest.mark.parametrize("family", encoders.CONFIGS)
@pytest.mark.parametrize("dtype", [None, torch.int8, torch.bfloat16])
def test_every_encoder_gives_what_it_gives_with_its_weights(family, dtype):
    (freed, kept), inputs = both(encoders.build(family), dtype), encoders.inputs(family)
    for options in ({}, {"output_hidden_states": True}, {"output_attentions": True}):
        assert torch.equal(freed(**inputs, **options)[0], kept(**inputs, **options)[0])
    linears = [n for n, m in kept.named_modules() if isinstance(m, nn.Linear) and "layer" in n]
    assert {name.rpartition(".")[0] for name in freed_names(freed)} == {*linears}
    assert (freed.dtype, freed.num_parameters()) == (kept.dtype, kept.num_parameters())


@on_the_cpu
@pytest.mark.parametrize("family", seq2seq.CONFIGS)
@pytest.mark.parametrize("route", [nullcontext, without_the_native_engine])
def test_every_encoder_decoder_still_searches_and_scores(family, route):
    with route():
        models, source = both(seq2seq.build(family), torch.int8), seq2seq.source(family)
        for options in ({"num_beams": 2}, {"do_sample": True, "top_k": 1}):
            assert torch.equal(*(m.generate(**source, **options, max_new_tokens=5) for m in models))
        assert torch.equal(*(model(**source, labels=seq2seq.LABELS).loss for model in models))
    assert freed_names(models[0]) and not any("embed" in name for name in freed_names(models[0]))


@on_the_cpu
def test_torchs_transformer_and_our_own_models():
    src, tgt, ids = randn(5, 2, 16), randn(3, 2, 16), encoders.IDS
    search = {"bos_id": 1, "eos_id": 2, "max_new_tokens": 4}
    cases = [
        (nn.Transformer(16, 2, 1, 1, 32), lambda model: model(src, tgt)),
        (ff.models.BertModel(ff.models.BertConfig(23, 16, 1, 2, 32)), lambda model: model(ids)[0]),
        (
            ff.models.make_model(23, 23, layers=1, d_model=16, d_ff=32, heads=2),
            lambda model: model.generate(ids, **search),
        ),
    ]
    for stock, call in cases:
        freed, kept = both(randomized(stock))
        assert freed_names(freed) and torch.equal(call(freed), call(kept))


@on_the_cpu
def test_the_originals_are_freed_at_once_but_for_one_that_an_embedding_shares():
    model = encoders.build("Bert", vocab_size=32).eval()
    shared, own = (layer.intermediate.dense for layer in model.encoder.layer)
    shared.weight = model.embeddings.word_embeddings.weight
    kept, memory = frozen(model), weakref.ref(own.weight.untyped_storage())
    gc.disable()
    try:
        ff.freeze(model, keep_weights=False)
        assert memory() is None
    finally:
        gc.enable()
    assert shared.weight is model.embeddings.word_embeddings.weight
    assert torch.equal(real_states(model, **encoders.INPUTS), real_states(kept, **encoders.INPUTS))
    shared.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match=NAMES_THE_OPTION):
        model(**encoders.INPUTS)


@on_the_cpu
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_loaded_model_lets_go_of_its_mapped_file(tmp_path):
    other_model().save_pretrained(tmp_path)
    model = type(other_model()).from_pretrained(tmp_path)
    expected = frozen(model)(**encoders.INPUTS).logits
    ff.freeze(model, keep_weights=False)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert torch.equal(model(**encoders.INPUTS).logits, expected)


@on_the_cpu
@pytest.mark.parametrize("route", [nullcontext, without_the_native_engine])
@pytest.mark.parametrize("dtype", [None, torch.int8, torch.bfloat16])
def test_a_batch_with_no_tokens_does_not_need_the_originals(route, dtype):
    with route():
        model = frozen(encoders.build("Bert"), dtype, keep_weights=False)
        states = model(encoders.IDS, torch.zeros_like(encoders.IDS)).last_hidden_state
        assert states.shape[:2] == encoders.IDS.shape and states.isfinite().all()
        stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
        assert frozen(stack, dtype, keep_weights=False)(randn(0, 3, 16)).shape == (0, 3, 16)
        model = frozen(seq2seq.build("Bart"), dtype, keep_weights=False)
        unscored = torch.full_like(seq2seq.LABELS, -100)
        assert model(**seq2seq.source("Bart"), labels=unscored).loss.isnan()  # as stock's is


def with_a_hook(model):
    with model.bert.encoder.layer[0].output.dense.register_forward_hook(lambda *_: None):
        model(**encoders.INPUTS)


def under_autocast(model):
    with torch.autocast("cpu"):
        model(**encoders.INPUTS)


NEEDS = {
    "restore": ff.restore,
    "freeze": ff.freeze,
    "state_dict": lambda model: model.state_dict(),
    "load": lambda model: model.load_state_dict(other_model().state_dict()),
    "half": lambda model: model.half(),
    "a part in double": lambda model: model.bert.double(),
    "move": lambda model: model.to("meta"),
    "copy": copy.deepcopy,
    "pickle": pickle.dumps,
    "read": lambda model: model.bert.encoder.layer[0].output.dense.weight.sum(),
    "write": lambda model: model.bert.encoder.layer[0].output.dense.weight.data.zero_(),
    "the original forward": lambda model: model(**encoders.INPUTS, output_hidden_states=[1]),
    "hook": with_a_hook,
    "autocast": under_autocast,
    "export": lambda model: torch.export.export(model, (encoders.IDS,)),
}


def other_model():
    return encoders.build("Bert", "ForSequenceClassification")


@on_the_cpu
@pytest.mark.parametrize("need", NEEDS)
@pytest.mark.filterwarnings("ignore:fastformer")
def test_what_needs_them_raises_and_the_model_goes_on_serving(need):
    model = frozen(other_model(), torch.int8, keep_weights=False)
    before = model(**encoders.INPUTS).logits
    with pytest.raises(RuntimeError, match=NAMES_THE_OPTION):
        NEEDS[need](model)
    assert torch.equal(model(**encoders.INPUTS).logits, before)


@on_the_cpu
@pytest.mark.parametrize(
    "need, reason", [("autocast", "autocast"), ("the original forward", "output_hidden_states")]
)
def test_the_error_says_why_a_call_needs_them(need, reason):
    with pytest.raises(RuntimeError, match=reason):
        NEEDS[need](frozen(other_model(), keep_weights=False))


@on_the_cpu
def test_saving_leaves_an_earlier_checkpoint_whole(tmp_path):
    stock = other_model()
    stock.save_pretrained(tmp_path)
    saved = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(RuntimeError, match=NAMES_THE_OPTION):
        frozen(stock, keep_weights=False).save_pretrained(tmp_path)
    assert saved == {path: path.read_bytes() for path in tmp_path.iterdir()}


@on_the_cpu
def test_moves_that_change_nothing_go_through_as_pipelines_make_them(tmp_path):
    library, transformers = pytest.importorskip("sentence_transformers"), encoders.transformers
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path), other_model().save_pretrained(tmp_path)
    embedders = both(library.SentenceTransformer(str(tmp_path), device="cpu"))
    assert torch.equal(*(one.encode(["a b", "c"], convert_to_tensor=True) for one in embedders))
    models = [one.cpu().float().requires_grad_(False) for one in both(other_model())]
    first, second = (
        transformers.pipeline("text-classification", one, tokenizer=tokenizer, device="cpu")("a b")
        for one in models
    )
    assert first == second and "Linear" in repr(models[0])


@on_the_cpu
def test_a_layer_that_cannot_be_packed_keeps_its_weights():
    stock = encoders.build("Bert")
    stock.encoder.layer[0].intermediate.intermediate_act_fn = nn.Mish()
    with pytest.warns(UserWarning, match="leaves a layer on its original weights"):
        freed, kept = both(stock)
        assert torch.equal(freed(**encoders.INPUTS)[0], kept(**encoders.INPUTS)[0])
    assert {name[:15] for name in freed_names(freed)} == {"encoder.layer.1"}


@pytest.mark.gpu
def test_on_a_gpu_it_is_refused():
    with pytest.raises(ValueError, match="keep_weights=False is for the CPU"):
        ff.freeze(encoders.build("Bert"), keep_weights=False)
