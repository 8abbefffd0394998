"""Whole models that were pickled before `StackState`, and so carry loose attributes instead."""

from torch import nn

from ..compat import remove_load_hooks
from .state import freeze_stack, own_state, set_options

_OPTIONS = ("skip_padding", "always_skips", "padding_is_read", "first_is_read")


def upgrade(stack: nn.Module, layers_owner: nn.Module | None = None) -> None:
    """For `__setstate__`. The graphs and the frozen weights were kept on `layers_owner`."""
    own, holder = vars(stack), stack if layers_owner is None else layers_owner
    if options := {name: own.pop(f"_{name}") for name in _OPTIONS if f"_{name}" in own}:
        set_options(stack, **options)
    for name in ("_labels", "_only_first"):  # these held nothing between calls
        own.pop(name, None)
    if (graphs := vars(holder).pop("_graphs", None)) is not None:
        own_state(stack).graphs = graphs
    if (frozen := vars(holder).pop("_frozen", None)) is not None:
        remove_load_hooks(holder, frozen)
        freeze_stack(stack, frozen.dtype)
