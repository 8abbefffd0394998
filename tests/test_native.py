"""The machine code of the Triton kernels, and of the extension that is shipped."""

import re
import subprocess
import sys

import pytest

from tests.harness.binaries import SHIPPED, cuobjdump
from tests.harness.processes import python
from tests.simulator.toolchain import obstacle

pytestmark = [
    pytest.mark.offline,
    pytest.mark.skipif(sys.platform != "linux", reason="the kernels build on Linux only"),
]


def test_a_sample_of_the_triton_kernels_meets_its_targets_on_every_gpu():
    if reason := obstacle():
        pytest.skip(f"the simulated GPU cannot run here: {reason}")
    done = python("-m", "tests.harness.machine_code", "--sample", "--jobs", "1")
    assert "7 of 7 cases pass" in done.stdout


def dump(*options):
    pytest.importorskip("triton", reason="cuobjdump comes with Triton")
    return cuobjdump(*options, SHIPPED)


def test_the_extension_spills_nothing():
    stacks = re.findall(r"STACK:(\d+)", dump("-res-usage"))
    assert len(stacks) > 60 and set(stacks) == {"0"}


def test_the_aligned_activation_kernels_move_16_bytes_at_a_time():
    names = {
        *re.findall(
            r"Function (\S+bias_activation_kernelI13__nv_bfloat16\S+E1ELb1ELb1E\S+):",
            dump("-res-usage"),
        )
    }
    code = dump("-sass", "-arch=sm_90", "-fun", *names)
    assert (
        "LDG.E.128" in code
        and "STG.E.128" in code
        and ".U16" not in " ".join(re.findall(r"[LS][DT]G\S+", code))
    )


def test_the_extension_links_neither_torch_nor_a_cuda_library():
    needed = subprocess.check_output(["ldd", SHIPPED], text=True)
    assert "libc.so" in needed and not re.search("lib(torch|c10|cu)", needed)
