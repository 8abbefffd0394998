"""The machine code, and the CUDA sources under the sanitizers."""

import re
import subprocess
from pathlib import Path

import pytest
import triton

from fastformer.kernels import extension
from tests.harness import host_build
from tests.harness.processes import python

pytestmark = pytest.mark.offline


def test_a_sample_of_the_triton_kernels_meets_its_targets_on_every_gpu():
    done = python("-m", "tests.harness.machine_code", "--sample", "--jobs", "1")
    assert "6 of 6 cases pass" in done.stdout


def test_the_launch_cache_picks_tritons_binary():
    done = python(
        "-c", "from tests.harness import machine_code as m; m.check_launch_cache(); print(1)"
    )
    assert done.stdout == "1\n"


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_cuda_sources_under_sanitizers(sanitizers):
    # ThreadSanitizer cannot start under the address randomisation of some kernels.
    command = ["setarch", "-R", host_build.sanitized_program(sanitizers)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "8 runs\n", "")


def dump(*options):
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    return subprocess.check_output([tool, *options, extension._cuda_build().__file__], text=True)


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
    needed = subprocess.check_output(["ldd", extension._cuda_build().__file__], text=True)
    assert "libc.so" in needed and not re.search("torch|c10|cuda", needed)
