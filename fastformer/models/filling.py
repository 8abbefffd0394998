"""Filling a model from a checkpoint, once its header has shown that the two fit."""

import warnings
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from .checkpoint import Source, Stored
from .outline import tied_names


def check_depth(name: str, layers: int, stored: Mapping[str, Stored], source: Source) -> None:
    """Even an outline costs time for each layer, so the file has to bound their number."""
    if layers > len(stored):
        raise ValueError(f"{source} has {len(stored)} weights, too few for {name}={layers}")


def check_fit(
    expected: nn.Module,
    stored: Mapping[str, Stored],
    source: Source,
    fresh: tuple[str, ...] = (),
    remedy: Callable[[list[str]], str] = lambda missing: "",
) -> None:
    """Every tensor must be there in its shape, but for those whose names start with `fresh`.

    A tied one may stand under any of its names.
    """
    state = expected.state_dict(keep_vars=True)
    if unknown := sorted(stored.keys() - state.keys()):
        raise ValueError(f"{source} has weights that the model has no place for: {unknown[:8]}")
    filled = {id(state[name]) for name in stored}
    missing = [name for name, tensor in state.items() if id(tensor) not in filled]
    if missing := [name for name in missing if not name.startswith(fresh)]:
        lacks = f"{source} lacks {len(missing)} of the model's weights: {missing[:8]}"
        raise ValueError(lacks + remedy(missing))
    for name, entry in stored.items():
        if entry.shape != state[name].shape:
            shapes = f"{entry.shape}, but the config asks for {tuple(state[name].shape)}"
            raise ValueError(f"{name} in {source} has shape {shapes}")
        if state[name].is_floating_point() and not entry.dtype.startswith(("F", "BF")):
            raise ValueError(f"{name} in {source} holds {entry.dtype}, not floating-point numbers")


def fill(model: nn.Module, stored: Mapping[str, Stored], keep_dtypes: bool = False) -> None:
    """Where the file has different tensors for the names of one tied weight, it is untied."""
    state = model.state_dict(keep_vars=True)
    for names in tied_names(model):
        first = state[names[0]]
        made: list[Tensor] = []
        current = first
        for name in names:
            if name in stored:
                value = stored[name].read()
                value = value.to(
                    first.device, value.dtype if keep_dtypes else first.dtype, copy=True
                )
                if not made:
                    first.data = value
                    made.append(first)
                elif same := [x for x in made if x.dtype == value.dtype and x.equal(value)]:
                    current = same[0]
                else:
                    current = nn.Parameter(value, first.requires_grad)
                    made.append(current)
            elif len(made) > 1:
                warnings.warn(
                    f"the checkpoint does not say which of {[n for n in names if n in stored]} "
                    f"{name} was tied to, and they differ: it is tied to the last",
                    stacklevel=4,
                )
            if current is not first:
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, current)
