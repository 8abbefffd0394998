"""Run Python on the simulated GPU, which is built first if need be.

    python -m tests.simulator [--strict] [PYTHON'S ARGUMENTS ...]

Without arguments it only builds. --strict adds exact bounds, race detection and reversed order.
--available builds nothing, and fails with the reason where the simulator cannot run.
"""

import os
import sys

from .environment import STRICT, environment, require_support


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if arguments == ["--available"]:
        require_support()
        return
    strict = arguments[:1] == ["--strict"]
    variables = environment(**STRICT if strict else {})
    if arguments := arguments[strict:]:
        os.execve(sys.executable, [sys.executable, *arguments], variables)


if __name__ == "__main__":
    main(sys.argv[1:])
