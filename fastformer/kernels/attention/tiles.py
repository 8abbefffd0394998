"""Tile tables of the attention kernels.

The entries were chosen by their machine code, to spill nothing under Triton 3.6 and 3.8. None has
been timed yet: `make gpu-sweep` prints measured replacements, and `make compile-check` must pass
after any change.
"""

import math
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Plan(NamedTuple):
    forward: Tile
    query: Tile
    key_value: Tile


def _same(tile: Tile) -> Plan:
    return Plan(tile, tile, tile)


# (largest head dimension, largest length) -> plan. The first row that fits wins.
Table = dict[tuple[int, float], Plan]
ANY = math.inf

# A sentence fits a tile or two, which leaves nothing to pipeline, and one warp needs no barriers.
_SENTENCES: Table = {
    (64, 32): _same(Tile(16, 16, 1, 1)),
    (128, 32): Plan(Tile(16, 16, 2, 1), Tile(16, 16, 4, 1), Tile(16, 16, 2, 1)),
}
# Triton's warpgroup products are reported to read out of bounds at a head dimension of 32 or less
# (triton issues 10573 and 11366). Two warps keep to the older instructions.
_NARROW: Table = {(32, ANY): _same(Tile(32, 32, 2, 2))}
_WIDE: Table = {(256, ANY): Plan(Tile(32, 32, 4, 1), Tile(32, 16, 4, 1), Tile(16, 32, 4, 1))}

TABLES: dict[str, Table] = {
    # Warpgroup instructions need 64 rows per four warps.
    "hopper": {
        **_NARROW,
        **_SENTENCES,
        (64, 512): Plan(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(32, 64, 4, 3)),
        (64, ANY): Plan(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(32, 128, 8, 3)),
        (128, ANY): Plan(Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(16, 128, 8, 3)),
        **_WIDE,
    },
    # Sized for the 99 KiB of shared memory of consumer cards.
    "ampere": {
        **_SENTENCES,
        (64, 256): Plan(Tile(64, 32, 4, 2), Tile(128, 32, 8, 3), Tile(16, 64, 4, 2)),
        (64, ANY): Plan(Tile(128, 32, 8, 3), Tile(128, 32, 8, 3), Tile(16, 128, 8, 3)),
        (128, ANY): Plan(Tile(128, 16, 8, 3), Tile(128, 16, 8, 3), Tile(16, 64, 8, 2)),
        **_WIDE,
    },
    # A tile of the mask, or of a bias by distance, takes as many registers as the scores.
    "dense mask": {
        **_NARROW,
        **_SENTENCES,
        (64, ANY): Plan(Tile(64, 32, 4, 1), Tile(64, 16, 4, 1), Tile(32, 64, 4, 1)),
        (128, ANY): Plan(Tile(64, 16, 4, 1), Tile(32, 32, 8, 1), Tile(16, 64, 8, 1)),
        **_WIDE,
    },
    "float32": {
        (64, ANY): _same(Tile(32, 32, 4, 1)),
        (256, ANY): _same(Tile(16, 16, 4, 1)),
    },
}


def table_name(arch: int, dtype: torch.dtype, dense_mask: bool) -> str:
    if dtype == torch.float32:
        return "float32"
    if dense_mask:
        return "dense mask"
    return "hopper" if arch // 10 in (9, 10) else "ampere"


def choose(
    arch: int, dtype: torch.dtype, dims: tuple[int, int], length: int, dense_mask: bool
) -> Plan:
    """`dims` are the head dimensions of the keys and of the values."""
    dim = max(dims)
    if min(dims) <= 32 < dim:
        length = 0  # the sentences' tiles use no warpgroup products either
    table = TABLES[table_name(arch, dtype, dense_mask)]
    return next(
        plan for (most, longest), plan in table.items() if dim <= most and length <= longest
    )
