"""Tile tables of the attention kernels.

The entries were chosen by their counts and their machine code, and none has been timed.
`python -m fastformer tune` replaces them on the user's GPU. After any change, run
`make compile-check`.
"""

import math
from typing import NamedTuple

import torch

from .. import tuned
from ..target import architecture


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Plan(NamedTuple):
    forward: Tile
    query: Tile
    key_value: Tile
    joint: Tile | None = None  # square. Where the joint kernel applies, it replaces those two.


def _same(tile: Tile) -> Plan:
    return Plan(tile, tile, tile)


# (largest head dimension, largest length) -> plan. The first row that fits wins.
Table = dict[tuple[int, float], Plan]
ANY = math.inf

# A sequence fits a few tiles, which leaves nothing to pipeline, and one warp needs no barriers.
_SHORT = Tile(16, 16, 1, 1)
_SEQUENCES: Table = {
    (64, 48): Plan(*[_SHORT] * 4),
    (64, 96): Plan(*[Tile(32, 32, 2, 1)] * 4),
}
_WIDE_SEQUENCES: Table = {
    (128, 48): Plan(Tile(16, 16, 2, 1), Tile(16, 16, 4, 1), Tile(16, 16, 2, 1))
}
# Triton's warpgroup matmuls are reported to read out of bounds at a head dimension of 32 or less
# (triton issues 10573 and 11366). Two warps keep to the older instructions.
_NARROW: Table = {(32, ANY): _same(Tile(32, 32, 2, 2))}
_WIDE: Table = {(256, ANY): Plan(Tile(32, 32, 4, 1), Tile(32, 16, 4, 1), Tile(16, 32, 4, 1))}

TABLES: dict[str, Table] = {
    # Warpgroup instructions need 64 rows per four warps.
    "hopper": {
        **_SEQUENCES,
        **_NARROW,
        (64, 160): Plan(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(32, 64, 4, 3)),
        (64, 512): Plan(Tile(64, 64, 4, 3), Tile(128, 64, 8, 3), Tile(32, 64, 4, 3)),
        (64, ANY): Plan(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(32, 128, 8, 3)),
        **_WIDE_SEQUENCES,
        (128, ANY): Plan(Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(16, 128, 8, 3)),
        **_WIDE,
    },
    # Sized for the 99 KiB of shared memory of consumer cards.
    "ampere": {
        **_SEQUENCES,
        (64, 96): _same(Tile(32, 32, 2, 1)),  # the joint kernel would spill
        (64, 256): Plan(Tile(64, 32, 4, 2), Tile(128, 32, 8, 3), Tile(16, 64, 4, 2)),
        (64, ANY): Plan(Tile(128, 32, 8, 3), Tile(128, 32, 8, 3), Tile(16, 128, 8, 3)),
        **_WIDE_SEQUENCES,
        (128, ANY): Plan(Tile(128, 16, 8, 3), Tile(128, 16, 8, 3), Tile(16, 64, 8, 2)),
        **_WIDE,
    },
    # A tile of the mask, or of a bias by distance, takes as many registers as the scores.
    "dense mask": {
        (64, 48): _same(_SHORT),
        **_NARROW,
        (64, ANY): Plan(Tile(64, 32, 4, 1), Tile(64, 16, 4, 1), Tile(32, 64, 4, 1)),
        **_WIDE_SEQUENCES,
        (128, ANY): Plan(Tile(64, 16, 4, 1), Tile(32, 32, 8, 1), Tile(16, 64, 8, 1)),
        **_WIDE,
    },
    # Each operand is held twice, as its high and its low part.
    "float32": {
        (64, ANY): _same(Tile(16, 16, 2, 1)),
        (256, ANY): _same(Tile(16, 16, 4, 1)),
    },
    # Without tensor cores a thread holds whole rows of both operands, so tiles are the smallest.
    "turing": {
        (64, ANY): Plan(*[Tile(16, 16, 4, 1)] * 4),
        (256, ANY): _same(Tile(16, 16, 4, 1)),
    },
}


def table_name(arch: int, dtype: torch.dtype, dense_mask: bool) -> str:
    if arch < 80:
        return "turing"
    if dtype == torch.float32:
        return "float32"
    if dense_mask:
        return "dense mask"
    return "hopper" if arch // 10 in (9, 10) else "ampere"


def choice_name(table: str, row: tuple[int, float], kernel: str) -> str:
    """The choice is a `Tile`, or () in place of a joint kernel that is not worth it."""
    dim, longest = row
    length = "any length" if longest == ANY else f"length {longest}"
    return f"attention, {table}, dim {dim}, {length}, {kernel}"


def choose(
    device: torch.device, dtype: torch.dtype, dims: tuple[int, int], length: int, dense_mask: bool
) -> Plan:
    """`dims` are the head dimensions of the keys and of the values."""
    dim = max(dims)
    if min(dims) <= 32 < dim:
        length = 0  # the sequences' tiles use no warpgroup matmuls either
    table = table_name(architecture(device), dtype, dense_mask)
    row = next(row for row in TABLES[table] if dim <= row[0] and length <= row[1])
    plan, choices = TABLES[table][row], tuned.table(device.index).choices
    # A tuned tile serves only what it was checked on: that width, and no dense mask in float32.
    if choices and 2 * min(dims) > row[0] and not (dense_mask and table != "dense mask"):
        chosen = [choices.get(choice_name(table, row, k), t) for k, t in plan._asdict().items()]
        plan = Plan(*[Tile(*tile) if tile else None for tile in chosen])  # type: ignore[arg-type]
    return plan
