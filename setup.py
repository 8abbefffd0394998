"""Builds the CUDA extension with ninja. The rest of the package is described in pyproject.toml.

A trial build that uses none of our sources comes first. If it fails, the machine's tools are at
fault, and the package installs without the extension. An error after it is ours, and is an error.

FASTFORMER_SKIP_EXTENSION=1 installs without the extension.
FASTFORMER_REQUIRE_EXTENSION=1 makes missing or unfit tools an error.
FASTFORMER_CUDA_ARCHS="80 90" chooses the GPUs to compile for.
"""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = sorted(
    path.as_posix() for path in Path("csrc/cuda").iterdir() if path.suffix in (".cu", ".cpp")
)
# Code for sm_80 also runs on sm_86 and sm_89. The PTX needs a driver as new as the compiler, so
# every known family gets machine code, Jetson's sm_110 included.
DEFAULT_ARCHS = "80 90 100 120" + " 110" * (platform.machine() == "aarch64")
# Distributions keep older versions beside a default that is too new for nvcc.
COMPILERS = ["c++", *(f"g++-{version}" for version in range(16, 10, -1)), "g++", "clang++"]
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


def is_set(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off")


def find_nvccs() -> list[Path]:
    """The nvcc among the build requirements if they are installed, then the machine's."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = [f"{root}/cu13/bin" for root in (nvidia and nvidia.submodule_search_locations) or []]
    if home := os.environ.get("CUDA_HOME"):
        folders.append(f"{home}/bin")
    folders += [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    found = [shutil.which("nvcc", path=folder) for folder in folders]
    return [*{os.path.realpath(path): Path(path).absolute() for path in found if path}.values()]


def compiler_names() -> list[str]:
    """Those that the user named, if any. `NVCC_CCBIN` is nvcc's own setting."""
    named = [os.environ.get(name, "").strip() for name in ("CXX", "NVCC_CCBIN")]
    return [*filter(None, named)] or COMPILERS


def find_compilers() -> list[list[str]]:
    found: dict[tuple[str, ...], list[str]] = {}
    for name in compiler_names():
        program, *options = [f"{name}/g++"] if os.path.isdir(name) else shlex.split(name)
        if path := shutil.which(program):
            found.setdefault((os.path.realpath(path), *options), [os.path.abspath(path), *options])
    return [*found.values()]


def find_ninja() -> str | None:
    # A virtual environment that is not activated has its ninja off the PATH.
    search = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    return shutil.which("ninja", path=search)


def obstacle() -> str | None:
    if is_set("FASTFORMER_SKIP_EXTENSION"):
        return "FASTFORMER_SKIP_EXTENSION is set"
    if sys.platform != "linux":
        return "it builds on Linux only"
    if not find_compilers():
        return f"the C++ compiler {compiler_names()[0]} was not found"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the Python headers were not found"
    return None if find_nvccs() else "nvcc was not found"


def go_without(reason: str) -> None:
    if is_set("FASTFORMER_REQUIRE_EXTENSION"):
        sys.exit(f"fastformer: cannot build the CUDA extension: {reason}")
    print(f"fastformer: installing without the CUDA extension: {reason}", file=sys.stderr)


def gencode_flags(nvcc: Path) -> list[str]:
    """Machine code for each GPU, and PTX of the oldest for any other."""
    codes = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    known = [code.removeprefix("sm_") for code in codes]
    archs = os.environ.get("FASTFORMER_CUDA_ARCHS", "").split()
    if unknown := [arch for arch in archs if arch not in known]:
        sys.exit(f"fastformer: FASTFORMER_CUDA_ARCHS has {unknown}, but {nvcc} knows {known}")
    # An nvcc that knows none of them says so in the trial.
    archs = archs or [arch for arch in DEFAULT_ARCHS.split() if arch in known] or ["80"]
    # Lowering one PTX for every GPU runs the slow C++ front end once.
    oldest = min(archs, key=int)
    codes = [f"sm_{arch}" for arch in archs] + [f"compute_{oldest}"]
    return [f"-gencode=arch=compute_{oldest},code={code}" for code in codes]


def as_one_program(compiler: list[str], folder: Path) -> Path:
    """nvcc ignores CXX, and its -ccbin takes a program without arguments."""
    if len(compiler) == 1:
        return Path(compiler[0])
    script = folder.resolve() / "host-compiler"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(compiler)} "$@"\n')
    script.chmod(0o755)
    return script


def ninja_script(tools: Toolchain, sources: list[Path], target: Path, folder: Path) -> str:
    import pybind11

    def escape(text: object) -> str:
        return str(text).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    def command(*words: object) -> str:
        return shlex.join(map(str, words)).replace("$", "$$")

    nvcc = [tools.nvcc, "-ccbin", as_one_program(tools.compiler, folder)]
    flags = ["-std=c++20", "-O3", f"-I{Path('csrc/cuda').resolve()}"]
    cuda = command(
        *nvcc, *flags, *gencode_flags(tools.nvcc), "-Xcompiler=-fPIC,-fvisibility=hidden"
    )
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    host = command(*tools.compiler, *flags, *includes, "-fPIC", "-fvisibility=hidden")
    # NVIDIA's wheels keep the runtime in lib, where nvcc does not look.
    link = command(
        *nvcc, "-shared", "--cudart=static", f"-L{tools.nvcc.parent.parent / 'lib'}",
        "-Wno-deprecated-gpu-targets", "-Xlinker=--exclude-libs=ALL",
    )  # fmt: skip
    lines = []
    for rule, compiler in (("cu", f"{cuda} --threads=0"), ("cpp", host)):
        lines += [f"rule {rule}", f"  command = {compiler} -MD -MF $out.d -c $in -o $out"]
        lines += ["  depfile = $out.d", "  deps = gcc"]
    lines += ["rule link", f"  command = {link} $in -o $out"]
    lines += [f"build {path.stem}.o: {path.suffix[1:]} {escape(path)}" for path in sources]
    lines += [f"build {escape(target)}: link {' '.join(f'{path.stem}.o' for path in sources)}"]
    return "\n".join(lines) + "\n"


def ninja_command(tools: Toolchain, sources: list[Path], target: Path, folder: Path) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text(ninja_script(tools, sources, target, folder))
    return [find_ninja() or "ninja", "-C", str(folder)]


def trial_error(tools: Toolchain, folder: Path) -> str | None:
    """What goes wrong when the extension's own commands build a few lines."""
    for name, text in TRIAL.items():
        (folder / name).write_text(text)
    try:
        command = ninja_command(tools, [folder / name for name in TRIAL], folder / "t.so", folder)
        done = subprocess.run(command, capture_output=True, errors="replace")
    except (OSError, subprocess.CalledProcessError) as error:
        return str(error)
    if done.returncode == 0:
        return None
    output = (done.stdout + done.stderr).splitlines()
    lines = [line for line in output if " -o " not in line]  # without ninja's echo of commands
    causes = [line for line in lines if "error" in line.lower() or "fatal" in line]
    return "\n    ".join((causes or lines)[:6])


def choose_toolchain(folder: Path) -> Toolchain | str:
    """The first that passes the trial, or else why none does."""
    if not (find_ninja() and importlib.util.find_spec("pybind11")):
        return "it needs ninja and pybind11"
    folder.mkdir(parents=True, exist_ok=True)
    failures = ["no compiler could build a trial program"]
    for nvcc in find_nvccs():
        for compiler in find_compilers():
            tools = Toolchain(nvcc, compiler)
            with tempfile.TemporaryDirectory(dir=folder) as trial:
                error = trial_error(tools, Path(trial).resolve())
            if error is None:
                return tools
            failures.append(f"  {tools}:\n    {error}")
    return "\n".join(failures)


class BuildWithNinja(build_ext):
    tools: Toolchain

    def run(self) -> None:
        if not self.extensions:
            return
        chosen = choose_toolchain(Path(self.build_temp))
        if isinstance(chosen, str):
            go_without(chosen)
            for ext in self.extensions:  # or an earlier build's would be packed
                Path(self.build_lib, self.get_ext_filename(ext.name)).unlink(missing_ok=True)
            self.extensions = []
            return
        print(f"fastformer: building the CUDA extension by {chosen}", file=sys.stderr)
        self.tools = chosen
        super().run()

    def build_extension(self, ext: Extension) -> None:
        sources = [Path(source).resolve() for source in SOURCES]
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        command = ninja_command(self.tools, sources, target, Path(self.build_temp))
        subprocess.run(command, check=True)


extensions = [Extension("fastformer._C", SOURCES)]
if reason := obstacle():
    go_without(reason)
    extensions = []

setup(ext_modules=extensions, cmdclass={"build_ext": BuildWithNinja})
