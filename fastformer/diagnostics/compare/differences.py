"""How far our outputs and gradients lie from the stock model's."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .call import Results
from .outputs import Path
from .padding import Paddings, is_all_the_padding, real_positions

# A gradient this much smaller than the largest is rounding noise, and its direction means nothing.
_NEGLIGIBLE = 1e-6
_CHUNK = 2**22  # elements that are widened to float64 at once
_Tensors = tuple[Tensor, Tensor]  # stock's and ours


class Difference(NamedTuple):
    """Of one output, or of the gradients. A figure is None where it has no meaning."""

    largest: float | None = None  # absolute. It is infinite where just one side has a NaN.
    largest_value: float | None = None  # of the stock model, which gives `largest` its scale
    least_cosine: float | None = None
    remark: str = ""


def _worst_of(parts: Iterable[Difference], remark: str = "") -> Difference:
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


def _of_floats(stock: Tensor, ours: Tensor) -> Difference:
    if stock.numel() == 0:
        return Difference()
    # Single scores, as of a reranker, make one vector together.
    width = stock.shape[-1] if stock.dim() and stock.shape[-1] > 1 else stock.numel()
    chunks = [x.reshape(-1, width).split(max(_CHUNK // width, 1)) for x in (stock, ours)]
    return _worst_of(map(_of_rows, *chunks), "stock has NaN" if stock.isnan().any() else "")


def _at_real_positions(pairs: list[_Tensors], paddings: Paddings) -> tuple[list[_Tensors], int]:
    """The members of one output without their padding, and the number of positions left out."""
    real = [real_positions(ours, paddings) for _, ours in pairs]
    if all(one is None for one in real):
        nonzero = [ours.ne(0).any(-1) for _, ours in pairs]
        zeros, vectors = sum(int((~x).sum()) for x in nonzero), sum(x.numel() for x in nonzero)
        if not is_all_the_padding(zeros, vectors, paddings):
            return pairs, 0
        real = [*nonzero]
    kept = [(a, b) if rows is None else (a[rows], b[rows]) for (a, b), rows in zip(pairs, real)]
    return kept, sum(int((~rows).sum()) for rows in real if rows is not None)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _form(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    return "none" if value is None else type(value).__name__


def _matches(stock: object, ours: object, paddings: Paddings) -> list[bool]:
    """Token ids are compared sequence by sequence, and a text or a label as a whole."""
    if not (isinstance(stock, Tensor) and isinstance(ours, Tensor)):
        return [type(stock) is type(ours) and stock == ours]
    if stock.shape == ours.shape and (real := real_positions(ours, paddings)) is not None:
        return [torch.equal(a[kept], b[kept]) for a, b, kept in zip(stock, ours, real)]
    rows = [*zip_longest(torch.atleast_1d(stock).tolist(), torch.atleast_1d(ours).tolist())]
    if stock.shape != ours.shape and stock.dim() == ours.dim() == 2 and len(stock) == len(ours):
        # One longer sequence makes its batch longer, and the others get more padding.
        unpadded = [_equal_but_for_padding(*sorted(pair, key=len)) for pair in rows]
        if not all(unpadded):  # or else what looked like padding was a token
            return unpadded
    return [a == b for a, b in rows]


def _equal_but_for_padding(shorter: list[int], longer: list[int]) -> bool:
    return longer[: len(shorter)] == shorter and len({*longer[len(shorter) :]}) == 1


def _of_output(pairs: list[tuple[Any, Any]], paddings: Paddings, may_lack: bool) -> Difference:
    """`pairs` are the members of one output, such as each layer's hidden states."""
    parts, floats, matches = [], [], []
    for stock, ours in pairs:
        mismatch = f"stock has {_form(stock)}, ours {_form(ours)}"
        if not (_is_float(stock) or _is_float(ours)):
            matches += _matches(stock, ours, paddings)
        elif _is_float(stock) and _is_float(ours) and stock.shape == ours.shape:
            floats.append((stock, ours))
            parts += [] if stock.dtype == ours.dtype else [Difference(remark=mismatch)]
        else:
            is_no_loss = stock is None or (may_lack and not _is_float(ours))
            parts.append(Difference(None if is_no_loss else torch.inf, remark=mismatch))
    floats, left_out = _at_real_positions(floats, paddings)
    parts += [_of_floats(stock, ours) for stock, ours in floats]
    if matches:
        counted = f"{sum(matches)} of {len(matches)} are equal"
        parts.append(Difference(0.0 if all(matches) else torch.inf, remark=counted))
    padded = Difference(remark=f"without {left_out} padded positions" if left_out else "")
    return _worst_of([*parts, padded])


def _of_one_vector(pairs: list[_Tensors]) -> Difference:
    """All the tensors of a side make one vector, which may be too long to widen at once."""
    parts, products = [], torch.zeros(2, 2, dtype=torch.float64, device="cpu")
    for pair in pairs:
        for stock, ours in zip(*[x.reshape(1, -1).split(_CHUNK, 1) for x in pair]):
            parts.append(_of_rows(stock, ours))
            both = torch.cat([stock, ours]).double()
            products += both @ both.T
    worst = _worst_of(parts)
    cosine = float((products[0, 1] / products.diagonal().prod().sqrt()).nan_to_num(0, 0, 0))
    return worst._replace(least_cosine=cosine if worst.largest else 1.0)


def _of_gradients(stock: dict[str, Tensor], ours: dict[str, Tensor]) -> Difference:
    """A module's weight and bias count as one vector, since a key's bias has a gradient of zero."""
    modules: dict[str, list[_Tensors]] = {}
    for name, either in (stock | ours).items():
        module, _, own = name.rpartition(".")
        zeros = either.new_zeros(()).expand_as(either)  # for a side that has no gradient there
        pairs = modules.setdefault(module if own in ("weight", "bias") and module else name, [])
        pairs.append((stock.get(name, zeros), ours.get(name, zeros)))
    parts = {module: _of_one_vector(pairs) for module, pairs in modules.items()}
    floor = _NEGLIGIBLE * max(part.largest_value or 0 for part in parts.values())
    for module, part in parts.items():
        if max(part.largest or 0, part.largest_value or 0) < floor:
            parts[module] = part._replace(least_cosine=None)
    whole = _worst_of(parts.values())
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


def between(
    expected: Results, found: Results, paddings: Paddings, drops_logits: bool
) -> dict[str, Difference]:
    """A row for each output. With `drops_logits`, as under `fused_loss`, ours may lack those."""
    outputs: dict[str, list[tuple[object, object]]] = {}
    for path in expected.outputs | found.outputs:
        pair = expected.outputs.get(path), found.outputs.get(path)
        outputs.setdefault(_title(path, expected.is_tuple), []).append(pair)
    rows = {
        title: _of_output(pairs, paddings, drops_logits and title.endswith("logits"))
        for title, pairs in outputs.items()
    }
    if expected.gradients or found.gradients:
        rows["gradients"] = _of_gradients(expected.gradients, found.gradients)
    if not rows:
        raise ValueError("the call returns no tensor, array, number or text that can be compared")
    return rows
