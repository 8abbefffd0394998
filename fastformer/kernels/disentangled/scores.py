"""A square tile of disentangled scores and of their gradient, which all the kernels share.

A tile of T queries and T keys holds 2T - 1 distances. The rows that a position table has for those
are the tile's *band*, held as a low and a high half of T rows. The tokens are multiplied by both.
Query i and key j use the band's row j - i + T - 1. So one token needs only T consecutive rows,
which straddle the two halves: `where` merges the halves' products into one square, and `gather`
rotates each token's line of it into the order of the other side. The work and the memory thus
follow the length of a sequence, and not the size of the table.

Every tensor is a contiguous matrix with a row for each token, and Q, K and V lie side by side.
"""

import triton
import triton.language as tl

from ..attention.addressing import load_tile, padded
from ..attention.masking import real_keys
from ..attention.matmul import matmul
from ..dropout import keep_scores

# Arguments that follow the batch, which must not cause a recompilation.
RUNTIME = ["n_sequences", "length", "n_tokens", "n_positions", "reach", "threshold"]


@triton.jit
def head_of(
    X, first, head, PART: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr
):
    """One head from the row `first` on, in one of so many parts that lie side by side."""
    return X + ((first * PARTS + PART) * HEADS + head) * DIM, PARTS * HEADS * DIM, 1


@triton.jit
def bucket_rows(Buckets, reach, n_positions, distances):
    rows = tl.load(Buckets + reach + tl.minimum(tl.maximum(distances, -reach), reach))
    return tl.minimum(tl.maximum(rows, 0), n_positions - 1)


@triton.jit
def load_bands(
    Positions, Buckets, reach, n_positions, head, corner, TILE: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, P2C: tl.constexpr, C2P: tl.constexpr,
):  # fmt: skip
    """For the tile whose first key lies `corner` after its first query.

    Returns the halves of the position queries' band and of the position keys'. A term that is
    left out has none.
    """
    queries, keys = (), ()
    if Positions is not None:
        columns = tl.arange(0, padded(DIM))[None, :]
        for half in tl.static_range(2):
            distances = corner + (half - 1) * TILE + 1 + tl.arange(0, TILE)
            rows = bucket_rows(Buckets, reach, n_positions, distances).to(tl.int64)
            cells = Positions + (rows[:, None] * ((P2C + C2P) * HEADS) + head) * DIM + columns
            if P2C:
                queries += (tl.load(cells, mask=columns < DIM, other=0.0),)
            if C2P:
                keys += (tl.load(cells + P2C * HEADS * DIM, mask=columns < DIM, other=0.0),)
    return queries, keys


@triton.jit
def _steps(TILE: tl.constexpr):
    return tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]


@triton.jit
def tile_scores(q, k, bands, queries, keys, padding, n, PRECISION: tl.constexpr):
    """Before the scale, and with the masks of a sequence of `n` tokens.

    `queries` and `keys` are the tokens' positions. Also returns which queries are no padding.
    """
    TILE: tl.constexpr = q.shape[0]
    row, column = _steps(TILE)
    in_half = (column - row - 1) & (TILE - 1)
    terms = None
    if len(bands[0]) > 0:
        low, high = (
            matmul(bands[0][0], k.T, None, PRECISION),
            matmul(bands[0][1], k.T, None, PRECISION),
        )
        terms = tl.gather(tl.where(row >= column, low, high), in_half, 0)
    if len(bands[1]) > 0:
        low, high = (
            matmul(q, bands[1][0].T, None, PRECISION),
            matmul(q, bands[1][1].T, None, PRECISION),
        )
        term = tl.gather(tl.where(row + column >= TILE - 1, low, high), in_half, 1)
        terms = term if terms is None else terms + term
    # As the accumulator, the terms take the matmul's layout, in which a row's sums are cheap.
    scores = matmul(q, k.T, terms, PRECISION)
    scores = tl.where(real_keys(padding, keys, n)[None, :], scores, float("-inf"))
    # A query that is padding attends to every position alike.
    is_real = real_keys(padding, queries, n)[:, None]
    return tl.where(is_real, scores, tl.where(keys < n, 0.0, float("-inf"))[None, :]), is_real


@triton.jit
def statistics_of(Stats, first, head, n_tokens):
    """Where a sequence's maxima begin, in (heads, 2, tokens). The logs of its sums follow."""
    return Stats + head * 2 * n_tokens + first, Stats + (head * 2 + 1) * n_tokens + first


@triton.jit
def load_queries(
    QKV, DOut, Stats, first, head, start, n, n_tokens,
    TILE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Rows past the end load as zeros, along with their incoming gradient, and add nothing."""
    queries = start + tl.arange(0, TILE)
    q = load_tile(head_of(QKV, first, head, 0, 3, HEADS, DIM), start, queries < n, TILE, DIM)
    d_out = load_tile(head_of(DOut, first, head, 0, 1, HEADS, DIM), start, queries < n, TILE, DIM)
    maxima, log_totals = statistics_of(Stats, first, head, n_tokens)
    maximum = tl.load(maxima + queries, mask=queries < n, other=0.0)
    log_total = tl.load(log_totals + queries, mask=queries < n, other=0.0)
    return q, d_out, maximum, log_total, start


@triton.jit
def load_deltas(Deltas, first, head, start, n, n_tokens, TILE: tl.constexpr):
    queries = start + tl.arange(0, TILE)
    return tl.load(Deltas + head * n_tokens + first + queries, mask=queries < n, other=0.0)


@triton.jit
def load_keys(
    QKV, first, head, start, n, TILE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr
):
    inside = start + tl.arange(0, TILE) < n
    k = load_tile(head_of(QKV, first, head, 1, 3, HEADS, DIM), start, inside, TILE, DIM)
    v = load_tile(head_of(QKV, first, head, 2, 3, HEADS, DIM), start, inside, TILE, DIM)
    return k, v, start


@triton.jit
def tile_gradient(
    queries, delta, keys, bands, padding, n, factor, stream, threshold, PRECISION: tl.constexpr
):
    """The weights after dropout, and the scores' gradient, as in `attention/backward_query.py`."""
    q, d_out, maximum, log_total, query_start = queries
    k, v, key_start = keys
    TILE: tl.constexpr = q.shape[0]
    steps = tl.arange(0, TILE)
    scores, is_real = tile_scores(
        q, k, bands, query_start + steps, key_start + steps, padding, n, PRECISION
    )
    weights = tl.exp2((scores - maximum[:, None]) * factor - log_total[:, None])
    kept, d_weights = weights, matmul(d_out, v.T, None, PRECISION)
    if stream is not None:
        keep = keep_scores(stream, query_start, key_start, threshold, TILE, TILE, False)
        kept, d_weights = tl.where(keep, weights, 0.0), tl.where(keep, d_weights, 0.0)
    ds = tl.where(is_real, weights * (d_weights - delta[:, None]), 0.0)
    return kept.to(q.dtype), ds.to(q.dtype)


@triton.jit
def by_query_and_distance(ds):
    """From (queries, keys) to (queries, distances) for each half of the band."""
    TILE: tl.constexpr = ds.shape[0]
    row, column = _steps(TILE)
    rolled, is_low = tl.gather(ds, (row + column + 1) & (TILE - 1), 1), row + column >= TILE - 1
    return tl.where(is_low, rolled, 0.0).to(ds.dtype), tl.where(is_low, 0.0, rolled).to(ds.dtype)


@triton.jit
def by_distance_and_key(ds):
    """From (queries, keys) to (distances, keys) for each half of the band."""
    TILE: tl.constexpr = ds.shape[0]
    row, column = _steps(TILE)
    rolled, is_low = tl.gather(ds, (column - row - 1) & (TILE - 1), 0), row >= column
    return tl.where(is_low, rolled, 0.0).to(ds.dtype), tl.where(is_low, 0.0, rolled).to(ds.dtype)
