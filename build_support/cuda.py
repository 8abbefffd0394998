"""Builds `fastformer._C` from csrc/cuda, with nvcc."""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .tools import (
    command,
    compile_rule,
    error_of,
    escape,
    find_compilers,
    first_that_builds,
    missing_tool,
    ninja_command,
    python_includes,
)

TITLE = "CUDA extension"
SOURCES = sorted(
    path.as_posix() for path in Path("csrc/cuda").glob("*") if path.suffix in (".cu", ".cpp")
)
# Code for sm_80 also runs on sm_86 and sm_89. The PTX needs a driver as new as the compiler, so
# every known family gets machine code, Jetson's sm_110 included.
DEFAULT_ARCHS = "75 80 90 100 120" + " 110" * (platform.machine() == "aarch64")
TRIAL = {
    "kernel.cu": """
        #include <cmath>
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        #include <cuda_runtime.h>
        #include <stdexcept>
        #include <string>
        #include <type_traits>
        template <typename T> requires std::is_floating_point_v<T>
        __global__ void kernel(T* x) { *x = expf(*x); }
        std::string launch(float* x) {
          kernel<<<1, 1>>>(x);
          return cudaGetErrorString(cudaGetLastError());
        }
    """,
    "host.cpp": """
        #include <Python.h>
        #include <concepts>
        static_assert(std::integral<Py_ssize_t>);
    """,
}


class Toolchain(NamedTuple):
    nvcc: Path
    compiler: list[str]  # a command, such as ["ccache", "g++"]

    def __str__(self) -> str:
        return f"{self.nvcc} with {shlex.join(self.compiler)}"


def find_nvccs() -> list[Path]:
    """The nvcc among the build requirements if they are installed, then the machine's."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = [f"{root}/cu13/bin" for root in (nvidia and nvidia.submodule_search_locations) or []]
    if home := os.environ.get("CUDA_HOME"):
        folders.append(f"{home}/bin")
    folders += [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    found = [shutil.which("nvcc", path=folder) for folder in folders]
    return [*{os.path.realpath(path): Path(path).absolute() for path in found if path}.values()]


def obstacle() -> str | None:
    if sys.platform != "linux":
        return "it builds on Linux only"
    return missing_tool() or (None if find_nvccs() else "nvcc was not found")


def gencode_flags(nvcc: Path) -> list[str]:
    """Machine code for each GPU, and PTX of the oldest from sm_80 on for any other."""
    codes = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    known = [code.removeprefix("sm_") for code in codes]
    archs = os.environ.get("FASTFORMER_CUDA_ARCHS", "").split()
    if unknown := [arch for arch in archs if arch not in known]:
        sys.exit(f"fastformer: FASTFORMER_CUDA_ARCHS has {unknown}, but {nvcc} knows {known}")
    # An nvcc that knows none of them says so in the trial.
    archs = archs or [arch for arch in DEFAULT_ARCHS.split() if arch in known] or ["80"]
    # The T4 gets PTX of its own, since that has no instructions for bfloat16.
    flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs if int(arch) < 80]
    if later := [arch for arch in archs if int(arch) >= 80]:
        # Lowering one PTX for all of these runs the slow C++ front end once.
        oldest = min(later, key=int)
        codes = [f"sm_{arch}" for arch in later] + [f"compute_{oldest}"]
        flags += [f"-gencode=arch=compute_{oldest},code={code}" for code in codes]
    return flags


def as_one_program(compiler: list[str], folder: Path) -> Path:
    """nvcc ignores CXX, and its -ccbin takes a program without arguments."""
    if len(compiler) == 1:
        return Path(compiler[0])
    script = folder.resolve() / "host-compiler"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(compiler)} "$@"\n')
    script.chmod(0o755)
    return script


def ninja_lines(tools: Toolchain, sources: list[Path], target: Path, folder: Path) -> list[str]:
    nvcc = [tools.nvcc, "-ccbin", as_one_program(tools.compiler, folder)]
    flags = ["-std=c++20", "-O3", f"-I{Path('csrc/cuda').resolve()}"]
    cuda = command(
        *nvcc, *flags, *gencode_flags(tools.nvcc), "-Xcompiler=-fPIC,-fvisibility=hidden"
    )
    host = command(*tools.compiler, *flags, *python_includes(), "-fPIC", "-fvisibility=hidden")
    # NVIDIA's wheels keep the runtime in lib, where nvcc does not look.
    link = command(
        *nvcc, "-shared", "--cudart=static", f"-L{tools.nvcc.parent.parent / 'lib'}",
        "-Wno-deprecated-gpu-targets", "-Xlinker=--exclude-libs=ALL",
    )  # fmt: skip
    lines = [*compile_rule("cu", f"{cuda} --threads=0"), *compile_rule("cpp", host)]
    lines += ["rule link", f"  command = {link} $in -o $out"]
    lines += [f"build {path.stem}.o: {path.suffix[1:]} {escape(path)}" for path in sources]
    lines += [f"build {escape(target)}: link {' '.join(f'{path.stem}.o' for path in sources)}"]
    return lines


def trial_error(tools: Toolchain, folder: Path) -> str | None:
    """What goes wrong when the extension's own commands build a few lines."""
    for name, text in TRIAL.items():
        (folder / name).write_text(text)
    try:
        lines = ninja_lines(tools, [folder / name for name in TRIAL], folder / "t.so", folder)
    except (OSError, subprocess.CalledProcessError) as error:
        return str(error)
    return error_of(ninja_command(lines, folder))


def choose_toolchain(folder: Path) -> Toolchain | str:
    """The first that passes the trial, or else why none does."""
    pairs = [Toolchain(nvcc, compiler) for nvcc in find_nvccs() for compiler in find_compilers()]
    return first_that_builds({str(tools): tools for tools in pairs}, trial_error, folder)


def build(tools: Toolchain, target: Path, folder: Path) -> None:
    lines = ninja_lines(tools, [Path(source).resolve() for source in SOURCES], target, folder)
    subprocess.run(ninja_command(lines, folder), check=True)
