"""Finding what the simulator is built with, without the seconds that importing torch takes."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

CXX = shlex.split(os.environ.get("CXX", "g++"))
NVCC_ENVIRONMENT = {"NVCC_CCBIN": CXX[-1], **os.environ}  # nvcc does not read CXX


def package(name: str) -> Path:
    return Path(find_spec(name).submodule_search_locations[0])


def torch_version() -> str:
    """The text that names torch's version, commit and CUDA release."""
    return (package("torch") / "version.py").read_text()


def cuda_home() -> Path | None:
    """A folder with nvcc and its headers: NVIDIA's packages if installed, or else a toolkit."""
    nvidia = find_spec("nvidia")
    homes = [Path(root, "cu13") for root in nvidia.submodule_search_locations] if nvidia else []
    if home := os.environ.get("CUDA_HOME"):
        homes.append(Path(home))
    if nvcc := shutil.which("nvcc"):
        homes.append(Path(nvcc).resolve().parents[1])
    homes.append(Path("/usr/local/cuda"))
    parts = ("bin/nvcc", "nvvm", "include/crt", "include/cuda.h")
    return next((home for home in homes if all((home / part).exists() for part in parts)), None)


def obstacle() -> str | None:
    """Why the simulator cannot run here, if it cannot."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "it runs on x86-64 Linux only"
    if not re.search(r"^cuda\b.*= '13\.", torch_version(), re.M):
        return "it needs a CUDA 13 build of torch"
    if not shutil.which(CXX[0]):
        return f"the C++ compiler {CXX[0]} was not found"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the Python headers were not found"
    missing = [name for name in ("triton", "pybind11") if not find_spec(name)]
    missing += [] if cuda_home() else ["nvcc"]
    if missing:
        return f"{' and '.join(missing)} not found: install the 'dev' extra"
    return _compiler_error()


def _compiler_error() -> str | None:
    """The nvcc that suits torch refuses the newest GCC and glibc."""
    command = [cuda_home() / "bin/nvcc", "-x", "cu", "-ptx", os.devnull, "-o", os.devnull]
    trial = subprocess.run(command, capture_output=True, text=True, env=NVCC_ENVIRONMENT)
    errors = [line for line in trial.stderr.splitlines() if "error" in line] or ["it failed"]
    return f"nvcc does not work with {CXX[0]}: {errors[0].strip()}" if trial.returncode else None
