import pytest

from fastformer.kernels import tuned


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache folder, in a process that has read no table yet."""
    monkeypatch.setenv("FASTFORMER_CACHE", str(tmp_path))
    monkeypatch.setattr(tuned, "_tables", {})
    return tmp_path
