"""`make test`: one pass on a real GPU, and otherwise passes on the CPU and on the simulator.

python -m tests.harness.suite [PYTEST'S ARGUMENTS ...]
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.simulator.environment import STRICT, environment
from tests.simulator.toolchain import obstacle

from .device import ON_GPU, SIMULATED


def run_passes(arguments: list[str], chosen: str) -> dict[str, int]:
    """Each pass's exit code. `chosen` is the caller's own expression of markers."""
    codes = {}

    def run(title, markers="", variables=None):
        print(f"\nTests {title}", flush=True)
        expression = " and ".join(f"({part})" for part in (markers, chosen) if part)
        command = [sys.executable, "-m", "pytest", "-m", expression, *arguments]
        codes[title] = subprocess.run(command, env=variables).returncode
        if codes[title] == pytest.ExitCode.INTERRUPTED:
            sys.exit(codes[title])

    if ON_GPU and not SIMULATED:
        run("on the GPU")
    elif reason := obstacle():
        print(f"The simulated GPU cannot run here: {reason}.")
        print("Left out: the tests of kernels, CUDA graphs and machine code, which all skip.")
        run("on the CPU")
    else:
        with ThreadPoolExecutor(1) as builder:
            simulated = builder.submit(environment)
            run("on the CPU", "not gpu and not simulator and not huge")
        run("on the simulated GPU, with its strictest checks", "sanitize", environment(**STRICT))
        run("on the simulated GPU", "not offline and not unsimulated", simulated.result())
    return codes


def main() -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-m", default="")
    known, arguments = parser.parse_known_args()
    codes = run_passes(arguments, known.m)
    ran = {
        title: code for title, code in codes.items() if code != pytest.ExitCode.NO_TESTS_COLLECTED
    }
    if failed := [title for title, code in ran.items() if code]:
        return f"Tests failed {'; '.join(failed)}."
    return None if ran else "No test was chosen."


if __name__ == "__main__":
    sys.exit(main())
