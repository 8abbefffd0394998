import pytest
import torch

from fastformer.reference.tolerance import judge

EXACT = torch.tensor([1.0, -2.0, 4.0], dtype=torch.float64)


def passes(actual, exact=EXACT):
    (verdict,) = judge({"x": actual.float()}, {"x": (exact + 1e-3).float()}, {"x": exact})
    return verdict.ok


def test_twice_the_explicit_error_is_the_limit():
    assert passes(EXACT - 1.9e-3) and not passes(EXACT - 2.1e-3)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinity_must_sit_where_the_oracle_has_them(value):
    odd = EXACT.clone().index_fill(0, torch.tensor([1]), value)
    assert passes(odd, odd) and not passes(odd) and not passes(EXACT, odd)


def test_another_dtype_is_an_error():
    with pytest.raises(ValueError, match=r"x is torch\.float16"):
        judge({"x": EXACT.half()}, {"x": EXACT.float()}, {"x": EXACT})
