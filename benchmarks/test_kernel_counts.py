"""What each kernel executes at real shapes, against the least that its job needs.

Targets: packed attention with dropout, both ways, takes at most 400 instructions per needed score
at a mean length of 25 and 155 at 140, and moves at most 2.5 times the least bytes. The norm and the
activation take at most 6 machine instructions per byte that must move, each way. At full bandwidth
an H100 can issue about 10.
"""

import pytest

from . import kernel_jobs

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize("case", kernel_jobs.JOBS)
def test_counts(bench, case):
    for name, row in kernel_jobs.count(case, tiny=bench.rehearsing).items():
        bench.record("kernel counts", case, name, **row)
