"""Running one command so that it is over by a deadline, with every process that it started."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import IO

GRACE_SECONDS = 10  # between the interrupt, on which pytest prints its failures, and the kill


class Outcome(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    STOPPED = "stopped"
    NOT_STARTED = "not started"


def _relay(output: IO[bytes], log: Path) -> None:
    with output, log.open("ab", buffering=0) as file:
        while chunk := os.read(output.fileno(), 2**16):
            file.write(chunk)
            with suppress(OSError):  # the log must go on when the terminal has gone
                os.write(sys.stdout.fileno(), chunk)


def _signal_group(process: subprocess.Popen, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def _exits_by(process: subprocess.Popen, deadline: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(max(0, deadline - time.monotonic()))
    return process.returncode is not None


def run_until(
    deadline: float, command: Sequence[str], variables: Mapping[str, str], log: Path
) -> Outcome:
    """`deadline` is a time of `time.monotonic`. The output is shown, and added to `log`."""
    grace = min(GRACE_SECONDS, (deadline - time.monotonic()) / 4)
    if grace <= 0:
        return Outcome.NOT_STARTED
    process = subprocess.Popen(
        command,
        env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # so that one signal reaches its workers and compilers too
        # A shell starts a background job with interrupts ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    relay = threading.Thread(target=_relay, args=(process.stdout, log), daemon=True)
    relay.start()
    try:
        if not _exits_by(process, deadline - grace):
            return Outcome.STOPPED
        return Outcome.FAILED if process.returncode else Outcome.PASSED
    finally:  # also after Ctrl-C, which the terminal does not send to another session
        try:
            _signal_group(process, signal.SIGINT)
            _exits_by(process, min(deadline, time.monotonic() + grace))
        finally:
            _signal_group(process, signal.SIGKILL)
        # Neither wait is endless: a process that is stuck in the driver can outlast a kill.
        _exits_by(process, time.monotonic() + 1)
        relay.join(1)
