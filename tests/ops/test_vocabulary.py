"""Products over a vocabulary whose size is not aligned."""

import pytest
import torch
import torch.nn.functional as F

from fastformer.ops import decoding, vocabulary
from fastformer.reference import decoding as reference
from tests.harness.compare import check_op, randn
from tests.harness.device import DEVICE
from tests.harness.kernels import fused

pytestmark = pytest.mark.gpu
WORDS = 1027


def operands(with_bias):
    return {
        "x": randn(2, 3, 8),
        "weight": randn(WORDS, 8),
        "bias": randn(WORDS) if with_bias else None,
    }


@pytest.mark.parametrize("with_bias", [False, True])
def test_with_gradients(with_bias):
    def explicit(x, weight, bias):
        return F.linear(x, weight, bias)

    out = check_op(vocabulary.project, explicit, operands(with_bias), [])["output 0"]
    assert out.stride(1) % vocabulary.ALIGNMENT == 0


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_without_gradients(with_bias, autocast):
    inputs = operands(with_bias)
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16, autocast):
        out, expected = vocabulary.project(**inputs), F.linear(*inputs.values())
    torch.testing.assert_close(out, expected)
    assert out.stride(1) % vocabulary.ALIGNMENT == 0


@pytest.mark.sanitize
def test_top_k_reads_no_gap_between_rows():
    buffer, scores = randn(4, WORDS + 5), randn(2, 2)
    buffer[:, WORDS:], buffer[3, WORDS - 1] = torch.nan, 20
    with fused("beam_topk"):
        found = decoding.beam_topk(buffer[:, :WORDS], scores, 4, [])
    torch.testing.assert_close(found, reference.beam_topk(buffer[:, :WORDS], scores, 4, []))
