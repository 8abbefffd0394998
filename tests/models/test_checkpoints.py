"""What is saved comes back, or the save is refused and the folder stays as it was."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from fastformer import models
from fastformer.models import BertConfig, BertForPreTraining, BertModel, EncoderDecoder
from tests.harness.compare import randomized
from tests.harness.device import DEVICE

from .test_encoder_decoder import SRC, TGT, small

WORDS = "bert.embeddings.word_embeddings"


def tied():
    return small(tie_weights=True, share_embeddings=True)


def bert(cls=BertForPreTraining, **options):
    return randomized(cls(BertConfig(11, 8, 2, 2, 12, max_position_embeddings=6), **options))


def put(model, name, value):
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


def setting(name, make):
    return lambda model: put(model, name, make(model) if callable(make) else make)


def everywhere(kind, attribute, value):
    return lambda model: [
        setattr(m, attribute, value) for m in model.modules() if isinstance(m, kind)
    ]


def matrix(*shape):
    return lambda model: nn.Parameter(torch.randn(shape))


def ties(model):
    first = {}
    return [first.setdefault(x.data_ptr(), name) for name, x in model.state_dict().items()]


def outputs(model):
    """In training mode, so that the rates of dropout count."""
    torch.manual_seed(1)
    model.train()
    return model(SRC, TGT) if isinstance(model, EncoderDecoder) else model(SRC, SRC != 0)[:3]


def round_trip(model, folder):
    model.to(DEVICE).save_pretrained(folder)
    loaded = type(model).from_pretrained(folder).to(DEVICE)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert ties(loaded) == ties(model)
    return loaded


KEPT = {
    "untied head": (tied, setting("generator.proj.weight", matrix(11, 16))),
    "untied source": (tied, setting("src_embed.0.lut", lambda m: nn.Embedding(13, 16, 0))),
    "tied later": (small, setting("generator.proj.weight", lambda m: m.tgt_embed[0].lut.weight)),
    "assigned": (tied, lambda m: m.load_state_dict(m.state_dict(), assign=True)),
    "fewer layers": (small, lambda m: [stack.layers.pop(0) for stack in (m.encoder, m.decoder)]),
    "pad id": (small, setting("pad_id", 2)),
    "post-norm": (
        small,
        everywhere(nn.TransformerEncoderLayer | nn.TransformerDecoderLayer, "norm_first", False),
    ),
    "dropout": (small, everywhere(nn.Dropout, "p", 0.25)),
    "one eps": (small, setting("decoder.norm.eps", 0.5)),
    "more positions": (
        small,
        setting("tgt_embed.1", lambda m: models.PositionalEncoding(16, 0, 6000)),
    ),
    "other positions": (small, lambda m: m.src_embed[1].pe.mul_(2)),
    "rounded positions": (small, lambda m: m.bfloat16().float()),
    "a criterion": (small, setting("criterion", lambda m: nn.CrossEntropyLoss())),
    "bert untied": (bert, setting("cls.predictions.decoder.weight", matrix(11, 8))),
    "bert own bias": (bert, setting("cls.predictions.decoder.bias", matrix(11))),
    "bert positions": (
        bert,
        setting("bert.embeddings.position_embeddings", lambda m: nn.Embedding(9, 8)),
    ),
    "bert fewer layers": (bert, lambda m: m.bert.encoder.layer.pop(0)),
    "bert dropout": (bert, everywhere(nn.Dropout, "p", 0.25)),
    "bert stale config": (bert, lambda m: setattr(m.config, "layer_norm_eps", 0.5)),
    "bert words": (
        lambda: bert(BertModel),
        setting("embeddings.word_embeddings", lambda m: nn.Embedding(13, 8)),
    ),
    "bert no pooler": (lambda: bert(BertModel), setting("pooler", None)),
}


@pytest.mark.parametrize("build, change", KEPT.values(), ids=KEPT)
def test_a_changed_model_comes_back_as_it_is_now(tmp_path, build, change):
    change(model := build())
    loaded = round_trip(model, tmp_path)
    torch.testing.assert_close(outputs(loaded), outputs(model), rtol=0, atol=0)


def test_each_weight_keeps_its_dtype_and_saving_draws_no_random_numbers(tmp_path):
    model = small().bfloat16()
    model.decoder.norm.float()
    state = torch.get_rng_state()
    loaded = round_trip(model, tmp_path)
    assert loaded.src_embed[1].pe.dtype == torch.bfloat16 and torch.get_rng_state().equal(state)


def test_a_subclass_of_bert_keeps_its_own_weights(tmp_path):
    class Classifier(BertModel):
        def __init__(self, config):
            super().__init__(config, add_pooling_layer=False)
            self.head = nn.Linear(8, 3)

    assert round_trip(bert(Classifier), tmp_path).head.out_features == 3


def test_transformers_loads_a_bert_that_was_untied_and_cut(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = bert()
    put(model, "cls.predictions.decoder.weight", nn.Parameter(torch.randn(11, 8, device=DEVICE)))
    model.bert.encoder.layer.pop(0)
    model.save_pretrained(tmp_path)
    stock = transformers.BertForPreTraining.from_pretrained(tmp_path).to(DEVICE)
    torch.testing.assert_close(stock.state_dict(), model.state_dict(), rtol=0, atol=0)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


LAYER, BERT_LAYER = "decoder.layers.1", "bert.encoder.layer.1"
REFUSED = {
    "decoder.layers has 1 modules": (small, lambda m: m.decoder.layers.pop(0)),
    "activation is <built-in function gelu>": (
        small,
        setting(f"{LAYER}.activation", lambda m: F.gelu),
    ),
    "norm_first is False": (small, setting(f"{LAYER}.norm_first", False)),
    "num_heads is 4": (small, setting(f"{LAYER}.self_attn.num_heads", 4)),
    "linear1 is a Doubled": (small, setting(f"{LAYER}.linear1", lambda m: Doubled(16, 32))),
    "decoder.norm is missing": (small, setting("decoder.norm", None)),
    "is tied to decoder.layers.0": (small, setting(LAYER, lambda m: m.decoder.layers[0])),
    r"proj.weight has shape \(11, 16\)": (
        small,
        setting("tgt_embed.0.lut", lambda m: nn.Embedding(13, 16)),
    ),
    "proj.bias is missing": (small, setting("generator.proj.bias", None)),
    "was replaced": (small, setting("src_embed", lambda m: nn.Embedding(11, 16))),
    "src_embed has 3 modules": (small, lambda m: m.src_embed.append(nn.Tanh())),
    "weight_orig would have no place": (
        small,
        lambda m: prune.identity(m.generator.proj, "weight"),
    ),
    "original0 would have no place": (
        small,
        lambda m: parametrizations.weight_norm(m.generator.proj),
    ),
    "holds no values": (small, lambda m: m.to("meta")),
    r"bias has shape \(11,\)": (bert, setting(WORDS, lambda m: nn.Embedding(13, 8))),
    "activation is 'relu'": (bert, setting(f"{BERT_LAYER}.activation", "relu")),
    "dropout.p is 0.5": (bert, setting(f"{BERT_LAYER}.output.dropout.p", 0.5)),
    "head.weight would have no place": (bert, setting("head", lambda m: nn.Linear(8, 2))),
    "as JSON": (bert, lambda m: m.config.extra.update(labels={1, 2})),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_would_not_come_back_is_refused_and_nothing_is_written(tmp_path, message):
    build, change = REFUSED[message]
    model = build()
    model.save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    change(model)
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(ValueError, match=message):
            model.save_pretrained(folder)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_write_that_fails_is_an_os_error_and_keeps_the_old_model(tmp_path):
    resource = pytest.importorskip("resource")
    (old := small(layers=1).cpu()).save_pretrained(tmp_path)
    new, limits = small().cpu(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"could not write .*model\.safetensors"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            new.save_pretrained(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    loaded = EncoderDecoder.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), old.state_dict(), rtol=0, atol=0)


def test_a_released_file_with_two_values_for_a_tied_weight_loads_untied():
    model = EncoderDecoder.from_pretrained(Path(__file__).parent / "untied_32dc983")
    table = torch.arange(44.0).view(11, 4)
    assert model.src_embed[0].lut.weight is model.tgt_embed[0].lut.weight
    assert model.tgt_embed[0].lut.weight.equal(table) and model.generator.proj.weight.equal(-table)


def rewrite(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(edit(tensors), path)


def add(folder, tensors):
    rewrite(folder, lambda stored: stored | tensors)


@pytest.mark.parametrize("offset", [0, 1])
def test_bert_stays_tied_only_if_the_two_values_are_equal(tmp_path, offset):
    model = bert().cpu()
    model.save_pretrained(tmp_path)
    words = model.get_submodule(WORDS).weight.detach()
    add(tmp_path, {"cls.predictions.decoder.weight": words + offset})
    loaded = BertForPreTraining.from_pretrained(tmp_path)
    head, table = loaded.cls.predictions.decoder.weight, loaded.get_submodule(WORDS).weight
    assert table.equal(words) and head.equal(words + offset)
    assert (head is table) == loaded.config.tie_word_embeddings == (offset == 0)


def test_a_tie_that_the_file_leaves_open_is_named(tmp_path):
    tied().save_pretrained(tmp_path)
    add(tmp_path, {"tgt_embed.0.lut.weight": torch.ones(11, 16)})
    with pytest.warns(UserWarning, match="generator.proj.weight was tied to"):
        model = EncoderDecoder.from_pretrained(tmp_path)
    assert model.generator.proj.weight is model.tgt_embed[0].lut.weight


def test_weights_that_are_integers_are_refused(tmp_path):
    small().save_pretrained(tmp_path)
    add(tmp_path, {"generator.proj.bias": torch.ones(11, dtype=torch.int8)})
    with pytest.raises(ValueError, match=r"generator\.proj\.bias .* holds I8"):
        EncoderDecoder.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "build, change, message",
    [
        (small, {"heads": ...}, r"lacks \['heads'\]"),
        (small, {"depth": 2}, r"unknown keys: \['depth'\]"),
        (small, {"layers": "2"}, "layers must be a positive integer, got '2'"),
        (small, {"norm_first": "false"}, "norm_first .* must be true or false"),
        (small, {"dropout": float("nan")}, "dropout must be a number, from 0 to 1"),
        (small, {"pad_id": None}, "pad_id=None"),
        (small, {"settings": {"encoder.training": 1}}, "settings must name"),
        (small, {"settings": {"encoder.norm.eps": "0"}}, "encoder.norm.eps must be a number"),
        (bert, {"layer_norm_eps": "1e-12"}, "layer_norm_eps must be a number"),
        (bert, {"pad_token_id": 11}, "pad_token_id is 11, but there are 11 words"),
        (bert, {"hidden_act": ["gelu"]}, "hidden_act must be one of"),
    ],
)
def test_a_bad_config_is_named(tmp_path, build, change, message):
    (model := build()).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | change
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))
    with pytest.raises(ValueError, match=message):
        type(model).from_pretrained(tmp_path)


def test_a_bad_index_of_shards_is_named(tmp_path):
    bert().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(ValueError, match="must have a weight_map"):
        BertModel.from_pretrained(tmp_path)
