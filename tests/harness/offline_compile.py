"""Compile Triton kernels for a GPU that is not there, and read their machine code.

Inside `with compile_only(90) as kernels:` every launch on CPU tensors is compiled for that
architecture, with the specialisation that its real arguments give, and is not run: outputs stay
uninitialised. TRITON_INTERPRET must be unset. Works on Triton 3.6 to 3.8.
"""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

_SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
SHARED_MEMORY_LIMIT = {arch: kib * 1024 for arch, kib in _SHARED_KIB.items()}
_CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


@dataclass
class Report:
    """A kernel's resources, its opcodes with suffixes (LDG.E.128), and each loop's without."""

    name: str
    warps: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    opcodes: Counter[str]
    loops: list[Counter[str]]


@dataclass
class Binary:
    """The compiled kernel that one launch would have run."""

    metadata: Any
    cubin: bytes


_launched: list[list[Binary]] = []


def _launcher(source: Any, metadata: Any) -> Any:
    def launch(x: int, y: int, z: int, stream: int, cubin: bytes, *args: Any) -> None:
        _launched[-1].append(Binary(metadata, cubin))

    return launch


@contextmanager
def compile_only(arch: int) -> Iterator[list[Binary]]:
    """Yield a list that receives each launch made inside the block.

    Triton itself raises OutOfResources for a kernel past that GPU's shared memory.
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError("nothing compiles under TRITON_INTERPRET: use a process without it")
    driver = SimpleNamespace(
        get_current_device=lambda: arch,  # Triton caches per device, so each target gets its own
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        launcher_cls=_launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY_LIMIT[device]},
            load_binary=lambda name, cubin, shared, device: (name, cubin, 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    _launched.append([])
    try:
        with mock.patch.object(triton.runtime.driver, "_active", driver):
            yield _launched[-1]
    finally:
        _launched.pop()


def report(kernel: Binary, disassemble: bool = True) -> Report:
    """Read one compiled kernel. Without `disassemble`, which is slow, it has no opcodes."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.cubin)
        cubin.flush()
        command = [_CUOBJDUMP, "-res-usage", *["-sass"] * disassemble, cubin.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", text)[0])
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(\w+)(.*?);", text)
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines]
    loops = [
        Counter(opcode for address, opcode, _ in code if start <= address <= end)
        for end, branch, operands in code
        if branch == "BRA" and (start := int(re.findall(r"0x(\w+)", operands)[-1], 16)) < end
    ]
    opcodes = Counter(opcode + rest.partition(" ")[0] for _, opcode, rest in code)
    meta = kernel.metadata
    return Report(meta.name, meta.num_warps, registers, stack, meta.shared, opcodes, loops)
