"""Batches from `DataCollatorWithFlattening`, parted exactly where the stock model parts them."""

import warnings

import pytest
import torch

from tests.harness.compare import EVERYTHING, check_call, check_module
from tests.harness.device import DEVICE

from .encoders import CLASSES, IDS, TEXT, build, loss, pair, paths, transformers

pytestmark = pytest.mark.filterwarnings("ignore:position_ids restart")


def flattened(lengths=(5, 1, 9, 3), **options):
    rows = [{"input_ids": IDS[0].roll(n)[:n].tolist()} for n in lengths]
    batch = transformers.DataCollatorWithFlattening(**options)(rows)
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}


def stock_parts_them(family):
    """That depends on the family and on the version of transformers."""
    model, batch = build(family), flattened()
    ids, positions = batch["input_ids"], batch["position_ids"]
    with_other_neighbours = torch.cat([ids[:, :5], ids[:, 5:].flip(1)], 1)
    return torch.equal(
        *(model(x, position_ids=positions)[0][:, :5] for x in (ids, with_other_neighbours))
    )


@pytest.mark.unsimulated
@pytest.mark.parametrize("family", TEXT)
@pytest.mark.parametrize("ones", [False, True])
def test_stocks_loss_and_one_warning_where_sentences_see_each_other(family, ones):
    ours, stock = pair(family, "ForMaskedLM", {})
    batch = flattened(return_flash_attn_kwargs=True, return_seq_idx=True)
    if ones:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_module(ours, stock, batch, call=loss)
        steps = {op: paths(ours, op, **batch) for op in ("model", "packing")}
    parted = stock_parts_them(family) and not ones
    assert steps == {"model": set(), "packing": {"packed"} if parted else set()}
    assert sum("attends across" in str(one.message) for one in caught) == (not parted)


@pytest.mark.parametrize("options", [{}, {"fused_loss": True}, {"graphs": True}])
def test_on_the_kernels(options):
    ours, stock = pair("Bert", "ForMaskedLM", options)
    check_module(ours, stock, flattened(), EVERYTHING, loss)
    check_module(ours, stock, flattened((2, 2, 2, 4, 4, 1, 3)), [], loss)
    assert paths(ours, "graph", **flattened()) == ({"replayed"} if "graphs" in options else set())


@pytest.mark.parametrize("positions", [IDS % 5, IDS[:1] % 5, torch.arange(12)[None].to(DEVICE)])
def test_several_rows_under_a_classifier(positions):
    given = {"input_ids": IDS, "position_ids": positions, "labels": CLASSES}
    check_module(*pair("Bert", "ForSequenceClassification"), given, call=loss)


def test_a_call_that_cannot_be_packed_gets_the_same_parts_from_a_mask():
    ours, stock = pair("Bert", "ForMaskedLM", attn_implementation="eager")
    batch = flattened() | {"output_attentions": True}
    check_call(ours, stock, **batch)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(loss(compiled, **flattened()), loss(stock, **flattened()))


def test_positions_that_restart_in_the_padding_draw_no_warning():
    ours, _ = pair("DistilBert")
    mask = (torch.arange(12, device=DEVICE) < 7).long().expand(3, -1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ours(IDS, mask, position_ids=mask.cumsum(1) * mask)[0][:, :7].any(-1).all()
