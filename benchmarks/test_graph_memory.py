"""What graphs reserve, on the simulator's copy of torch's allocator.

Target: at most 1.25 times what the same model reserves without them.
"""

from functools import partial

import pytest

from tests import simulator

from . import steps

pytestmark = pytest.mark.simulator
CASES = {
    "BERT-base fine-tuning, batch 32, SST-2 lengths": steps.fine_tuning,
    "BERT-base masked LM, batch 64, WikiText lengths": steps.masked_lm,
    "BERT-base on triplets, batch 32, SST-2 lengths": steps.triplets,
    "BERT-base with activation checkpointing, batch 32, SST-2 lengths": partial(
        steps.fine_tuning, checkpoints=True
    ),
}


@pytest.mark.parametrize(
    "name", ["fastformer, skip_padding", "fastformer, skip_padding, graphs", "stock"]
)
@pytest.mark.parametrize("case", CASES)
def test_reserved_memory(bench, case, name):
    count, layers = bench.size((40, 12), (2, 1))
    with simulator.without_values():
        mib = steps.reserved_mib(lambda: CASES[case](name, count, layers), count)
    bench.record("reserved memory", case, name, reserved_mib=mib)
