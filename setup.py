"""Builds the CUDA extension with ninja. The rest of the package is described in pyproject.toml.

FASTFORMER_REQUIRE_EXTENSION=1 makes a missing compiler an error.
FASTFORMER_CUDA_ARCHS="80 90" chooses the GPUs to compile for.
"""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = sorted(
    path.as_posix() for path in Path("csrc").iterdir() if path.suffix in (".cu", ".cpp")
)
CXX = os.environ.get("CXX", "c++")
DEFAULT_ARCHS = "80 90 100 120"  # code for sm_80 also runs on sm_86 and sm_89


def find_nvcc() -> Path | None:
    """The nvcc among the build requirements if they are installed, else the machine's."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = [f"{root}/cu13/bin" for root in (nvidia and nvidia.submodule_search_locations) or []]
    if home := os.environ.get("CUDA_HOME"):
        folders.append(f"{home}/bin")
    folders += [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    found = shutil.which("nvcc", path=os.pathsep.join(folders))
    return Path(found) if found else None


def obstacle() -> str | None:
    if sys.platform != "linux":
        return "it builds on Linux only"
    if not shutil.which(shlex.split(CXX)[0]):
        return f"the C++ compiler {CXX} was not found"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the Python headers were not found"
    return None if find_nvcc() else "nvcc was not found"


def gencode_flags(nvcc: Path) -> list[str]:
    """Machine code for each GPU, and PTX of the oldest for any other."""
    archs = os.environ.get("FASTFORMER_CUDA_ARCHS", "").split()
    if not archs:
        known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
        archs = [arch for arch in DEFAULT_ARCHS.split() if f"sm_{arch}" in known]
    # Lowering one PTX for every GPU runs the slow C++ front end once.
    oldest = min(archs, key=int)
    codes = [f"sm_{arch}" for arch in archs] + [f"compute_{oldest}"]
    return [f"-gencode=arch=compute_{oldest},code={code}" for code in codes]


def ninja_script(nvcc: Path, target: Path) -> str:
    import pybind11

    def escape(text: object) -> str:
        return str(text).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    def command(*words: object) -> str:
        return shlex.join(map(str, words)).replace("$", "$$")

    flags = ["-std=c++20", "-O3", f"-I{Path('csrc').resolve()}"]
    cuda = command(nvcc, *flags, *gencode_flags(nvcc), "-Xcompiler=-fPIC,-fvisibility=hidden")
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    host = command(*shlex.split(CXX), *flags, *includes, "-fPIC", "-fvisibility=hidden")
    # NVIDIA's wheels keep the runtime in lib, where nvcc does not look.
    link = command(
        nvcc, "-shared", "--cudart=static", f"-L{nvcc.parent.parent / 'lib'}",
        "-Wno-deprecated-gpu-targets", "-Xlinker=--exclude-libs=ALL",
    )  # fmt: skip
    lines = []
    for rule, compiler in (("cu", f"{cuda} --threads=0"), ("cpp", host)):
        lines += [f"rule {rule}", f"  command = {compiler} -MD -MF $out.d -c $in -o $out"]
        lines += ["  depfile = $out.d", "  deps = gcc"]
    lines += ["rule link", f"  command = {link} $in -o $out"]
    sources = [Path(source).resolve() for source in SOURCES]
    lines += [f"build {path.stem}.o: {path.suffix[1:]} {escape(path)}" for path in sources]
    lines += [f"build {escape(target)}: link {' '.join(f'{path.stem}.o' for path in sources)}"]
    return "\n".join(lines) + "\n"


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        nvcc = find_nvcc()
        assert nvcc
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        (folder / "build.ninja").write_text(ninja_script(nvcc, target))
        # A virtual environment that is not activated has its ninja off the PATH.
        search = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
        subprocess.run([shutil.which("ninja", path=search) or "ninja", "-C", folder], check=True)


extensions = [Extension("fastformer._C", SOURCES)]
if reason := obstacle():
    if os.environ.get("FASTFORMER_REQUIRE_EXTENSION") == "1":
        sys.exit(f"fastformer: cannot build the CUDA extension: {reason}")
    print(f"fastformer: installing without the CUDA extension: {reason}", file=sys.stderr)
    extensions = []

setup(ext_modules=extensions, cmdclass={"build_ext": BuildWithNinja})
