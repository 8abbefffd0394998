"""Hooks, wrappers, subclasses and settings: other people's code gets what stock gives it."""

import copy
import pickle
import types
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import fastformer as ff
from fastformer.engine.state import set_options
from tests.harness.compare import check_module, randn, randomized
from tests.harness.device import DEVICE
from tests.harness.explained import paths_in_order
from tests.models import test_bert
from tests.models.test_encoder_decoder import SRC, TGT, classic, small
from tests.nn.test_skip_padding import MASKS, SOURCE, models

from .encoders import CLASSES, loss
from .test_huggingface import HEADS, INPUTS, TEXTS, build, pair, saved_with_tokenizer

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:Support for mism")
LABELLED = INPUTS | {"labels": CLASSES}


def overheard(model, name, call):
    """The tensors and flags of each call of one module."""
    calls = []

    def listen(module, args, kwargs):
        values = dict(enumerate(args)) | kwargs
        calls.append({k: x for k, x in values.items() if isinstance(x, torch.Tensor | bool)})

    with model.get_submodule(name).register_forward_pre_hook(listen, with_kwargs=True):
        call(model)
    return calls


def test_every_module_of_a_transformer_is_called_as_torch_calls_it():
    ours, stock = models()
    for model in (ours, stock):  # so that the memory holds no zeros in place of its padding
        set_options(model.encoder, skip_padding=False)
    inputs = {"src": randn(4, 7, 16), "tgt": randn(4, 5, 16), "src_mask": randn(7, 7) > 1} | MASKS
    inputs["src_mask"][:, [0, 3, 6]] = False
    names = [name for name, module in stock.named_modules() if not name.endswith("layers")]
    for name in names:
        heard = [overheard(model, name, lambda m: m(**inputs)) for model in (ours, stock)]
        torch.testing.assert_close(*heard, msg=lambda text, name=name: f"{name}: {text}")
    assert len(names) == 29


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_every_module_inside_transformers_is_called_as_there(family):
    ours, stock = pair(family)
    names = [name for name, _ in stock.base_model.named_modules() if name and name[-5:] != "layer"]
    for name in (f"{stock.base_model_prefix}.{name}" for name in names):
        heard = [overheard(model, name, lambda m: m(**INPUTS)) for model in (ours, stock)]
        torch.testing.assert_close(*heard, msg=lambda text, name=name: f"{name}: {text}")
    assert len(names) > 30


@pytest.mark.parametrize("name", ["bert.embeddings.LayerNorm", "cls.predictions.transform.dense"])
def test_our_bert_shows_its_hooks_the_batch_too(name):
    model = ff.models.BertForPreTraining(test_bert.SIZES).to(DEVICE)
    (call,) = overheard(model, name, lambda m: m(**INPUTS, **test_bert.TARGETS))
    assert call[0].shape == (3, 6, 16)


@pytest.mark.parametrize("name", ["encoder.layers.0.linear2", "decoder.norm", "generator.proj"])
def test_and_so_does_the_encoder_decoder(name):
    model = small()
    (call,) = overheard(model, name, lambda m: m.loss(SRC, TGT))
    assert call[0].dim() == 3 and len(call[0]) == 3
    with model.get_submodule(name).register_forward_hook(lambda *args: None):
        assert model.attention_maps(SRC, TGT).cross.shape == (2, 3, 2, 4, 5)


def test_an_activation_that_mixes_positions_sees_them_all():
    ours, stock = (model.encoder for model in models())
    for model in (ours, stock):
        model.layers[0].activation = lambda x: x.cumsum(1)
    inputs = {"src": randn(4, 7, 16), "src_key_padding_mask": SOURCE}
    check_module(ours, stock, inputs, None, None, lambda m, **x: m(**x) * ~SOURCE[..., None])


def lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def test_what_works_row_by_row_keeps_the_packing():
    ours = ff.accelerate(lora(build(), lora_dropout=0.1), skip_padding=True)
    assert paths_in_order(ours, "packing", **INPUTS) == ["packed"]
    encoder = models()[0].encoder
    layer = encoder.layers[0]
    prune.l1_unstructured(layer.linear1, "weight", 0.5)
    parametrize.register_parametrization(layer.linear2, "weight", nn.Tanh())
    layer.norm1, layer.activation = nn.RMSNorm(16, device=DEVICE), nn.Mish()
    assert paths_in_order(encoder, "packing", randn(4, 7, 16), None, SOURCE) == ["packed"]


def test_lora_that_depends_on_the_sentence_or_is_watched_does_not():
    stock = lora(build()).eval()
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    names = {"adapter_names": ["__base__", "default", "default"]}
    torch.testing.assert_close(ours(**INPUTS, **names).logits, stock(**INPUTS, **names).logits)
    name = "base_model.model.bert.encoder.layer.1.output.dense.lora_A.default"
    torch.testing.assert_close(*(overheard(m, name, lambda m: m(**INPUTS)) for m in (ours, stock)))


def test_torch_never_calls_the_output_projection():
    ours, stock = (model.encoder for model in models())
    for model in (ours, stock):
        model.layers[0].self_attn.out_proj.register_forward_hook(lambda module, args, out: -out)
    check_module(ours, stock, {"src": randn(4, 7, 16)})


def test_an_attention_with_another_layout_than_its_stack():
    ours, stock = models()
    for model in (ours, stock):
        model.decoder.layers[0].multihead_attn.batch_first = False
    check_module(ours, stock, {"src": randn(4, 5, 16), "tgt": randn(4, 5, 16)})


def test_a_class_whose_forward_was_patched(monkeypatch):
    ours, stock = pair()
    for cls in (nn.Linear, type(stock.bert.encoder.layer[0].intermediate)):
        monkeypatch.setattr(cls, "forward", lambda self, x, old=cls.forward: old(self, x).sin())
        check_module(ours, stock, LABELLED, call=loss)


def attention_of(model):
    own = next(m for name, m in model.named_modules() if name.endswith("layer.0.attention"))
    return getattr(own, "self", own)


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
@pytest.mark.parametrize(
    "name, value", [("scaling", 1.0), ("attention_head_size", 4), ("is_causal", True)]
)
def test_settings_are_read_where_transformers_reads_them(family, name, value):
    ours, stock = pair(family)
    inputs = {"input_ids": INPUTS["input_ids"], "labels": CLASSES}
    before = loss(stock, **inputs)
    for model in (ours, stock):
        setattr(attention_of(model), name, value)
    check_module(ours, stock, inputs, call=loss)
    assert loss(stock, **inputs) != before


def test_heads_cut_out_of_the_weights():
    stock = build()
    attention = stock.bert.encoder.layer[0].attention
    for name in ("query", "key", "value"):
        setattr(attention.self, name, nn.Linear(16, 8, device=DEVICE))
    attention.output.dense = nn.Linear(8, 16, device=DEVICE)
    check_module(ff.accelerate(copy.deepcopy(stock)), stock, LABELLED, call=loss)


def test_a_registered_attention_function_is_called(monkeypatch):
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    sdpa = functions["sdpa"]
    monkeypatch.setitem(
        functions._local_mapping, "sdpa", lambda m, q, *a, **k: sdpa(m, -q, *a, **k)
    )
    with pytest.warns(UserWarning, match="attention function 'sdpa' is not one of"):
        ours, stock = pair()
    check_module(ours, stock, LABELLED, call=loss)


def test_a_fallback_inside_a_layer_still_gives_zeros_at_the_padding():
    ours, stock = pair("Bert", "Model")
    ours.encoder.layer[0].register_forward_hook(lambda *args: None)
    expected = stock(**INPUTS)
    actual = ours(**INPUTS, return_dict=False)
    torch.testing.assert_close(actual, (expected[0] * test_bert.KEPT, expected[1]))


@pytest.mark.parametrize("ours_is", ["packed", "padded", "our own"])
def test_every_returned_state_is_in_the_pooled_outputs_graph(ours_is):
    ours, stock = pair("Bert", "Model")
    if ours_is == "our own":
        ours = ff.models.BertModel(stock.config).to(DEVICE)
        ours.load_state_dict(stock.state_dict())
    elif ours_is == "padded":
        ours.encoder.layer[0].output.dense.register_forward_hook(lambda *args: None)

    def saliency(model):
        out = model(**INPUTS, output_hidden_states=True)
        states = [*out.hidden_states, out.last_hidden_state]
        grads = torch.autograd.grad(out.pooler_output.sum(), states)
        return [(grad * test_bert.KEPT)[:2] for grad in grads]  # the third starts with padding

    torch.testing.assert_close(saliency(ours), saliency(stock))


def test_colberts_queries_keep_their_expansion_and_documents_are_packed(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    if not hasattr(library, "MultiVectorEncoder"):
        pytest.skip("needs a sentence-transformers with ColBERT")
    stock = library.MultiVectorEncoder(saved_with_tokenizer(build("Bert", "Model"), tmp_path))
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    for model in (ours, stock):  # set after `accelerate`
        model[0].query_expansion = {"strategy": "fixed", "attend": False, "length": 10}
    torch.testing.assert_close(ours.encode_query(TEXTS), stock.encode_query(TEXTS))
    assert paths_in_order(ours.encode_document, "packing", TEXTS) == ["packed"]


def test_fx_records_each_drop_in_as_one_call():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.transformer, self.norm = models()[1], nn.LayerNorm(16, device=DEVICE)
            self.attention = nn.MultiheadAttention(16, 2, device=DEVICE)

        def forward(self, x):
            return self.attention(query=x, key=x, value=self.norm(self.transformer(x, x)))[0]

    stock, x = Model(), randn(4, 5, 16)
    traced = [torch.fx.symbolic_trace(m) for m in (ff.accelerate(copy.deepcopy(stock)), stock)]
    assert traced[0].code == traced[1].code
    torch.testing.assert_close(traced[0](x), stock(x))
    assert torch.fx.symbolic_trace(ff.nn.LayerNorm(16, device=DEVICE))(x).shape == x.shape


def gpt():
    config = transformers.GPT2Config(vocab_size=23, n_embd=8, n_layer=1, n_head=1)
    return transformers.GPT2Model(config).to(DEVICE)


def test_whatever_is_left_alone_is_named_in_a_warning_and_by_explain():
    class Own(nn.TransformerEncoderLayer):
        def forward(self, src):
            return super().forward(src)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gpt, self.own, self.bert = (
                gpt(),
                Own(8, 1, 8, device=DEVICE),
                build("Bert", "Model"),
            )

        def forward(self, ids):
            return self.own(self.gpt(ids)[0]), self.bert(ids)

    model = Model()
    with pytest.warns(UserWarning, match=r"gpt \(GPT2Model\) is left alone.*own \(Own\) is left"):
        ff.accelerate(model)
    model.bert.encoder.layer[1].output.dense.register_forward_hook(lambda *args: None)
    steps = {(step.module, step.path) for step in ff.explain(model, INPUTS["input_ids"])}
    assert steps >= {
        ("gpt", "transformers"),
        ("own", "torch"),
        ("bert.encoder.layer.1.output.dense", "module"),
    }
    assert ff.explain(build(), **INPUTS)[0][:3] == ("bert", "BertModel", "transformers")


def test_a_called_layer_is_listed():
    encoder = models()[0].encoder
    encoder.layers[0].register_forward_hook(lambda *args: None)
    assert ff.explain(encoder, randn(4, 7, 16))[0][:3] == ("layers.0", "layer", "module")


@pytest.mark.parametrize(
    "name", ["bert", "bert.encoder.layer.1", "bert.encoder.layer.0.output.dense"]
)
def test_the_forward_that_device_map_puts_on_a_module_is_named(name):
    hooks = pytest.importorskip("accelerate.hooks")
    model = build()
    hooks.add_hook_to_module(model.get_submodule(name), hooks.AlignDevicesHook(DEVICE))
    with pytest.warns(UserWarning, match=r"bert \(BertModel\) is not fused throughout"):
        ff.accelerate(model)


def test_a_hub_kernel_on_an_activation_changes_nothing():
    class Gelu:
        def forward(self, x):
            raise AssertionError

    Gelu.forward.__qualname__ = "Gelu.forward"
    model = build()
    activation = model.bert.encoder.layer[0].intermediate.intermediate_act_fn
    activation.kernel_layer_name, activation.forward = (
        "GeLU",
        types.MethodType(Gelu.forward, activation),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert paths_in_order(ff.accelerate(model), "packing", **INPUTS) == ["packed"]


@pytest.mark.parametrize(
    "make", [lambda: models()[1], build, lambda: build("Roberta", "ForMaskedLM")]
)
def test_restore_leaves_no_trace(make):
    model = make()
    before = [(type(module), {*vars(module)}) for module in model.modules()]
    assert ff.restore(ff.accelerate(model, skip_padding=True, graphs=True)) is model
    assert [(type(module), {*vars(module)}) for module in model.modules()] == before
    assert b"fastformer" not in pickle.dumps(model)


def test_our_own_models_work_on_after_restore_and_a_class_that_cannot_be_is_named():
    for model in (small(), classic()):
        expected = model(SRC, TGT)
        torch.testing.assert_close(ff.restore(model)(SRC, TGT), expected)
    norm = randomized(ff.nn.LayerNorm(16))
    parametrize.register_parametrization(norm, "weight", nn.Tanh())
    with pytest.warns(UserWarning, match="ParametrizedLayerNorm is not restored"):
        ff.restore(norm)


@pytest.mark.parametrize(
    "cls, method",
    [
        (nn.MultiheadAttention, "forward"),
        (nn.LayerNorm, "forward"),
        (nn.TransformerEncoderLayer, "forward"),
        (nn.TransformerDecoderLayer, "_ff_block"),
        (nn.TransformerEncoder, "forward"),
        (nn.Transformer, "forward"),
    ],
)
def test_a_patch_on_one_of_torchs_classes(cls, method, monkeypatch):
    def bent(*args, old=getattr(cls, method), **kwargs):  # noqa: B008
        out = old(*args, **kwargs)
        return (out[0].sin(), None) if isinstance(out, tuple) else out.sin()

    ours, stock = models()
    monkeypatch.setattr(cls, method, bent)
    inputs = {"src": randn(4, 7, 16), "tgt": randn(4, 5, 16), "src_key_padding_mask": SOURCE}
    check_module(ours, stock, inputs | {"memory_key_padding_mask": SOURCE})


@pytest.mark.parametrize("name", ["BertModel", "BertForSequenceClassification"])
def test_a_patch_on_a_model_of_transformers(name, monkeypatch):
    def halved(self, input_ids, *args, old=getattr(transformers, name).forward, **kwargs):  # noqa: B008
        return old(self, input_ids // 2, *args, **kwargs)

    ours, stock = pair()
    monkeypatch.setattr(getattr(transformers, name), "forward", halved)
    check_module(ours, stock, LABELLED, call=loss)


def test_our_bert_calls_a_hooked_base_and_a_replaced_pooler_and_refuses_a_replaced_group():
    class Mean(nn.Module):
        def forward(self, hidden):
            return hidden.mean(1)

    stock = build("Bert", "ForPreTraining")
    ours, inputs = ff.models.BertForPreTraining(stock.config).to(DEVICE), INPUTS | test_bert.TARGETS
    ours.load_state_dict(stock.state_dict())
    assert len(overheard(ours, "bert", lambda m: check_module(m, stock, inputs, call=loss))) == 1
    ours.bert.pooler = stock.bert.pooler = Mean()
    check_module(ours, stock, inputs, call=loss)
    ours.bert.encoder.layer[0].output = stock.bert.encoder.layer[0].output
    with pytest.raises(TypeError, match="a BertOutput has replaced a module that only groups"):
        ours(**inputs)


def test_a_patch_that_came_before_accelerate_gets_every_position(monkeypatch):
    def mean(self, input_ids, attention_mask):
        return self.roberta(input_ids, attention_mask)[0].mean(1)

    monkeypatch.setattr(transformers.RobertaForSequenceClassification, "forward", mean)
    check_module(*pair("Roberta", skip_padding=False), INPUTS)


def test_heads_of_the_users_own_under_any_name():
    class MyForTokenClassification(transformers.BertForTokenClassification):
        def forward(self, input_ids, attention_mask):
            return self.classifier(self.bert(input_ids, attention_mask)[0]) * test_bert.KEPT

    class Tagger(transformers.BertForTokenClassification):
        pass

    config, labels = build().config, {"labels": INPUTS["input_ids"] % 2}  # also at the padding
    for cls, inputs in ((MyForTokenClassification, INPUTS), (Tagger, INPUTS | labels)):
        stock = randomized(cls(config))
        ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
        check_module(ours, stock, inputs, call=loss if cls is Tagger else None)


@pytest.mark.parametrize("order", [1, -1])
def test_heads_that_share_a_base_model_each_get_what_they_read(order):
    heads = ["ForQuestionAnswering", "ForTokenClassification", "ForSequenceClassification"][::order]
    stock = nn.ModuleDict({head: build("DistilBert", head) for head in heads})
    for model in stock.values():
        model.distilbert = stock[heads[0]].distilbert
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    for head in heads:
        check_module(ours[head], stock[head], INPUTS | HEADS[head], call=loss)
    assert paths_in_order(ours["ForSequenceClassification"], "packing", **INPUTS) == ["packed"]
