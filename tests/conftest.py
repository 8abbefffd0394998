import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.harness.device import ON_GPU

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FASTFORMER_EXAMPLES", 8 if ON_GPU else 20)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Torch's eval fast path reads float masks as boolean and zeroes padded rows.
torch.backends.mha.set_fastpath_enabled(False)
# Half-precision products should not be judged against sloppier ones.
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
