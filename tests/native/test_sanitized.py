"""The kernels' tests again, for every instruction set, under the address and UB sanitizers.

This build gives each set its own vector width, tiles and int8 arithmetic, and none of its -m flags.
So it runs on any CPU. What it leaves untested is the few intrinsics in csrc/cpu/vectors.h.
"""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from build_support import cpu
from tests.harness.processes import ROOT, python

pytestmark = pytest.mark.offline

FLAGS = (
    *("-O0", "-g1", "-DFASTFORMER_TEST_BUILD"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-sanitize=vptr"),
)
TESTS = ("matmul", "attention", "norm", "program", "decoder", "shortlist")
RUN = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("fastformer._cpu", sys.argv[1])
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
print("instruction sets:", sorted(module.instruction_sets()))
import pytest
sys.exit(pytest.main(["-q", "--capture=sys", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


def library_of(compiler, name):
    """The path of one of GCC's libraries, or its bare name if the compiler has none."""
    return Path(subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip())


def test_every_instruction_set_passes_under_the_sanitizers():
    if sys.platform != "linux" or not shutil.which("g++") or cpu.obstacle():
        pytest.skip("it needs g++ on Linux, and the Python headers")
    libraries = [library_of("g++", name) for name in ("libasan.so", "libstdc++.so")]
    if not all(library.is_absolute() for library in libraries):
        pytest.skip("g++ has no address sanitizer")
    portable = tuple(one._replace(flags=()) for one in cpu.INSTRUCTION_SETS)
    folder = ROOT / "build" / f"sanitized-{sysconfig.get_config_var('SOABI')}"
    target = folder / "_cpu.so"
    cpu.build(cpu.Toolchain(["g++"], portable, FLAGS, binding_flags=()), target, folder)
    done = python(
        *("-c", RUN, target, *(f"tests/native/test_{name}.py" for name in TESTS)),
        LD_PRELOAD=" ".join(map(str, libraries)),
        # Python's own allocations are not under test, and recording their stacks is slow.
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0:alloc_dealloc_mismatch=0",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        PYTEST_ADDOPTS="",
    )
    assert f"instruction sets: {sorted(one.name for one in portable)}" in done.stdout
    assert " passed" in done.stdout and "skipped" not in done.stdout
