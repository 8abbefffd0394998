"""When a batch is packed, asked or unasked, and when it must not be."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer.engine import fusable
from fastformer.ops import host
from tests.harness.compare import EVERYTHING, check_module, randn, randomized
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.explained import paths_in_order
from tests.integration.encoders import CLASSES, loss
from tests.integration.test_huggingface import INPUTS, pair
from tests.models.test_bert import IDS, LABELS, MASK, SIZES
from tests.models.test_encoder_decoder import SRC, TGT, small
from tests.nn.test_skip_padding import MASKS, SOURCE, models

pytestmark = pytest.mark.filterwarnings(
    "ignore:enable_nested_tensor", "ignore:Support for mismatched"
)
KERNELS = EVERYTHING if ON_GPU else None


def test_a_batch_without_padding_is_not_packed():
    ones, ids = torch.ones_like(MASK), IDS + 1
    assert paths_in_order(pair("Bert", "Model")[0], "packing", ids, ones) == ["padded"]
    assert paths_in_order(ff.models.BertModel(SIZES).to(DEVICE), "packing", ids, ones) == ["padded"]
    assert paths_in_order(small(), "packing", SRC + 1, TGT + 1) == ["padded"]
    assert paths_in_order(small(), "packing", SRC, TGT + 1) == ["packed"]
    encoder, x = models()[0].encoder, randn(4, 7, 16)
    assert paths_in_order(encoder, "packing", x, None, SOURCE & False) == ["padded"]
    check_module(
        *pair(), {"input_ids": ids, "attention_mask": ones, "labels": CLASSES}, KERNELS, loss
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("heads", [(), (4,)], ids=["2-D", "3-D"])
def test_masks_that_hide_nothing_do_not_stop_the_packing(dtype, heads):
    ours, _ = models()
    inputs = {"src": randn(4, 7, 16), "tgt": randn(4, 5, 16)} | MASKS | {"tgt_mask": None}
    sizes = {"src_mask": (7, 7), "tgt_mask": (5, 5), "memory_mask": (5, 7)}
    empty = {n: torch.zeros(*heads, *size, dtype=dtype, device=DEVICE) for n, size in sizes.items()}
    assert paths_in_order(ours, "packing", **inputs | empty) == ["packed", "packed"]
    assert torch.equal(ours(**inputs | empty), ours(**inputs))


@pytest.mark.parametrize("family", ["Bert", "Roberta", "XLMRoberta", "DistilBert"])
def test_a_stock_classifier_skips_padding_unasked(family):
    ours, stock = pair(family, skip_padding=False)
    check_module(ours, stock, INPUTS | {"labels": CLASSES}, KERNELS, loss)
    assert paths_in_order(ours, "packing", **INPUTS) == ["packed"]
    assert paths_in_order(ours.base_model, "packing", **INPUTS) == []
    ours, stock = pair(family, "ForMultipleChoice", skip_padding=False)
    choices = {name: x[None] for name, x in INPUTS.items()}
    check_module(ours, stock, choices | {"labels": CLASSES[1:2]}, call=loss)
    assert paths_in_order(ours, "packing", **choices) == ["packed"]


@pytest.mark.parametrize(
    "family, name",
    [
        ("Bert", "bert"),
        ("Bert", "bert.pooler"),
        ("Bert", "bert.encoder.layer.1"),
        ("Bert", "bert.encoder.layer.0.intermediate.dense"),
        ("Bert", "bert.encoder.layer.1.output.LayerNorm"),
        ("Roberta", "classifier"),
    ],
)
def test_it_does_not_where_a_hook_would_see_it(family, name):
    seen = []

    def look(module, args, out):
        seen.append(out[0] if name == "bert" else args[0])

    for model in pair(family, skip_padding=False):
        model.get_submodule(name).register_forward_hook(look)
        model(**INPUTS)
    torch.testing.assert_close(*seen)


def test_nor_where_hidden_states_are_returned():
    ours, stock = pair(skip_padding=False)
    states = [model(**INPUTS, output_hidden_states=True).hidden_states for model in (ours, stock)]
    torch.testing.assert_close(*states)


def test_a_whole_transformer_skips_the_sources_padding_unless_someone_sees_it():
    stock = models()[1]
    ours, inputs = ff.accelerate(copy.deepcopy(stock)), MASKS.copy()
    inputs |= {"src": randn(4, 7, 16), "tgt": randn(4, 5, 16)}
    check_module(ours, stock, inputs, KERNELS)
    assert paths_in_order(ours, "packing", **inputs) == ["packed"]
    for memory_padding in (None, SOURCE.flip(0)):
        unmasked = inputs | {"memory_key_padding_mask": memory_padding}
        check_module(ours, stock, unmasked)
        assert "packed" not in paths_in_order(ours, "packing", **unmasked)
    for name in ("encoder", "encoder.norm", "decoder.layers.0.multihead_attn"):
        with ours.get_submodule(name).register_forward_hook(lambda *args: None):
            assert paths_in_order(ours, "packing", **inputs) == []


@pytest.mark.parametrize("name", ["transformers", "Transformer", "EncoderDecoder", "BertModel"])
def test_every_module_is_checked_before_the_masks_are_read(name):
    if name == "Transformer":
        model, inputs = models()[0], {"src": randn(4, 7, 16), "tgt": randn(4, 5, 16)} | MASKS
    elif name == "EncoderDecoder":
        model, inputs = small(), {"src": SRC, "tgt": TGT}
    else:
        model = pair()[0] if name == "transformers" else ff.models.BertModel(SIZES).to(DEVICE)
        inputs = INPUTS
    model.eval()  # a change, after which the model has to be described again
    calls, download = mock.Mock(), host.download
    calls.layer.side_effect, calls.download.side_effect = fusable.layer, download
    with (
        mock.patch.object(fusable, "layer", calls.layer),
        mock.patch("fastformer.engine.packing.download", calls.download),
        mock.patch("fastformer.models.token_masks.download", calls.download),
        mock.patch("fastformer.models.bert.model.download", calls.download),
    ):
        model(**inputs)
    order = [call[0] for call in calls.mock_calls]
    assert {*order} == {"layer", "download"} and order == sorted(order, reverse=True)


def test_no_call_leaves_anything_on_a_module_for_another_thread_to_find():
    classifier, tagger = pair()[0].eval(), pair("Bert", "ForMaskedLM")[0].eval()
    jobs = [
        lambda: classifier(**INPUTS).logits,
        lambda: classifier.bert(**INPUTS)[0],
        lambda: tagger(**INPUTS, labels=LABELS).logits,
        lambda: tagger(**INPUTS).logits,
    ]
    expected = [job() for job in jobs]
    setter = {"autospec": True, "side_effect": nn.Module.__setattr__}
    with (
        mock.patch.object(nn.Module, "__setattr__", **setter) as sets,
        ThreadPoolExecutor(4) as pool,
    ):
        actual = [*pool.map(lambda job: job(), jobs * 5)]
    assert not {call.args[0] for call in sets.mock_calls} & {
        *classifier.modules(),
        *tagger.modules(),
    }
    torch.testing.assert_close(actual, expected * 5, rtol=0, atol=0)


def test_a_replaced_pooler_gets_every_position():
    class Mean(nn.Module):
        def forward(self, hidden):
            return hidden.mean(1)

    ours, stock = pair()
    ours.bert.pooler = stock.bert.pooler = randomized(Mean())
    check_module(ours, stock, INPUTS | {"labels": CLASSES}, call=loss)


def test_the_cpu_computes_a_little_padding_with_the_same_results():
    ours, stock = (model.encoder.cpu() for model in models())
    x, padding = torch.randn(4, 7, 16), torch.arange(28).view(4, 7) == 13
    assert paths_in_order(ours, "packing", x, None, padding) == ["padded"]
    expected = stock(x, None, padding).masked_fill(padding[..., None], 0)
    torch.testing.assert_close(
        ours(x.masked_fill(padding[..., None], torch.nan), None, padding), expected
    )
