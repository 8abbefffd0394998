"""Compile the CUDA sources for the CPU, as a Python module or as a program under a sanitizer."""

import fcntl
import hashlib
import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pybind11

ROOT = Path(__file__).parents[2]
HOST = Path(__file__).parent / "host"
KERNELS = sorted((ROOT / "csrc").glob("*.cu"))


def _cuda_headers():
    """Only the half types are needed. NVIDIA's wheels have them, as does any toolkit."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = [Path(root, "cu13") for root in nvidia.submodule_search_locations] if nvidia else []
    for root in [*roots, Path("/usr/local/cuda")]:
        if (root / "include/crt").is_dir() and (root / "include/nv/target").exists():
            return root / "include"
    raise RuntimeError("the CUDA headers were not found: install the 'dev' extra")


def _compile(name, main, *flags):
    """Build once per state of the sources, also when several test processes ask at once."""
    inputs = sorted([*(ROOT / "csrc").iterdir(), *HOST.iterdir()])
    digest = hashlib.sha256(repr(flags).encode() + b"".join(p.read_bytes() for p in inputs))
    target = ROOT / "build/host" / digest.hexdigest()[:16] / name
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            includes = [f"-I{HOST}", f"-I{ROOT / 'csrc'}", f"-isystem{_cuda_headers()}"]
            warnings = ["-Wall", "-Werror", "-Wno-unknown-pragmas", "-Wno-attributes"]
            command = [
                "g++",
                "-std=c++20",
                "-pthread",
                "-fno-strict-aliasing",
                *warnings,
                *includes,
            ]
            partial = target.with_name("partial")
            subprocess.run(
                [*command, *flags, "-x", "c++", *KERNELS, main, "-o", partial], check=True
            )
            partial.rename(target)
    return target


def module():
    includes = [f"-isystem{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    flags = ["-O0", "-shared", "-fPIC", "-fvisibility=hidden", *includes]
    path = _compile("_C.so", ROOT / "csrc/bindings.cpp", *flags)
    spec = importlib.util.spec_from_file_location("host._C", path)
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def sanitized_program(sanitizers):
    flags = ["-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    return _compile("exercise", HOST / "exercise.cpp", *flags)
