"""The median and the cheapest path behind word times, against those of transformers."""

import numpy as np
import pytest
import torch

from fastformer.generation.alignment import first_frames, median_filter

stock = pytest.importorskip("transformers.models.whisper.generation_whisper")
pytestmark = pytest.mark.unsimulated


@pytest.mark.parametrize("width", [1, 3, 7])
@pytest.mark.parametrize("frames", [3, 4, 40])
def test_the_median_is_that_of_a_sort(width, frames):
    x = torch.randn(6, frames)
    x[3:][torch.rand(3, frames) < 0.4] = torch.nan
    expected = stock._median_filter(x[None], width)[0]
    torch.testing.assert_close(median_filter(x, width), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (3, 0), (7, 30), (30, 7)])
@pytest.mark.parametrize("kind", ["any", "ties", "some NaN", "all NaN"])
def test_the_path_is_stocks(shape, kind):
    costs = torch.randint(-1, 2, shape).float() if kind == "ties" else torch.randn(shape)
    costs[:, torch.rand(shape[1]) < {"some NaN": 0.2, "all NaN": 1}.get(kind, 0)] = torch.nan
    tokens, frames = stock._dynamic_time_warping(costs.double().numpy())
    assert first_frames(costs.numpy()) == frames[np.diff(tokens, prepend=-1) > 0].tolist()
