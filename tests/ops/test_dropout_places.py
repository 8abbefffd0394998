"""With `places`, a few rows are dropped as they are in the whole batch, forward and backward."""

import pytest
import torch

from fastformer.ops.activation import activate
from fastformer.ops.layer_norm import Norm, add_norm
from fastformer.reference.dropout import Places, dropout
from tests.harness.compare import ACTIVATION, GATED, NORM, randn
from tests.harness.device import DEVICE
from tests.harness.kernels import fused, on_the_reference

P = 0.3
BATCH, LENGTH = 3, 47
TOTAL = BATCH * LENGTH
ROWS = {
    "packed": [*range(40), *range(47, 52), *range(94, 141)],
    "narrowed": [47, 94],
    "shuffled and repeated": [140, 3, 77, 3, 0, 139],
}


def _dropout(x, places):
    return dropout(x, P, places)


def _add_norm(x, places):
    norm = Norm(x.new_ones(x.shape[-1]), None, 1e-5)
    return torch.cat(add_norm(x, x.detach(), norm, dropout_p=P, pre_norm=True, places=places), -1)


def _activation(gated, projected):
    def op(x, places):
        # The identity keeps the matmul exact, whatever the number of rows.
        weight = torch.eye(x.shape[-1] // (1 + gated)).to(x) if projected else None
        options = {"gated": gated, "weight": weight, "places": places}
        return activate(x, None, "relu", dropout_p=P, **options)

    return op


OPS = {
    "dropout": (_dropout, None),
    "add_norm": (_add_norm, NORM),
    "activation": (_activation(False, False), ACTIVATION),
    "activation and matmul": (_activation(False, True), ACTIVATION),
    "gated": (_activation(True, False), GATED),
    "gated and matmul": (_activation(True, True), GATED),
}
ROUTES = [(name, "reference") for name in OPS]
ROUTES += [(name, "kernels") for name, (_, kernels) in OPS.items() if kernels]


def _run(op, x, places=None):
    """The result and the gradient as matrices, and the generator's next number."""
    torch.manual_seed(7)
    x = x.detach().requires_grad_()
    y = op(x, places)
    y.backward(torch.linspace(1, 2, y.shape[-1]).to(y).expand_as(y))
    return y.detach().flatten(0, -2), x.grad.flatten(0, -2), torch.rand(1, device=x.device)


def _assert_follows_places(op, x, rows):
    rows = torch.tensor(rows, device=x.device)
    y, dx, next_number = _run(op, x)
    placed = _run(op, x.flatten(0, 1)[rows], Places(rows, TOTAL))
    torch.testing.assert_close(placed, (y[rows], dx[rows], next_number))
    assert torch.equal(placed[0] == 0, y[rows] == 0)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("dtype, width", [(torch.float32, 50), (torch.bfloat16, 272)])
@pytest.mark.parametrize("name, route", ROUTES)
def test_rows_are_dropped_as_in_the_whole_batch(name, route, dtype, width, rows):
    op, kernels = OPS[name]
    with fused(*kernels) if route == "kernels" else on_the_reference():
        _assert_follows_places(op, randn(BATCH, LENGTH, width, dtype=dtype), ROWS[rows])


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["add_norm", "activation", "gated"])
def test_the_kernels_take_strided_places_and_read_none_past_the_last(name):
    op, kernels = OPS[name]
    x, rows = randn(TOTAL, 16), torch.arange(TOTAL, device=DEVICE)[1::29]
    with fused(*kernels):
        y, dx, _ = _run(op, x)
        torch.testing.assert_close(_run(op, x[rows], Places(rows, TOTAL))[:2], (y[rows], dx[rows]))


@pytest.mark.parametrize("device", sorted({"cpu", DEVICE.type}))
@pytest.mark.parametrize("layout", ["transposed", "misaligned"])
def test_the_references_mask_does_not_follow_memory(layout, device):
    if layout == "transposed":
        x = torch.randn(LENGTH, BATCH, 16, device=device).transpose(0, 1)
    else:
        x = torch.randn(TOTAL * 16 + 1, device=device)[1:].view(BATCH, LENGTH, 16)
    _assert_follows_places(_dropout, x, ROWS["packed"])


@pytest.mark.parametrize("name", ["add_norm", "activation", "gated"])
def test_a_traced_op_keeps_its_places(name):
    op, kernels = OPS[name]
    x, rows = randn(TOTAL, 16), torch.tensor(ROWS["narrowed"], device=DEVICE)
    traced = torch.compile(op, backend="aot_eager", fullgraph=True)
    with fused(*kernels):
        y, dx, _ = _run(op, x)
        placed = _run(traced, x[rows], Places(rows, TOTAL))
    torch.testing.assert_close(placed[:2], (y[rows], dx[rows]))


@pytest.mark.parametrize("name", ["add_norm", "activation"])
def test_bad_places_raise(name):
    op, x, rows = OPS[name][0], randn(4, 16), torch.arange(4, device=DEVICE)
    with pytest.raises(ValueError, match=r"places.rows has shape \(3,\), expected \(4,\)"):
        op(x, Places(rows[:3], 8))
    with pytest.raises(TypeError, match=r"must be torch\.int64, got torch\.int32"):
        op(x, Places(rows.int(), 8))
    with pytest.raises(ValueError, match="rows is on meta"):
        op(x, Places(rows.to("meta"), 8))
