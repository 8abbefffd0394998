"""What the kernels execute at real shapes. The simulator's counts are exact, so they are held."""

import pytest

from benchmarks.kernel_jobs import count

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize("mean, most", [(25, 400), (140, 155)])
def test_attention_per_needed_score(mean, most):
    row = count(f"attention, mean length {mean}")["both ways"]
    assert 0 < row["ptx_per_score"] <= most and 1 <= row["times_least_bytes"] <= 2.5


@pytest.mark.parametrize("case", ["add and norm, 800 x 768", "GELU, 800 x 3072"])
def test_row_kernels_take_six_machine_instructions_per_byte_at_most(case):
    for row in count(case).values():
        assert row["ptx_per_byte"] / 2 < row["machine_code_per_byte"] <= 6
