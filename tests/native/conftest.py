import pytest
import torch

from fastformer import native
from fastformer.native.extension import ISA_VARIABLE

USABLE = [] if native.load_error() else native.instruction_sets()


@pytest.fixture(autouse=True)
def _engine():
    if reason := native.load_error():
        pytest.skip(reason)


@pytest.fixture(params=USABLE)
def instruction_set(request, monkeypatch):
    """Each one that this CPU has. test_sanitized.py runs these tests again, on all of them."""
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch.set_num_threads
    torch.set_num_threads(before)
