"""`freeze(keep_weights=False)`: packing a model's layers at once, and freeing their originals."""

import ctypes
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from .compat import MOVE_METHOD, can_intercept_moves, own_parameters
from .engine.context import Request
from .engine.copies import PackedCopies
from .engine.freed import FreedWeight, refuse
from .engine.frozen import packed_originals
from .engine.run import bind
from .engine.spec import Weight
from .engine.stack import Stack, stacks_of


def return_free_memory() -> None:
    """The GNU C library would otherwise keep much of what was just freed, for later use."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def refuse_if_freed(model: nn.Module, what: str) -> None:
    if any(isinstance(weight, FreedWeight) for weight in model.parameters()):
        refuse(what)


def _move(
    module: "weakref.ref[nn.Module]",
    freed: Tensor,
    move: Callable[[Tensor], Tensor],
    recurse: bool = True,
) -> nn.Module:
    """The move is tried on a freed weight first, so one that raises has changed nothing."""
    move(freed)
    alive = module()
    return getattr(type(alive), MOVE_METHOD)(alive, move, recurse)


def _refuse_loading(*_: object) -> None:
    refuse("loading weights into this model")


def _refuse_saving(*_: object) -> None:
    refuse("saving this model, or taking its state_dict,")


def _protect(module: nn.Module, freed: Tensor) -> None:
    """These would otherwise raise only halfway through, after they have changed the embeddings."""
    if can_intercept_moves():
        vars(module)[MOVE_METHOD] = partial(_move, weakref.ref(module), freed)
    module.register_load_state_dict_pre_hook(_refuse_loading)
    module.register_state_dict_pre_hook(_refuse_saving)


class _Packed(NamedTuple):
    copies: PackedCopies
    refs: list[Weight]  # of the originals, in the order in which the copies know them


def _pack(stack: Stack) -> _Packed:
    frozen, like = stack.state.frozen, next(stack.module.parameters()).new_empty(0)
    assert frozen is not None
    originals, refs = packed_originals(bind(stack, like, Request(), frozen)), stack.weight_refs()
    return _Packed(frozen.outlive_originals(), [cast(Weight, refs[i]) for i in originals.slots()])


def _replace(model: nn.Module, refs: set[tuple[nn.Module, str]]) -> None:
    """A weight stays if a module reads it unpacked, as an embedding does that shares it."""
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, weight in own_parameters(module).items():
            owners.setdefault(id(weight), []).append((module, name))
    for sharing in owners.values():
        if refs.issuperset(sharing):
            stand_in = FreedWeight.like(getattr(*sharing[0]))
            for module, name in sharing:
                setattr(module, name, stand_in)


def _leave_the_file(model: nn.Module) -> None:
    """A loaded model's weights are views of one mapped file, and any one keeps all in memory."""
    for x in (*model.parameters(), *model.buffers()):
        if type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.layout == torch.strided:
            storage = x.untyped_storage()
            is_borrowed = not storage.resizable() or storage.nbytes() > x.nbytes
            if is_borrowed and not storage.is_shared():
                with torch.inference_mode(x.is_inference()):
                    x.data = x.data.clone()


def free_originals(model: nn.Module, left: list[str]) -> None:
    """For a model that has just been frozen. `left` receives a sentence for a stack that stays."""
    packed = []
    for module, prepare in stacks_of(model).items():
        if isinstance(stack := prepare(), str):
            left.append(f"keep_weights=False has no effect on {type(module).__name__}: {stack}")
        else:
            packed.append(_pack(stack))
    _replace(model, {(ref.module, ref.name) for one in packed for ref in one.refs})
    _leave_the_file(model)
    for copies, refs in packed:
        copies.watch([ref.read() for ref in refs])
    for module in model.modules():
        freed = next((x for x in module.parameters() if isinstance(x, FreedWeight)), None)
        if freed is not None:
            _protect(module, freed)
    return_free_memory()
