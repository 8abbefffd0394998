import json

import pytest
import torch

import fastformer as ff
from fastformer.models import BertConfig, BertForPreTraining, BertModel
from tests.harness.compare import EVERYTHING, LOSS, check_module, randomized
from tests.harness.device import DEVICE

from .test_checkpoints import rewrite

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 23,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": 12,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.3,
}
MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0], [0, 0, 1, 0, 1, 1]], device=DEVICE)
IDS = (torch.arange(18, device=DEVICE).view(3, 6) + 3) * MASK
INPUTS = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": IDS % 2}
# One label stands on padding, which then has to be computed.
LABELS = torch.full_like(IDS, -100).put_(torch.tensor([1, 4, 9, 16], device=DEVICE), IDS[0, :4])
TARGETS = {"labels": LABELS, "next_sentence_label": torch.tensor([0, 1, 1], device=DEVICE)}
KEPT = MASK[..., None]


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES)
    randomized(transformers.BertForPreTraining(config)).save_pretrained(tmp_path)
    return tmp_path


def load(folder, name="BertForPreTraining"):
    stock = getattr(transformers, name).from_pretrained(folder, attn_implementation="sdpa")
    return getattr(ff.models, name).from_pretrained(folder).to(DEVICE), stock.to(DEVICE)


@pytest.mark.parametrize("kernels", [None, (*EVERYTHING, *LOSS)], ids=["reference", "kernels"])
def test_the_loss_and_every_gradient_match_transformers(folder, kernels):
    def call(model, **inputs):
        out = model(**inputs)
        return out.loss, out.seq_relationship_logits

    ours, stock = load(folder)
    check_module(ours, stock, INPUTS | TARGETS, kernels, call)
    assert ours(**INPUTS, **TARGETS).prediction_logits is None


def test_hidden_states_pooler_and_logits_match_transformers(folder):
    def hidden(model, keep=1, **inputs):
        out = model(**inputs, output_hidden_states=True)
        return out.pooler_output, *(
            state * keep for state in (out.last_hidden_state, *out.hidden_states)
        )

    check_module(
        *load(folder, "BertModel"), INPUTS, None, hidden, lambda m, **x: hidden(m, KEPT, **x)
    )
    calls = [lambda m, keep=keep, **x: m(**x).prediction_logits * keep for keep in (1, KEPT)]
    check_module(*load(folder), INPUTS, None, *calls)


def test_attentions_positions_and_no_mask(folder):
    ours, stock = load(folder, "BertModel")
    stock.set_attn_implementation("eager")
    inputs = INPUTS | {"position_ids": IDS % 12, "output_attentions": True}
    torch.testing.assert_close(ours(**inputs).attentions, stock(**inputs).attentions)
    torch.testing.assert_close(ours(IDS.cpu())[:2], stock(IDS)[:2])


def test_a_hook_on_a_layer_fires_and_one_on_a_mere_group_is_refused(folder):
    ours, stock = load(folder)
    for model in (ours, stock):
        model.bert.encoder.layer[0].register_forward_hook(lambda module, args, out: out.sin())
    check_module(ours, stock, INPUTS | TARGETS, call=lambda m, **x: m(**x).loss)
    with pytest.raises(TypeError, match="would not fire"):
        ours.bert.encoder.layer[0].output.register_forward_hook(print)


def test_a_hook_on_the_decoder_sees_every_position_and_changes_no_loss(folder):
    ours, _ = load(folder)
    expected, shapes = ours(**INPUTS, **TARGETS).loss, []
    ours.cls.predictions.decoder.register_forward_hook(
        lambda m, args, out: shapes.append(out.shape)
    )
    torch.testing.assert_close(ours(**INPUTS, **TARGETS).loss, expected)
    assert shapes == [(3, 6, 23)]


@pytest.mark.parametrize("name", ["BertModel", "BertForPreTraining"])
@pytest.mark.parametrize("tied", [True, False])
def test_transformers_loads_what_we_save(tmp_path, name, tied):
    ours = randomized(getattr(ff.models, name)(BertConfig(**SIZES, tie_word_embeddings=tied)))
    ours.save_pretrained(tmp_path)
    stock, report = getattr(transformers, name).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    for loaded in (stock, type(ours).from_pretrained(tmp_path)):
        torch.testing.assert_close(
            loaded.state_dict(), ours.state_dict(), rtol=0, atol=0, check_device=False
        )


def test_old_names_shards_and_a_byte_order_mark(folder, tmp_path_factory):
    ours, stock = load(folder)
    shards = tmp_path_factory.mktemp("shards")
    stock.save_pretrained(shards, max_shard_size="4KB")
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    for new, name in old.items():
        rewrite(folder, lambda t, a=new, b=name: {key.replace(a, b): x for key, x in t.items()})
    rewrite(folder, lambda t: t | {"bert.embeddings.position_ids": torch.arange(12)})
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    for source in (folder, shards):
        loaded = BertForPreTraining.from_pretrained(source).to(DEVICE)
        torch.testing.assert_close(loaded.state_dict(), ours.state_dict(), rtol=0, atol=0)


def test_a_missing_weight_is_an_error(folder):
    rewrite(folder, lambda t: {name: x for name, x in t.items() if "pooler" not in name})
    with pytest.raises(
        ValueError, match=r"lacks 2 of the model's weights: \['pooler.dense.weight'"
    ):
        BertModel.from_pretrained(folder)
    assert (
        BertModel.from_pretrained(folder, add_pooling_layer=False)(IDS.cpu()).pooler_output is None
    )


def test_a_pickle_is_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="never loaded"):
        BertModel.from_pretrained(folder)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        BertModel.from_pretrained(folder / "absent")


@pytest.mark.parametrize(
    "change",
    [{"position_embedding_type": "relative_key"}, {"is_decoder": True}, {"model_type": "roberta"}],
)
def test_a_config_that_is_not_covered_is_refused_by_name(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=f"{[*change][0]}=.* is not supported"):  # noqa: RUF015
        BertModel.from_pretrained(folder)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"input_ids": IDS + 16}, r"input_ids\[0, 4\] is 23, but there are 23 words"),
        ({"token_type_ids": IDS}, r"token_type_ids\[0, 0\] is 3, but there are 2 token types"),
        ({"labels": LABELS - 1}, r"labels\[0, 0\] is -101"),
        ({"input_ids": IDS.repeat(1, 3)}, "length 18, but the model has 12 positions"),
        ({"attention_mask": MASK[:2]}, r"attention_mask has shape \(2, 6\), expected \(3, 6\)"),
        ({"attention_mask": (1 - MASK) * -1e4}, "not additive"),
        ({"input_ids": IDS[0]}, r"must be a \(batch, length\) tensor"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        BertForPreTraining(BertConfig(**SIZES))(**INPUTS | change)
