"""Joining the Linears of one Project, such as Q, K and V, so that they run as one matmul."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat import copy_all, empty_matrix, empty_vector
from ..ops import routing
from .plan import Project


class Matrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None


Linears = Sequence[Matrix]  # that share an input


def base_linears(op: Project, weights: Sequence[Tensor], with_bias: bool = True) -> list[Matrix]:
    """Without any adapters that are to be merged."""
    linears = [
        Matrix(weights[weight], weights[bias] if with_bias and bias is not None else None)
        for weight, bias in op.linears
    ]
    if op.rows is None:
        return linears
    (weight, bias), rows = linears[0], slice(*op.rows)
    return [Matrix(weight[rows], None if bias is None else bias[rows])]


def linears_of(
    op: Project, weights: Sequence[Tensor], with_bias: bool = True, dtype: torch.dtype | None = None
) -> list[Matrix]:
    """Adapters are merged in float32. The sum is rounded once, to `dtype` or the weight's own."""
    linears = base_linears(op, weights, with_bias)
    for index, (weight, bias) in enumerate(linears if op.merged else ()):
        total = weight.to(torch.promote_types(weight.dtype, torch.float32))
        with torch.autocast(weight.device.type, enabled=False):
            for (linear, down, up), scale in op.merged:
                if linear == index:
                    total = total.addmm(weights[up].to(total), weights[down].to(total), alpha=scale)
        linears[index] = Matrix(total.to(dtype or weight.dtype), bias)
    return linears


def are_alike(weights: Sequence[Tensor]) -> bool:
    """In dtype and shape, except that with grouped keys Q has more rows than K and V."""
    if len({(weight.dtype, weight.shape[1:]) for weight in weights}) > 1:
        return False
    return len({weight.shape for weight in (weights[1:] if len(weights) == 3 else weights)}) == 1


def can_join(linears: Linears) -> bool:
    weights = [weight for weight, _ in linears]
    return all(map(routing.is_ordinary, weights)) and are_alike(weights)


def heights(op: Project, weights: Sequence[Tensor]) -> list[int]:
    """How many of a joined matrix's rows, and so of its result's columns, each Linear has."""
    return [weights[weight].shape[0] for weight, _ in op.linears]


def parts_of(joined: Tensor, linears: Linears) -> Sequence[Tensor]:
    """Each Linear's rows of a joined weight or bias."""
    return joined.split_with_sizes([weight.shape[0] for weight, _ in linears])


def needs_copy(linears: Linears, dtype: torch.dtype | None) -> bool:
    return len(linears) > 1 or dtype not in (None, linears[0].weight.dtype)


def _biases(linears: Linears, zeros: dict[object, Tensor]) -> list[Tensor]:
    """Zeros stand in for a bias that is missing beside others, as that of Whisper's K is."""
    given = [bias for _, bias in linears if bias is not None]
    if len(given) in (0, len(linears)):
        return given
    biases = []
    for weight, bias in linears:
        if bias is None and (kind := (weight.shape[0], given[0].dtype)) not in zeros:
            zeros[kind] = given[0].new_zeros(weight.shape[0])
        biases.append(zeros[kind] if bias is None else bias)
    return biases


def project(
    linears: Linears, x: Tensor, linear: Callable[..., Tensor] | None = None
) -> list[Tensor]:
    """Each Linear's result under autograd, or all side by side where joining the weights pays.

    On a GPU it does in training, whose backward saves four matmuls and two adds, and whenever the
    input is larger than the weights. On the CPU it never does. `linear` stands in for torch's.
    """
    linear = F.linear if linear is None else linear
    if len(linears) > 1 and routing.obstacle(x) is None:
        # Under a compiler, a look at the size would tie its graph to one side of it.
        pays = torch.is_grad_enabled() or torch.compiler.is_compiling()
        pays = pays or x.numel() >= x.shape[-1] ** 2
        if pays and can_join(linears):
            weight, biases = torch.cat([one.weight for one in linears]), _biases(linears, {})
            return [linear(x, weight, torch.cat(biases) if biases else None)]
    return [linear(x, weight, bias) for weight, bias in linears]


@torch.no_grad()
def join(groups: Sequence[Linears], dtype: torch.dtype | None) -> list[Matrix]:
    """A matrix for each group that `can_join`, in `dtype` if that is given, in very few launches.

    A lone Linear that needs no cast is not copied, and layers that share their weights share the
    copy. On a GPU, theirs must be the current device.
    """
    if len({id(linears[0].weight) for linears in groups}) == len(groups):
        return _join_each(groups, dtype)
    keys = [tuple(id(x) for linear in linears for x in linear) for linears in groups]
    distinct = dict(zip(keys, groups))
    made = dict(zip(distinct, _join_each([*distinct.values()], dtype)))
    return [made[key] for key in keys]


def _join_each(groups: Sequence[Linears], dtype: torch.dtype | None) -> list[Matrix]:
    zeros: dict[object, Tensor] = {}
    parts: list[list[Tensor]] = []
    for linears in groups:
        parts += [one.weight for one in linears], _biases(linears, zeros)
    joined = _concatenated(parts) if dtype is None else _cast(parts, dtype)
    return [*map(Matrix, joined[::2], joined[1::2])]  # type: ignore[arg-type]


@torch.no_grad()
def join_matrices(groups: Sequence[list[Tensor]], dtype: torch.dtype | None) -> list[Tensor]:
    """As `join`, for bare matrices of one width. No group is empty."""
    return _concatenated(groups) if dtype is None else _cast(groups, dtype)  # type: ignore[return-value]


def _empty(like: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    if not like.is_cuda:
        return like.new_empty(rows, *like.shape[1:], dtype=dtype)
    return (
        empty_vector(rows, dtype) if like.dim() == 1 else empty_matrix(rows, like.shape[1], dtype)
    )


def _cast(groups: Sequence[list[Tensor]], dtype: torch.dtype) -> list[Tensor | None]:
    """One multi-tensor kernel fills a tensor for each group, which backward frees in its turn."""
    joined: list[Tensor | None] = []
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    for group in groups:
        if not group or (len(group) == 1 and group[0].dtype is dtype):
            joined.append(group[0] if group else None)
            continue
        rows = [tensor.shape[0] for tensor in group]
        whole = _empty(group[0], sum(rows), dtype)
        joined.append(whole)
        targets += [whole] if len(rows) == 1 else whole.split_with_sizes(rows)
        sources += group
    if targets:
        copy_all(targets, sources)
    return joined


def _concatenated(groups: Sequence[list[Tensor]]) -> list[Tensor | None]:
    """One launch for all the groups whose rows are alike."""
    joined = [group[0] if group else None for group in groups]
    kinds: dict[object, list[int]] = {}
    for index, group in enumerate(groups):
        if len(group) > 1:
            kinds.setdefault((group[0].shape[1:], group[0].dtype), []).append(index)
    for indices in kinds.values():
        whole = torch.cat([tensor for index in indices for tensor in groups[index]])
        sizes = [sum([tensor.shape[0] for tensor in groups[index]]) for index in indices]
        for index, view in zip(indices, whole.split_with_sizes(sizes)):
            joined[index] = view
    return joined


Shares = dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]]


def shares(matrices: Sequence[Matrix], groups: Sequence[Linears]) -> Shares:
    """The parts of what `join` made, and the original of each, by their two dtypes."""
    found: Shares = {}
    distinct = {id(matrix): (matrix, linears) for matrix, linears in zip(matrices, groups)}
    for matrix, linears in distinct.values():
        for whole, originals in zip(matrix, zip(*linears)):
            parts = () if whole is None else parts_of(whole, linears)
            for share, original in zip(parts, originals):
                if original is not None and share.data_ptr() != original.data_ptr():
                    targets, sources = found.setdefault((share.dtype, original.dtype), ([], []))
                    targets.append(share)
                    sources.append(original)
    return found


@torch.no_grad()
def refill(found: Shares) -> None:
    """Bring joined matrices up to date where they are, so that a graph may go on reading them."""
    for targets, sources in found.values():
        copy_all(targets, sources)
