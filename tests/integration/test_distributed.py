from pathlib import Path

import pytest

from tests.harness.processes import torchrun


@pytest.mark.offline
def test_two_ranks_give_the_gradients_of_one_process():
    assert torchrun(Path(__file__).with_name("two_ranks.py")).stdout.count("agrees") == 15
