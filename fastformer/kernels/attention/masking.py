"""Which keys a tile of queries can see.

The key tiles of a program fall in three kinds. Clear tiles hide nothing and run in a main loop
without masks. Edge tiles (ragged end, causal diagonal, a window's two rims, padding boundary,
holes, any dense mask) run in a second loop, which skips those that are wholly hidden. The rest are
never visited, so under a window the work grows linearly with the length.
"""

import triton
import triton.language as tl

from ..softmax import LOG2_E
from .addressing import uniform

_SCAN = tl.constexpr(512)


@triton.jit
def padding_row(Padding, padding_stride, batch, first_key):
    row = None
    if Padding is not None:
        row = Padding + batch * padding_stride + first_key
    return row


@triton.jit
def mask_matrix(Mask, strides, batch, head):
    """One head's dense mask, as (address, query stride, key stride)."""
    source = None
    if Mask is not None:
        source = (Mask + batch * strides[0] + head * strides[1], strides[2], strides[3])
    return source


@triton.jit
def real_keys(padding, keys, n_keys):
    """Which of `keys` exist and are not padding."""
    real = keys < n_keys
    if padding is not None:
        real = real & (tl.load(padding + keys, mask=real, other=1) == 0)
    return real


@triton.jit
def _scan_padding(padding, n_keys):
    """The first real key, one past the last, and whether there is no hole between them."""
    first, end, count = n_keys, 0, 0
    for start in tl.range(0, n_keys, _SCAN, num_stages=1):
        keys = start + tl.arange(0, _SCAN)
        real = real_keys(padding, keys, n_keys)
        first = tl.minimum(first, tl.min(tl.where(real, keys, n_keys)))
        end = tl.maximum(end, tl.max(tl.where(real, keys + 1, 0)))
        count += tl.sum(real.to(tl.int32))
    first, end = uniform(first), uniform(end)
    return first, end, uniform(count) == end - first


@triton.jit
def _plan(first, clear_first, clear_end, end, anything, TILE: tl.constexpr):
    """Returns (start, clear start, clear end, number of edge tiles).

    Edge tiles lie from `start` to `clear start`, and from `clear end` on.
    """
    start = first // TILE * TILE
    clear_start = tl.cdiv(clear_first, TILE) * TILE
    clear_end = tl.where(anything, tl.maximum(clear_end // TILE * TILE, clear_start), clear_start)
    n_edges = tl.cdiv(end, TILE) - (start + clear_end - clear_start) // TILE
    return start, clear_start, clear_end, tl.where(anything, n_edges, 0)


@triton.jit
def plan_keys(
    padding, mask, query_start, n_queries, n_keys,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """The `_plan` of the keys that a tile of queries sees."""
    first, end, clear_end = 0, n_keys, n_keys
    if padding is not None:
        first, end, solid = _scan_padding(padding, n_keys)
        clear_end = tl.where(solid, end, 0)
    clear_first, query_end = first, tl.minimum(query_start + QUERIES, n_queries)
    if WINDOW is not None:
        first = tl.maximum(first, query_start - WINDOW)
        clear_first = tl.maximum(clear_first, query_start + QUERIES - 1 - WINDOW)
        clear_end = tl.minimum(clear_end, query_start + WINDOW + 1)
        end = tl.minimum(end, query_end + WINDOW)
    if CAUSAL:
        end = tl.minimum(end, query_end)
        clear_end = tl.minimum(clear_end, query_start + 1)
    if mask is not None:
        clear_end = 0
    return _plan(first, clear_first, clear_end, end, first < end, KEYS)


@triton.jit
def plan_queries(
    Mask, key_start, n_queries,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """The `_plan` of the queries that see a tile of keys. The ragged end counts as clear."""
    first, clear_first, end = 0, 0, n_queries
    clear_end = n_queries + QUERIES - 1
    if WINDOW is not None:
        first = tl.maximum(key_start - WINDOW, 0)
        clear_first = tl.maximum(key_start + KEYS - 1 - WINDOW, 0)
        clear_end = tl.minimum(clear_end, key_start + WINDOW + 1)
        end = tl.minimum(end, key_start + KEYS + WINDOW)
    if CAUSAL:
        first, clear_first = key_start, key_start + KEYS - 1
    if Mask is not None:
        clear_end = 0
    return _plan(first, clear_first, clear_end, end, first < end, QUERIES)


@triton.jit
def edge_start(plan, index, TILE: tl.constexpr):
    start, clear_start, clear_end, _ = plan
    start += index * TILE
    return tl.multiple_of(
        tl.where(start < clear_start, start, start + clear_end - clear_start), TILE
    )


@triton.jit
def within_reach(cover, queries, keys, CAUSAL: tl.constexpr, WINDOW: tl.constexpr):
    """`cover` less what the positions alone hide. They are a column and a row, in either order."""
    if CAUSAL:
        cover = cover & (keys <= queries)
    if WINDOW is not None:
        cover = cover & (keys >= queries - WINDOW) & (keys <= queries + WINDOW)
    return cover


@triton.jit
def load_bias(mask, queries, keys, visible):
    """A tile of the dense mask as a float to add, -inf wherever `visible` is false.

    `queries` and `keys` are a column and a row, in either order.
    """
    address, query_stride, key_stride = mask
    pointers = address + queries.to(tl.int64) * query_stride + keys.to(tl.int64) * key_stride
    if address.dtype.element_ty == tl.int1:
        bias = tl.where(tl.load(pointers, mask=visible, other=0), 0.0, float("-inf"))
    else:
        bias = tl.load(pointers, mask=visible, other=float("-inf")).to(tl.float32)
    return bias


@triton.jit
def any_true(flags):
    return uniform(tl.max(flags.to(tl.int32))) > 0


@triton.jit
def edge_tile(
    padding, mask, queries, keys, n_queries, n_keys, CAUSAL: tl.constexpr, WINDOW: tl.constexpr
):
    """Returns (whether anything is visible, what `hide` needs), for an edge tile."""
    real = real_keys(padding, keys, n_keys)
    cover = within_reach(real[None, :], queries[:, None], keys[None, :], CAUSAL, WINDOW)
    live = True
    if mask is not None:
        inside = (queries < n_queries)[:, None]
        cover = load_bias(mask, queries[:, None], keys[None, :], cover & inside)
        live = any_true(cover != float("-inf"))
    elif padding is not None:
        live = any_true(real)
    return live, cover


@triton.jit
def hide(dots, cover, scale):
    """Scores in the units of `exponent_scale`, from a boolean cover or a bias."""
    if cover.dtype == tl.int1:
        scores = tl.where(cover, dots, float("-inf"))
    else:
        scores = tl.fma(dots, scale, cover)
    return scores


@triton.jit
def exponent_scale(mask, scale):
    """The factor that turns a difference of scores into an argument of exp2.

    It is applied after the row maximum is subtracted. Folding it into one FMA with the subtraction
    would leave a rounding error as large as the scores' last bit, which overflows for huge scores
    and for a mask of `finfo.min`. Without a dense mask, it carries the softmax scale too.
    """
    if mask is not None:
        factor = tl.cast(LOG2_E, tl.float32)
    else:
        factor = scale * LOG2_E
    return factor
