"""A bias on the scores that depends on the distance from query to key alone, as T5's does.

Each head has a row of 2 * REACH + 1 floats, for the distances from -REACH to REACH, and the two
ends also serve all that lies further. The row stays in L1, so a score costs one clamped load.

The gradient of an entry is the sum of a diagonal of the scores' gradient. Each program of the dQ
kernel keeps such sums in registers and writes one row of them, so there are no atomics.
"""

import triton
import triton.language as tl


@triton.jit
def distance_row(Distances, head, REACH: tl.constexpr):
    """The address of a head's bias at distance 0."""
    row = None
    if Distances is not None:
        row = Distances + head * (2 * REACH + 1) + REACH
    return row


@triton.jit
def scale_after_bias(Distances, scale):
    """What is left to be applied to the result of `add_bias`."""
    if Distances is not None:
        scale = tl.cast(1.0, tl.float32)
    return scale


@triton.jit
def add_bias(scores, row, queries, keys, n_queries, scale, REACH: tl.constexpr):
    """`queries` and `keys` are a column and a row, in either order.

    A query past the end has no statistics to tame a large bias, so it gets none.
    """
    if row is not None:
        distances = tl.minimum(tl.maximum(keys - queries, -REACH), REACH)
        bias = tl.load(row + distances, mask=queries < n_queries, other=0.0)
        scores = tl.fma(scores, scale, bias)
    return scores


@triton.jit
def start_sums(QUERIES: tl.constexpr, REACH: tl.constexpr):
    """For the distances within reach, and for the two ends by the rows that they come in."""
    return (
        tl.zeros((triton.next_power_of_2(2 * REACH),), tl.float32),
        tl.zeros((QUERIES,), tl.float32),
        tl.zeros((QUERIES,), tl.float32),
    )


@triton.jit
def add_diagonals(sums, ds, corner, REACH: tl.constexpr):
    """Add a (queries, keys) tile, whose first element lies at the distance `corner`."""
    near, before, after = sums
    QUERIES: tl.constexpr = ds.shape[0]
    KEYS: tl.constexpr = ds.shape[1]
    tl.static_assert(QUERIES >= KEYS, "a column may wrap around only once")
    if corner + KEYS - 1 <= -REACH:
        before += tl.sum(ds, 1)
    elif corner - QUERIES + 1 >= REACH:
        after += tl.sum(ds, 1)
    else:
        # With column j rolled up by j, row i holds the diagonal -i, and then QUERIES - i.
        rows = tl.arange(0, QUERIES)
        sources = rows[:, None] + tl.arange(0, KEYS)[None, :]
        rolled = tl.gather(ds, sources % QUERIES, 0)
        for wraps in tl.static_range(2):
            diagonals = tl.sum(tl.where(sources // QUERIES == wraps, rolled, 0.0), 1)
            first = corner + wraps * QUERIES
            before += tl.where(first - rows <= -REACH, diagonals, 0.0)
            after += tl.where(first - rows >= REACH, diagonals, 0.0)
            owners = first + REACH - tl.arange(0, near.shape[0])
            found = tl.gather(diagonals, owners & (QUERIES - 1), 0)
            near += tl.where((owners >= 0) & (owners < QUERIES), found, 0.0)
    return near, before, after


@triton.jit
def store_sums(DDistances, sums, rescale, REACH: tl.constexpr):
    """Fill this program's row."""
    near, before, after = sums
    row = DDistances + tl.program_id(0).to(tl.int64) * (2 * REACH + 1)
    slots = tl.arange(0, near.shape[0])
    near = tl.where(slots == 0, tl.sum(before), near)
    tl.store(row + slots, near * rescale, mask=slots < 2 * REACH)
    tl.store(row + 2 * REACH, tl.sum(after) * rescale)
