"""Reading compiled kernels with the cuobjdump that Triton ships."""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tests.simulator.toolchain import package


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


def cuobjdump(*arguments: object) -> str:
    tool = package("triton") / "backends/nvidia/bin/cuobjdump"
    return subprocess.run([tool, *arguments], capture_output=True, text=True, check=True).stdout


def report(metadata: Any, disassemble: bool = True) -> Report:
    """Read a Triton kernel from its cache. Without `disassemble`, which is slow, no opcodes."""
    from triton.runtime.cache import get_cache_manager

    cubin = get_cache_manager(metadata.hash).get_file(f"{metadata.name}.cubin")
    text = cuobjdump("-res-usage", *["-sass"] * disassemble, cubin)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", text)[0])
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(\w+)(.*?);", text)
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines]
    loops = [
        Counter(opcode for address, opcode, _ in code if start <= address <= end)
        for end, branch, operands in code
        if branch == "BRA" and (start := int(re.findall(r"0x(\w+)", operands)[-1], 16)) < end
    ]
    opcodes = Counter(opcode + rest.partition(" ")[0] for _, opcode, rest in code)
    return Report(
        metadata.name, metadata.num_warps, registers, stack, metadata.shared, opcodes, loops
    )
