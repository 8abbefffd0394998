"""Building the simulator. Each file is cached under a hash of its inputs, for all checkouts."""

import fcntl
import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .toolchain import CXX, NVCC_ENVIRONMENT, cuda_home, package, torch_version

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_CHOSEN_CACHE = os.environ.get("SIMULATED_GPU_CACHE")
CACHE = Path(_CHOSEN_CACHE).resolve() if _CHOSEN_CACHE else _USER_CACHE / "fastformer/simulator"
_TORCH_LIBRARIES = ("-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda")


class Step(NamedTuple):
    target: Path
    command: list[str | Path]


class Libraries(NamedTuple):
    driver: Path  # stands in for CUDA's libraries
    torch_values: Path
    extension: Path
    nvml: Path


def _step(name: str, command: list[str | Path], inputs: Iterable[Path], *facts: str) -> Step:
    """Paths stay out of the hash, so `facts` must name the version of what they lead to."""
    words = [word for word in command if isinstance(word, str)]
    digest = hashlib.sha256(repr([words, facts]).encode())
    for path in sorted(inputs, key=lambda path: path.name):
        digest.update(path.read_bytes())
    return Step(CACHE / "built" / digest.hexdigest()[:20] / name, command)


def _compile(source: Path, command: list[str | Path], headers: list[Path], *facts: str) -> Step:
    return _step(f"{source.stem}.o", [*command, "-c", source], [source, *headers], *facts)


def _link(name: str, objects: list[Step], *options: str | Path) -> Step:
    paths = [step.target for step in objects]
    return _step(name, [*CXX, "-shared", *paths, *options], [], *(p.parent.name for p in paths))


def _run(step: Step) -> None:
    """Once, also when several processes ask at the same time."""
    step.target.parent.mkdir(parents=True, exist_ok=True)
    with open(step.target.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not step.target.exists():
            partial = step.target.with_name("partial")
            command = [*step.command, "-o", partial]
            subprocess.run(command, check=True, stdout=sys.stderr, env=NVCC_ENVIRONMENT)
            partial.rename(step.target)


def _output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def plan() -> tuple[list[Step], list[Step]]:
    """The steps that compile, slowest first, and those that link each of `Libraries`."""
    cuda, torch, pybind11 = cuda_home(), package("torch"), package("pybind11") / "include"
    nvcc = cuda / "bin/nvcc"
    tools = _output(*CXX, "--version"), _output(nvcc, "--version")
    processor = re.search(r"^flags.*", Path("/proc/cpuinfo").read_text(), re.M)[0]
    cxx = [*CXX, "-std=c++20", "-fPIC"]
    with_cuda = [*cxx, "-isystem", cuda / "include"]

    interface = [HERE / "cuda/device.h", HERE / "ptx/ptx.h"]
    torch_source, nvml_source = HERE / "cuda/torch_values.cpp", HERE / "cuda/nvml_api.cpp"
    command = [*with_cuda, "-O1", "-isystem", torch / "include"]
    values = [_compile(torch_source, command, interface, *tools, torch_version())]

    command = [*cxx, "-O2", "-march=native", "-ffp-contract=off"]
    headers = [*HERE.glob("ptx/*.h")]
    driver = [
        _compile(source, command, headers, *tools, processor)
        for source in sorted(HERE.glob("ptx/*.cpp"))
    ]
    driver += [
        _compile(source, [*with_cuda, "-O2"], interface, *tools)
        for source in sorted({*HERE.glob("cuda/*.cpp")} - {torch_source, nvml_source})
    ]
    nvml = [_compile(nvml_source, cxx, [], *tools)]

    # The shipped extension holds its own CUDA runtime, which would bypass the simulator. This one
    # has the same PTX, uncompressed, and leaves the runtime's symbols to the preloaded driver.
    headers = [*ROOT.glob("csrc/cuda/*.h"), *ROOT.glob("csrc/cuda/*.cuh")]
    command = [nvcc, "-std=c++20", "-O3", "-gencode=arch=compute_80,code=compute_80"]
    command += ["-no-compress", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    extension = [
        _compile(path, command, headers, *tools) for path in sorted(ROOT.glob("csrc/cuda/*.cu"))
    ]
    command = [*cxx, "-O2", "-fvisibility=hidden", "-I", pybind11]
    command += ["-I", Path(sysconfig.get_path("include"))]
    headers += [pybind11 / "pybind11/detail/common.h"]  # which holds its version
    extension += [
        _compile(path, command, headers, *tools, sysconfig.get_config_var("SOABI"))
        for path in sorted(ROOT.glob("csrc/cuda/*.cpp"))
    ]

    links = [
        _link("libcuda.so.1", driver, "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic-functions"),
        _link("torch_values.so", values, "-L", torch / "lib", *_TORCH_LIBRARIES),
        _link("_C.so", extension),
        _link("libnvidia-ml.so.1", nvml),
    ]
    return [*values, *extension, *driver, *nvml], links


def build() -> Libraries:
    objects, links = plan()
    if not all(step.target.exists() for step in links):
        print(f"Building the simulated GPU in {CACHE}", file=sys.stderr, flush=True)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for steps in (objects, links):
                list(pool.map(_run, steps))
    return Libraries(*(step.target for step in links))
