"""Which keys a query sees, as the kernels and the fallbacks are told it."""

from typing import NamedTuple

from torch import Tensor


class PackedSequences(NamedTuple):
    """How packed rows are cut into sequences. Rows after the last one give zeros."""

    query_starts: Tensor  # int32, from 0, one more than there are sequences
    key_starts: Tensor
    longest_query: int
    longest_key: int
    static: bool = False  # whether reading the starts on the host is ruled out


class Visibility(NamedTuple):
    """Which keys each query sees."""

    mask: Tensor | None = None  # broadcasts to (batch, heads, queries, keys); True keeps
    padding: Tensor | None = None  # (batch, keys), or (1, tokens) if packed; True hides
    causal: bool = False
    sequences: PackedSequences | None = None
    # float32 (heads, 2 * reach + 1), added to the scores by key less query, clamped to the reach
    distances: Tensor | None = None
    window: int | None = None  # a query sees the keys that are at most this far from it

    def is_plain(self) -> bool:
        """Whether every query sees every key of its row of the batch, with no bias."""
        return (
            not self.causal
            and self.window is None
            and (self.mask is self.padding is self.sequences is self.distances is None)
        )
