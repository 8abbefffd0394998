"""Reading compiled kernels with the cuobjdump that Triton ships."""

import re
import subprocess
import sysconfig
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tests.simulator.toolchain import package

from .processes import ROOT

# By its path, since on the simulator an import would find another build.
SHIPPED = ROOT / f"fastformer/_C{sysconfig.get_config_var('EXT_SUFFIX')}"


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
    longest_path: int  # in instructions, with one trip of each loop
    longest_trip: int

    def issued(self, warps: float, trips: float) -> float:
        """At most how many instructions that many warps issue, in that many trips of one loop."""
        return warps * (self.longest_path - self.longest_trip) + trips * self.longest_trip


class Instruction(NamedTuple):
    address: int
    guarded: bool
    opcode: str
    operands: str

    @property
    def target(self) -> int | None:
        return int(re.findall(r"0x(\w+)", self.operands)[-1], 16) if self.opcode == "BRA" else None

    @property
    def ends_block(self) -> bool:
        conditional = self.guarded or re.search(r"P\d|\.DIV", self.operands)
        return self.opcode in ("BRA", "BRX", "EXIT") and not conditional


def _longest_path(code: list[Instruction]) -> int:
    """From the first instruction, without going back."""
    lengths: dict[int, int] = {}
    for index, one in reversed([*enumerate(code)]):
        following = (
            [] if one.ends_block else [next_one.address for next_one in code[index + 1 :][:1]]
        )
        if one.opcode == "BRX":  # a switch, whose cases each follow a jump
            following = [b.address for a, b in pairwise(code[index:]) if a.ends_block]
        lengths[one.address] = 1 + max(lengths.get(to, 0) for to in (*following, one.target))
    return lengths[code[0].address] if code else 0


def cuobjdump(*arguments: object) -> str:
    tool = package("triton") / "backends/nvidia/bin/cuobjdump"
    return subprocess.run([tool, *arguments], capture_output=True, text=True, check=True).stdout


def _cached(metadata: Any, suffix: str) -> str:
    from triton.runtime.cache import get_cache_manager

    return get_cache_manager(metadata.hash).get_file(metadata.name + suffix)


def assembled(metadata: Any) -> Report:
    """`report` for a kernel of which the simulator made the PTX alone."""
    with TemporaryDirectory() as folder:
        ptxas, cubin = package("triton") / "backends/nvidia/bin/ptxas", Path(folder, "kernel.cubin")
        subprocess.run([ptxas, "-arch=sm_90a", _cached(metadata, ".ptx"), "-o", cubin], check=True)
        text = cuobjdump("-res-usage", "-sass", cubin)
    return _read(text, metadata.name, metadata.num_warps, metadata.shared)


def in_the_extension(pattern: str) -> Report:
    """The sm_90 code of the one shipped kernel whose mangled name matches."""
    (name,) = {*re.findall(rf"Function (\S+{pattern}\S+):", cuobjdump("-res-usage", SHIPPED))}
    return _read(cuobjdump("-res-usage", "-sass", "-arch=sm_90", "-fun", name, SHIPPED), name, 0, 0)


def report(metadata: Any, disassemble: bool = True) -> Report:
    """Read a Triton kernel from its cache. Without `disassemble`, which is slow, no opcodes."""
    text = cuobjdump("-res-usage", *["-sass"] * disassemble, _cached(metadata, ".cubin"))
    return _read(text, metadata.name, metadata.num_warps, metadata.shared)


def _read(text: str, name: str, warps: int, shared: int) -> Report:
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", text)[0])
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?(\w+)(.*?);", text)
    code = [Instruction(int(address, 16), bool(guard), *rest) for address, guard, *rest in lines]
    loops = [
        [one for one in code if end.target <= one.address <= end.address]
        for end in code
        if end.target is not None and end.target < end.address
    ]
    return Report(
        name, warps, registers, stack, shared,
        Counter(one.opcode + one.operands.partition(" ")[0] for one in code),
        [Counter(one.opcode for one in loop) for loop in loops],
        _longest_path(code), max(map(_longest_path, loops), default=0),
    )  # fmt: skip
