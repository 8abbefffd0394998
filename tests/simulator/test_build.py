"""What the simulator is built with, and when it is built again."""

import shutil
import subprocess

import pytest

from tests.harness.processes import ROOT, python

from . import build, toolchain

pytestmark = pytest.mark.simulator
TARGETS = "from tests.simulator.build import plan; print(*(step.target for step in plan()[1]))"


def test_checkouts_share_a_build_until_its_own_sources_change(tmp_path):
    for folder in ("csrc", "tests/simulator"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "tests/__init__.py").touch()

    def rebuilt_after_editing(name):
        with open(tmp_path / name, "a") as file:
            file.write("\n")
        targets = python("-c", TARGETS, cwd=tmp_path).stdout.split()
        return [path.rpartition("/")[2] for path in targets if path not in ours]

    ours = [str(step.target) for step in build.plan()[1]]
    assert rebuilt_after_editing("tests/simulator/build.py") == []
    assert rebuilt_after_editing("csrc/cuda/launch.cuh") == ["_C.so"]
    assert rebuilt_after_editing("tests/simulator/ptx/races.h") == ["libcuda.so.1", "_C.so"]


@pytest.mark.parametrize("name", ["probe.o", "driver_api.o"])
def test_nvcc_and_its_headers_come_from_the_packages(name):
    home = toolchain.cuda_home()
    if home.name != "cu13":
        pytest.skip("NVIDIA's packages are not installed")
    (step,) = (step for step in build.plan()[0] if step.target.name == name)
    command = ["-M" if word == "-c" else word for word in step.command]
    headers = [
        path for path in subprocess.check_output(command, text=True).split() if "/cuda" in path
    ]
    theirs = [
        path for path in headers if not path.startswith((str(ROOT / "tests"), str(ROOT / "csrc")))
    ]
    assert theirs and all(path.startswith(str(home)) for path in theirs)


def test_without_the_packages_it_takes_the_toolkit_in_cuda_home(tmp_path, monkeypatch):
    for part in ("bin", "nvvm", "include"):
        (tmp_path / part).symlink_to(toolchain.cuda_home() / part)
    monkeypatch.setattr(toolchain, "find_spec", lambda name: None)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert toolchain.cuda_home() == tmp_path


def test_a_torch_without_cuda_is_an_obstacle(monkeypatch):
    assert toolchain.obstacle() is None
    monkeypatch.setattr(toolchain, "torch_version", lambda: "cuda: Optional[str] = None\n")
    assert toolchain.obstacle() == "it needs a CUDA 13 build of torch"
