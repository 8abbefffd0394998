import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from fastformer.kernels import tuned
from tests import simulator
from tests.harness import launchers  # noqa: F401 (it must be in place before the first launch)
from tests.harness.compare import reseed
from tests.harness.device import ON_GPU, SIMULATED

# A table for this GPU, tuned or shipped, would change which kernels the tests reach.
os.environ["FASTFORMER_CACHE"] = os.devnull
tuned.SHIPPED = Path(os.devnull)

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
if SIMULATED:
    simulator.attach()


@pytest.fixture(autouse=True)
def _seeded():
    reseed()


NEEDS = {
    "gpu": (ON_GPU, "needs a GPU, real or simulated"),
    "huge": (ON_GPU and not SIMULATED, "needs a real GPU"),
    "simulator": (SIMULATED, "needs the simulated GPU"),
}


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        for marker, (met, reason) in NEEDS.items():
            if item.get_closest_marker(marker) and not met:
                item.add_marker(pytest.mark.skip(reason=reason))
        if item.get_closest_marker("huge"):
            item.add_marker(pytest.mark.xdist_group("huge"))  # one at a time, for the memory
