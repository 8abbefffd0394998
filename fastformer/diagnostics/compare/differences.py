"""How far our outputs and gradients lie from the stock model's."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from .call import Results
from .outputs import Path
from .padding import Paddings, real_positions

# A gradient this much smaller than the largest is rounding noise, and its direction means nothing.
_NEGLIGIBLE = 1e-6
_CHUNK = 2**22  # elements that are widened to float64 at once


class Difference(NamedTuple):
    """Of one output, or of the gradients. A figure is None where it has no meaning."""

    largest: float | None = None  # absolute. It is infinite where just one side has a NaN.
    largest_value: float | None = None  # of the stock model, which gives `largest` its scale
    least_cosine: float | None = None
    remark: str = ""


def _together(parts: Iterable[Difference], remark: str = "") -> Difference:
    largest, values, cosines, remarks = zip(*parts)
    return Difference(
        max((one for one in largest if one is not None), default=None),
        max((one for one in values if one is not None), default=None),
        min((one for one in cosines if one is not None), default=None),
        remark or next(filter(None, remarks), ""),
    )


def _of_rows(stock: Tensor, ours: Tensor) -> Difference:
    """Of two matrices, with a cosine for each row."""
    stock, ours = stock.double(), ours.double()
    equal = (stock == ours) | (stock.isnan() & ours.isnan())
    largest = (stock - ours).abs().masked_fill(equal, 0).nan_to_num(torch.inf, torch.inf).max()
    # Both sides mark a banned token with an infinity, or with the least float.
    marked = equal & ~(stock.abs() < 1e30)
    stock, ours = stock.masked_fill(marked, 0), ours.masked_fill(marked, 0)
    cosines = (stock * ours).sum(1) / (stock.norm(dim=1) * ours.norm(dim=1))
    cosines = cosines.nan_to_num(0, 0, 0).masked_fill(equal.all(1), 1)
    least = float(cosines.min()) if stock.shape[1] > 1 else None
    return Difference(float(largest), float(stock.abs().nan_to_num(0, 0).max()), least)


def _of_floats(stock: Tensor, ours: Tensor, paddings: Paddings) -> Difference:
    if (real := real_positions(ours, paddings)) is not None:
        stock, ours = stock[real], ours[real]
    if stock.numel() == 0:
        return Difference()
    # Single scores, as of a reranker, make one vector together.
    width = stock.shape[-1] if stock.dim() and stock.shape[-1] > 1 else stock.numel()
    chunks = [x.reshape(-1, width).split(max(_CHUNK // width, 1)) for x in (stock, ours)]
    return _together(map(_of_rows, *chunks))


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _form(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    return "none" if value is None else type(value).__name__


def _matches(stock: object, ours: object) -> list[bool]:
    """Token ids are compared sequence by sequence, and a text or a label as a whole."""
    if not (isinstance(stock, Tensor) and isinstance(ours, Tensor)):
        return [type(stock) is type(ours) and stock == ours]
    rows = [*zip_longest(torch.atleast_1d(stock).tolist(), torch.atleast_1d(ours).tolist())]
    if stock.shape != ours.shape and stock.dim() == ours.dim() == 2 and len(stock) == len(ours):
        # One longer sequence makes its batch longer, and the others get more padding.
        unpadded = [_equal_but_for_padding(*sorted(pair, key=len)) for pair in rows]
        if not all(unpadded):  # or else what looked like padding was a token
            return unpadded
    return [a == b for a, b in rows]


def _equal_but_for_padding(shorter: list[int], longer: list[int]) -> bool:
    return longer[: len(shorter)] == shorter and len({*longer[len(shorter) :]}) == 1


def _of_output(pairs: list[tuple[object, object]], paddings: Paddings) -> Difference:
    """`pairs` are the members of one output, such as each layer's hidden states."""
    parts, matches = [], []
    for stock, ours in pairs:
        mismatch = f"stock has {_form(stock)}, ours {_form(ours)}"
        if _is_float(stock) and _is_float(ours):
            assert isinstance(stock, Tensor) and isinstance(ours, Tensor)
            if stock.shape != ours.shape:
                parts.append(Difference(torch.inf, remark=mismatch))
                continue
            part = _of_floats(stock, ours, paddings)
            parts.append(part._replace(remark=mismatch * (stock.dtype != ours.dtype)))
        elif _is_float(stock) or _is_float(ours):  # as with `fused_loss`, which has no logits
            parts.append(Difference(remark=mismatch))
        else:
            matches += _matches(stock, ours)
    if matches:
        counted = f"{sum(matches)} of {len(matches)} are equal"
        parts.append(Difference(0.0 if all(matches) else torch.inf, remark=counted))
    return _together([Difference(), *parts])


def _of_gradients(stock: dict[str, Tensor], ours: dict[str, Tensor]) -> Difference:
    """A module's weight and bias count as one vector, since a key's bias has a gradient of zero."""
    modules: dict[str, list[str]] = {}
    for name in stock | ours:
        module, _, own = name.rpartition(".")
        modules.setdefault(module if own in ("weight", "bias") and module else name, []).append(
            name
        )

    def joined(side: dict[str, Tensor], names: list[str]) -> Tensor:
        either = stock | ours
        found = [side[name] if name in side else torch.zeros_like(either[name]) for name in names]
        return torch.cat([x.flatten() for x in found])[None]

    parts = {
        module: _of_rows(joined(stock, names), joined(ours, names))
        for module, names in modules.items()
    }
    floor = _NEGLIGIBLE * max(part.largest_value or 0 for part in parts.values())
    for module, part in parts.items():
        if max(part.largest or 0, part.largest_value or 0) < floor:
            parts[module] = part._replace(least_cosine=None)
    whole = _together(parts.values())
    if whole.least_cosine is None or whole.least_cosine > 0.99999:
        return whole
    worst = next(name for name, part in parts.items() if part.least_cosine == whole.least_cosine)
    return whole._replace(remark=f"least in {worst}")


def _title(path: Path, is_tuple: bool) -> str:
    """The members of a list share a row of the table. Those of a returned tuple get one each."""
    names = [str(key) for key in path if isinstance(key, str)]
    if is_tuple and not names:
        return f"output {path[0]}"
    return ".".join(names) or "output"


def _rows(
    expected: Results, found: Results, paddings: Paddings
) -> Iterator[tuple[str, Difference]]:
    paths = expected.outputs | found.outputs
    outputs: dict[str, list[tuple[object, object]]] = {}
    for path in paths:
        pair = expected.outputs.get(path), found.outputs.get(path)
        outputs.setdefault(_title(path, expected.is_tuple), []).append(pair)
    yield from ((title, _of_output(pairs, paddings)) for title, pairs in outputs.items())
    if expected.gradients or found.gradients:
        yield "gradients", _of_gradients(expected.gradients, found.gradients)


def between(expected: Results, found: Results, paddings: Paddings) -> dict[str, Difference]:
    rows = dict(_rows(expected, found, paddings))
    if not rows:
        raise ValueError("the call returns no tensor, array, number or text that can be compared")
    return rows
