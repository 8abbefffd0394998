"""Builds `fastformer._cpu` from csrc/cpu, with GCC or Clang alone.

kernels.cpp is compiled once for each instruction set that the compiler knows, and the extension
chooses among them when it runs.
"""

import shlex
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

TITLE = "native CPU engine"
SOURCES = sorted(path.as_posix() for path in Path("csrc/cpu").glob("*.cpp"))
# Without `-ffp-contract=fast`, Clang fuses a multiplication and an addition only within one
# expression. `-Wno-psabi` is about passing wide vectors, which no exported function does.
FLAGS = [
    *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-pthread"),
    *("-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"),
]
LINK = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
TRIAL = """
    #include <Python.h>
    #include <thread>
    #include <variant>
    using Floats = float __attribute__((vector_size(16)));
    constinit std::variant<int, float> number;
    Floats larger(Floats a, Floats b) { return a > b ? a : b; }
    void start() { std::thread([] { Py_IsInitialized(); }).join(); }
"""


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    vnni: bool
    flags: tuple[str, ...]

    @property
    def macros(self) -> list[str]:
        values = {"ISA": self.name, "VECTOR_BYTES": self.vector_bytes, "VNNI": int(self.vnni)}
        return [f"-DFASTFORMER_{name}={value}" for name, value in values.items()]


AVX2 = ("-mavx2", "-mfma")
AVX512 = (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
# They are linked in this order. Of an inline function that several of them hold, the linker keeps
# the first copy, which must be the one that asks the least of the CPU.
INSTRUCTION_SETS = (
    InstructionSet("baseline", 16, False, ()),
    InstructionSet("avx2", 32, False, AVX2),
    InstructionSet("avx2_vnni", 32, True, (*AVX2, "-mavxvnni")),
    InstructionSet("avx512", 64, False, AVX512),
    InstructionSet("avx512_vnni", 64, True, (*AVX512, "-mavx512vnni")),
)


class Toolchain(NamedTuple):
    compiler: list[str]  # a command, such as ["ccache", "g++"]
    instruction_sets: tuple[InstructionSet, ...]
    flags: tuple[str, ...] = ("-O2",)
    binding_flags: tuple[str, ...] = ("-O1",)  # pybind11 takes long to optimise, and gains nothing

    def __str__(self) -> str:
        names = ", ".join(one.name for one in self.instruction_sets)
        return f"{shlex.join(self.compiler)}, for {names}"


def obstacle() -> str | None:
    if sys.platform not in ("linux", "darwin"):
        return "it builds on Linux and macOS only"
    return missing_tool()


def ninja_lines(tools: Toolchain, sources: list[Path], target: Path) -> list[str]:
    present = [f"-DFASTFORMER_HAS_{one.name}" for one in tools.instruction_sets]
    shared, kernels = {}, {}
    for path in sources:
        if path.name == "kernels.cpp":
            for one in tools.instruction_sets:
                kernels[f"{one.name}.o"] = path, [*tools.flags, *one.macros, *one.flags]
        elif path.name == "bindings.cpp":
            shared["bindings.o"] = path, [*tools.binding_flags, *python_includes()]
        else:
            shared[f"{path.stem}.o"] = path, [*tools.flags, *present]
    objects = shared | kernels
    lines = compile_rule("cpp", f"{command(*tools.compiler, *FLAGS)} $flags")
    link = command(*tools.compiler, *tools.flags, *LINK, "-pthread")
    lines += ["rule link", f"  command = {link} $in -o $out"]
    for name, (path, flags) in objects.items():
        lines += [f"build {name}: cpp {escape(path)}", f"  flags = {command(*flags)}"]
    return [*lines, f"build {escape(target)}: link {' '.join(objects)}"]


def trial_error(compiler: list[str], folder: Path) -> str | None:
    """What goes wrong when the extension's own commands build a few lines."""
    source = folder / "bindings.cpp"
    source.write_text(TRIAL)
    lines = ninja_lines(Toolchain(compiler, ()), [source], folder / "t.so")
    return error_of(ninja_command(lines, folder))


def compiles_for(compiler: list[str], instruction_set: InstructionSet) -> bool:
    """Clang accepts x86 flags on ARM and ignores them, so this looks at what they define."""
    if not instruction_set.flags:
        return True
    query = [*compiler, *instruction_set.flags, "-dM", "-E", "-x", "c++", "-"]
    macros = subprocess.run(query, input="", capture_output=True, text=True).stdout.split()
    return "__x86_64__" in macros


def choose_toolchain(folder: Path) -> Toolchain | str:
    """The first that passes the trial, or else why none does."""
    compilers = {shlex.join(compiler): compiler for compiler in find_compilers()}
    chosen = first_that_builds(compilers, trial_error, folder)
    if isinstance(chosen, str):
        return chosen
    return Toolchain(chosen, tuple(one for one in INSTRUCTION_SETS if compiles_for(chosen, one)))


def build(tools: Toolchain, target: Path, folder: Path) -> None:
    lines = ninja_lines(tools, [Path(source).resolve() for source in SOURCES], target)
    subprocess.run(ninja_command(lines, folder), check=True)
