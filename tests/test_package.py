"""Installing, importing and `python -m fastformer`."""

import contextlib
import os
import shutil
import types
import warnings
import zipfile

import pytest
import torch

from build_support import cpu
from fastformer.diagnostics import selfcheck
from fastformer.kernels import extension
from fastformer.ops import routing
from tests.harness.compare import EVERYTHING, LOSS
from tests.harness.device import DEVICE
from tests.harness.kernels import fused
from tests.harness.processes import ROOT, python
from tests.simulator import toolchain

IMPORT_ALONE = """
import sys
for name in ("triton", "transformers", "safetensors", "huggingface_hub", "fastformer._C"):
    sys.modules[name] = None
sys.modules["fastformer._cpu"] = None
import torch, fastformer as ff
assert not torch.cuda.is_initialized()
model = ff.models.make_model(5, 5, layers=1, d_model=4, d_ff=4, heads=1)
print(ff.explain(model, torch.tensor([[1, 2]]), torch.tensor([[3]])))
"""


@pytest.mark.unsimulated
def test_it_works_with_torch_alone_and_takes_the_back_end_from_the_environment():
    assert (
        "the back end is 'reference'"
        in python("-c", IMPORT_ALONE, FASTFORMER_BACKEND="reference").stdout
    )


def test_without_a_c_compiler_it_says_so_once(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    routing._triton_error.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reasons = {routing._triton_error() for _ in range(2)}
    routing._triton_error.cache_clear()
    assert len(caught) == 1 and reasons == {"Triton cannot build its launcher without a C compiler"}


@pytest.mark.offline
def test_without_a_cpp_compiler_it_builds_without_the_extension(tmp_path):
    ignore = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__", "runs")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignore)
    build = ("-c", "from setuptools.build_meta import build_wheel; build_wheel('..')")
    options = {"cwd": source, "CXX": "no-such-compiler"}
    refused = python(*build, ok=False, FASTFORMER_REQUIRE_EXTENSION="1", **options)
    assert "no-such-compiler was not found" in refused.stderr
    done = python(*build, FASTFORMER_REQUIRE_EXTENSION="", **options)
    assert "installing without the CUDA extension" in done.stderr
    assert "installing without the native CPU engine" in done.stderr
    packed = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    modules = {os.fspath(path.relative_to(ROOT)) for path in ROOT.glob("fastformer/**/*.py")}
    assert modules <= {*packed}


@pytest.fixture
def bare_project(tmp_path):
    """The real build script, around small sources that do not compile."""
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "build_support", tmp_path / "build_support")
    for folder in ("csrc/cpu", "csrc/cuda", "fastformer"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "fastformer/__init__.py").touch()
    for kind in ("cpu", "cuda"):
        (tmp_path / f"csrc/{kind}/broken.cpp").write_text(f"#error a fault of ours in {kind}\n")
    return tmp_path


@pytest.fixture
def project(bare_project, monkeypatch):
    """The same, for the CUDA extension alone."""
    if reason := toolchain.obstacle():
        pytest.skip(reason)
    monkeypatch.setenv("FASTFORMER_SKIP_EXTENSION", "cpu")
    return bare_project


def build_wheel(project, ok=True, **variables):
    """What the build printed."""
    settings = {"FASTFORMER_REQUIRE_EXTENSION": "", "FASTFORMER_CUDA_ARCHS": "80", "NVCC_CCBIN": ""}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    done = python("-c", build, ok=ok, cwd=project, **settings | variables)
    return done.stdout + done.stderr


def packed(project):
    return {*zipfile.ZipFile(next(project.glob("dist/*.whl"))).namelist()}


@pytest.mark.offline
def test_a_compiler_that_nvcc_refuses_leaves_the_extension_out(project):
    # nvcc sees this version only if it is handed CXX.
    too_new = "g++ -U__GNUC__ -D__GNUC__=99 -Wfatal-errors"
    said = build_wheel(project, CXX=too_new)
    assert "installing without the CUDA extension" in said and "unsupported GNU version" in said
    assert {name for name in packed(project) if "-info/" not in name} == {"fastformer/__init__.py"}


@pytest.mark.offline
def test_an_error_in_our_sources_is_an_error_unless_the_extension_is_skipped(project):
    assert "a fault of ours" in build_wheel(project, ok=False)
    assert "FASTFORMER_SKIP_EXTENSION is set" in build_wheel(project, FASTFORMER_SKIP_EXTENSION="1")
    assert "fastformer/__init__.py" in packed(project)


@pytest.mark.offline
def test_the_cpu_engine_is_left_out_for_a_fault_of_the_compiler_and_not_for_ours(bare_project):
    if reason := cpu.obstacle():
        pytest.skip(reason)
    alone = {"FASTFORMER_SKIP_EXTENSION": "cuda"}
    assert "a fault of ours in cpu" in build_wheel(bare_project, ok=False, **alone)
    said = build_wheel(bare_project, CXX="c++ --no-such-option", **alone)
    assert "without the native CPU engine: no compiler could build a trial program" in said
    assert "fastformer/__init__.py" in packed(bare_project)


@pytest.mark.offline
def test_an_unknown_architecture_is_named(project):
    assert "ARCHS has ['8.0']" in build_wheel(project, ok=False, FASTFORMER_CUDA_ARCHS="8.0")


def test_a_driver_that_is_too_old_is_named_once(monkeypatch):
    error = "CUDA error: CUDA driver version is insufficient for CUDA runtime version"
    monkeypatch.setattr(extension, "load_error", lambda: None)
    monkeypatch.setattr(
        extension, "_cuda_build", lambda: types.SimpleNamespace(probe=lambda _: error)
    )
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    extension._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="version 580 or later") as caught:
        reasons = [extension.device_error.__wrapped__(index) for index in (0, 0, 1)]
    assert len(caught) == 1 and all(error in reason for reason in reasons)


@pytest.mark.unsimulated
def test_the_demo_runs():
    out = python("-m", "fastformer", "--sizes", 8, 24, 64, 1).stdout
    assert "CUDA extension: loaded" in out and "WRONG" not in out
    assert out.count("ms per step") == (4 if DEVICE.type == "cuda" else 3)
    if DEVICE.type == "cpu":
        served = out.partition("on the native CPU engine")[2].splitlines()[2:]
        cosines = [float(line.split()[-1]) for line in served]
        assert cosines[:2] == [1, 1] and all(0.999 < cosine < 1 for cosine in cosines[2:])
        assert len(cosines) == 4


def test_the_demos_check_runs_every_kernel_and_sees_a_wrong_one(monkeypatch):
    with fused(*EVERYTHING, *LOSS, "cached_attention", "beam_topk"):
        outcomes = [*selfcheck.check_ops(DEVICE, [torch.bfloat16])]
    assert all(one.worst.ok and one.path != "reference" for one in outcomes)
    right = selfcheck.functional.bias_activation_dropout
    monkeypatch.setattr(
        selfcheck.functional, "bias_activation_dropout", lambda *a, **k: right(*a, **k) * 1.001
    )
    wrong = [one.name for one in selfcheck.check_ops(DEVICE, [torch.float32]) if not one.worst.ok]
    assert "bias + GELU" in wrong
