"""A frozen model gives stock's results, in every family and in `generate`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer.engine.backends import torch_ops
from tests import simulator
from tests.harness.compare import padding_mask, randn, randomized
from tests.harness.device import DEVICE
from tests.integration import encoders, seq2seq

from .checks import (
    assert_frozen,
    check,
    frozen,
    needs_onednn,
    on_the_cpu,
    real_states,
    without_the_native_engine,
)


@pytest.mark.parametrize("family", encoders.CONFIGS)
def test_every_encoder(family):
    stock, inputs = encoders.build(family), encoders.inputs(family)
    ours = frozen(stock)
    assert isinstance(ours, type(stock)) and type(ours).__name__ == type(stock).__name__
    check(ours, stock, real_states, **inputs)
    check(ours, stock, real_states, **{name: x[:1] for name, x in inputs.items()})


@on_the_cpu
@pytest.mark.parametrize("family", ["Bert", "T5"])
@pytest.mark.parametrize("sentences", [1, 2])
def test_attention_goes_by_sentence_alone_and_packed(family, sentences, monkeypatch):
    """The general attention gives the same results, so only its absence shows the route."""
    monkeypatch.delattr(torch_ops, "attend_heads")
    models = encoders if family == "Bert" else seq2seq
    stock, ids = models.build(family), seq2seq.SOURCE[:sentences]
    inputs = {"input_ids": ids, "attention_mask": (ids != seq2seq.PAD).long()}
    if family == "Bert":
        check(frozen(stock), stock, real_states, **inputs)
    else:
        labels = seq2seq.LABELS[1:][:sentences]
        check(frozen(stock), stock, lambda model, **x: model(**x, labels=labels).loss, **inputs)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForQuestionAnswering"])
def test_heads_that_read_one_position_or_all(head):
    stock = encoders.build("Bert", head)
    check(frozen(stock), stock, lambda model, **x: model(**x)[0], **encoders.INPUTS)


@pytest.mark.parametrize("family", seq2seq.CONFIGS)
def test_every_encoder_decoder_and_its_search(family):
    stock, source = seq2seq.build(family), seq2seq.source(family)
    ours = frozen(stock)
    check(ours, stock, lambda model, **x: model(**x, labels=seq2seq.LABELS).loss, **source)
    for options in ({"num_beams": 3}, {"output_scores": True, "return_dict_in_generate": True}):
        found = [model.generate(**source, max_new_tokens=6, **options) for model in (ours, stock)]
        assert torch.equal(*(getattr(one, "sequences", one) for one in found))
    assert_frozen(ours.generate, **source, max_new_tokens=2)


@pytest.mark.parametrize(
    "options",
    [{"activation": "gelu"}, {"batch_first": True, "norm_first": True, "bias": False}],
    ids=["post-norm", "pre-norm"],
)
@pytest.mark.parametrize("low", [None, torch.bfloat16])
def test_torchs_transformer(options, low):
    stock = randomized(nn.Transformer(16, 2, 1, 1, 32, **options))
    src, tgt, padding = randn(3, 100, 16), randn(3, 5, 16), padding_mask([100, 70, 95], 100)
    if not stock.batch_first:
        src, tgt = src.transpose(0, 1), tgt.transpose(0, 1)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = torch.ones(5, 5, dtype=torch.bool, device=DEVICE).triu(1)
    check(frozen(stock, low), stock, lambda model, **x: model(**x, **masks), low, src=src, tgt=tgt)


@pytest.mark.filterwarnings("error")
def test_our_own_models():
    stock = randomized(ff.models.make_model(23, 23, layers=1, d_model=16, d_ff=32, heads=2))
    ours, ids = frozen(stock), encoders.IDS[:2] * encoders.MASK[:2]
    check(ours, stock, lambda model: model.loss(ids, ids))
    options = {"bos_id": 1, "eos_id": 2, "max_new_tokens": 5, "beams": 2}
    assert torch.equal(ours.generate(ids, **options)[0], stock.generate(ids, **options)[0])
    stock = randomized(ff.models.BertModel(ff.models.BertConfig(23, 16, 1, 2, 32)))
    check(frozen(stock), stock, real_states, **encoders.INPUTS)


@on_the_cpu
@pytest.mark.parametrize("dtype", [None, torch.int8])
def test_without_onednn_it_still_works(monkeypatch, recwarn, dtype):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    stock = encoders.build("Bert")
    with without_the_native_engine():
        ours = frozen(stock, dtype)
        assert any("int8 needs" in str(one.message) for one in recwarn) == (dtype is not None)
        check(ours, stock, real_states, **encoders.INPUTS)
        assert "matmuls by torch" in str(ff.explain(ours, **encoders.INPUTS))


@on_the_cpu
@needs_onednn
@pytest.mark.parametrize("family", ["Bert", "ModernBert"])
def test_int8_keeps_the_direction_of_each_token(family):
    stock = encoders.build(family, hidden_size=64, initializer_range=0.05)
    ours, theirs = (real_states(m, **encoders.INPUTS) for m in (frozen(stock, torch.int8), stock))
    assert torch.cosine_similarity(ours, theirs).min() > 0.999
    # An error beyond even float16's rounding shows that the matmuls did run in int8.
    assert (ours - theirs).abs().max() > (theirs.half() - theirs).abs().max()


@pytest.mark.simulator
@pytest.mark.parametrize("autocast", [False, True])
def test_on_a_gpu_weights_are_cast_once_and_graphs_replay(autocast):
    model = frozen(encoders.build("Bert"), None if autocast else torch.bfloat16)
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, autocast):
        assert real_states(model, **encoders.INPUTS).dtype == torch.float32
        events = simulator.trace(lambda: model(**encoders.INPUTS))
    inside = events.names("node")
    assert events.count_of("replay") == 1 and inside["attention_forward"] == 2
    assert inside["aten::mm"] + inside["aten::addmm"] == 8 + 1  # and the pooler's
    assert not {"aten::cat", "aten::_foreach_copy_"} & {*inside}


@pytest.mark.parametrize("family", ["Bart", "T5"])
def test_a_search_in_half_precision_scores_as_under_autocast(family):
    stock, source = seq2seq.build(family), seq2seq.source(family)

    def first_logits(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 1}
        logits = model.generate(**source, **options).logits[0]
        return logits.to(next(model.parameters()).dtype)

    check(frozen(stock, torch.bfloat16), stock, first_logits, torch.bfloat16)


def test_a_source_of_padding_alone_and_an_encoder_that_is_frozen_alone():
    stock = randomized(ff.models.make_model(23, 23, layers=1, d_model=16, d_ff=32, heads=2))
    tgt = encoders.IDS[:2]
    check(frozen(stock), stock, lambda model: model(0 * tgt, tgt), wholly=False)
    core, embed = nn.Transformer(16, 2, 1, 1, 32, batch_first=True), nn.Embedding(23, 16)
    stock = ff.models.EncoderDecoder(core.encoder, core.decoder, embed, embed, nn.Linear(16, 23))
    ours = copy.deepcopy(randomized(stock).eval())
    ff.freeze(ours.encoder)
    check(ours, stock, lambda model: model(tgt, tgt), wholly=False)
    steps = ff.explain(ours, tgt, tgt)
    assert {step.module[:7] for step in steps if step.path == "frozen"} == {"encoder"}


def test_under_pipeline_and_sentence_transformers_from_several_threads(tmp_path):
    library, transformers = pytest.importorskip("sentence_transformers"), encoders.transformers
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    encoders.build("Bert", "ForSequenceClassification").save_pretrained(tmp_path)
    texts = ["a b c d e f a", "b", "c d"]
    embedder = library.SentenceTransformer(str(tmp_path), device=DEVICE.type)
    classifier = transformers.pipeline("text-classification", str(tmp_path), device=DEVICE)

    def answers(_=None):
        scores = [one["score"] for one in classifier(texts, batch_size=3)]
        return torch.tensor(scores), torch.tensor(embedder.encode(texts))

    expected = answers()
    ff.freeze(embedder), ff.freeze(classifier.model)
    assert_frozen(embedder.encode, texts)
    assert_frozen(classifier, texts)
    with ThreadPoolExecutor(3) as pool:
        for actual in pool.map(answers, range(6)):
            torch.testing.assert_close(actual, expected)


@on_the_cpu
def test_a_float16_t5_keeps_its_float32_residual():
    stock = seq2seq.build("MT5", "EncoderModel").eval().requires_grad_(False)
    stock.encoder.block[0].layer[1].DenseReluDense.wo.weight.mul_(5e4)
    with pytest.warns(UserWarning, match="wo may overflow in float16"):
        frozen(stock, torch.float16)
    for name, weight in stock.named_parameters():  # as `from_pretrained` leaves it
        weight.data = weight.data if ".wo." in name else weight.data.half()
    check(frozen(stock), stock, real_states, input_ids=seq2seq.SOURCE[:1])


@on_the_cpu
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_an_input_of_another_dtype_is_refused_as_by_stock(dtype):
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    for model in (stock, frozen(stock)):
        with pytest.raises(RuntimeError, match="same dtype"):
            model(randn(1, 4, 16, dtype=dtype))
