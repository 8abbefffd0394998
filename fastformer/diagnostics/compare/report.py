"""What `compare` returns, and the table that it prints as."""

import torch

from ...engine.packing import NO_PADDING
from ..explanation import Explanation, Step, as_table
from .cost import Cost
from .differences import Difference

NOT_ACCELERATED = "Nothing in this call is accelerated, so both sides ran the stock code."
# The paths of `explain` that mean a lost saving.
_SLOW_PATHS = {
    *("reference", "unfused", "module", "torch", "transformers", "padded", "cached", "uncached"),
    *("eager", "uncaptured", "unfrozen", "unavailable"),
}


def slow_steps(steps: list[Step], device: torch.device) -> Explanation:
    slow = [one for one in steps if one.path in _SLOW_PATHS and one.reason not in ("", NO_PADDING)]
    # On the CPU, the bookkeeping of a search has no faster path than torch's ops.
    return Explanation(one for one in slow if (one.op, device.type) != ("advance_beams", "cpu"))


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _mib(cost: Cost) -> str:
    return "unknown" if cost.peak_bytes is None else f"{cost.peak_bytes / 2**20:,.1f} MiB"


class Comparison:
    def __init__(
        self,
        differences: dict[str, Difference],
        stock: Cost,
        ours: Cost,
        slow_steps: Explanation,
        caption: list[str],
    ) -> None:
        self.differences, self.stock, self.ours, self._caption = differences, stock, ours, caption
        self.slow_steps = slow_steps

    @property
    def largest_difference(self) -> float:
        """Over all outputs and gradients. Infinite if any tokens, texts or shapes differ."""
        return max(row.largest or 0.0 for row in self.differences.values())

    @property
    def least_cosine(self) -> float | None:
        """Over all outputs and gradients. None if there is no vector among them."""
        cosines = [row.least_cosine for row in self.differences.values()]
        return min((cosine for cosine in cosines if cosine is not None), default=None)

    def _differences(self) -> str:
        rows = [("", "largest difference", "largest value", "least cosine", "")]
        for title, row in self.differences.items():
            is_counted = row.largest_value is None  # its remark says it all
            largest = _figure(None if is_counted else row.largest, ".1e")
            figures = largest, _figure(row.largest_value, ".1e"), _figure(row.least_cosine, ".6f")
            rows.append((title, *figures, row.remark))
        has_figures = any(row.largest_value is not None for row in self.differences.values())
        return as_table(rows if has_figures else [(row[0], row[-1]) for row in rows[1:]])

    def _costs(self) -> str:
        stock, ours = self.stock, self.ours
        times = [f"{1000 * side.seconds:,.1f} ms" for side in (stock, ours)]
        return as_table(
            [
                ("", "stock", "ours", ""),
                ("time", *times, f"{stock.seconds / ours.seconds:.2f} times as fast"),
                ("peak memory", _mib(stock), _mib(ours), ""),
            ]
        )

    def _slow_paths(self) -> str:
        """One line for each cause, however many layers it concerns."""
        causes: dict[tuple[str, str], list[Step]] = {}
        for step in self.slow_steps:
            causes.setdefault((step.path, step.reason), []).append(step)
        rows = [("not on the fast path", "op", "path", "reason")]
        for (path, reason), steps in causes.items():
            first, *others = dict.fromkeys(step.module or "(model)" for step in steps)
            op, *other_ops = dict.fromkeys(step.op for step in steps)
            modules = f"{first} and {len(others)} more" if others else first
            rows.append((modules, f"{op}, ..." if other_ops else op, path, reason))
        return as_table(rows) if causes else "Everything ran on the fast path."

    def __repr__(self) -> str:
        parts = ["\n".join(self._caption), self._differences(), self._costs()]
        if self.slow_steps or self._caption[0] != NOT_ACCELERATED:
            parts.append(self._slow_paths())
        return "\n\n".join(parts)
