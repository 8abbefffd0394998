"""A simulated GPU, on which unmodified CUDA code runs. See docs/testing.md.

`python -m tests.simulator ARGUMENTS...` runs Python on it. These names serve code in that process.
"""

from .control import (
    ACTIVE,
    Event,
    Trace,
    attach,
    check_kernels,
    host_seconds,
    trace,
    tracing,
    without_values,
)

__all__ = [
    "ACTIVE",
    "Event",
    "Trace",
    "attach",
    "check_kernels",
    "host_seconds",
    "trace",
    "tracing",
    "without_values",
]
