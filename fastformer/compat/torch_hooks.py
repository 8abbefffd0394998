"""Whether calling a module runs anything but its class's `forward`."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.modules import module as _global

from . import names
from .probes import first_missing

FSDP_HOOKS = ("torch.distributed.fsdp.",)


def hooks_obstacle() -> str | None:
    """Why every module has to be taken for hooked, if it has."""
    return first_missing(*names.OWN_HOOKS, *names.GLOBAL_HOOKS)


def has_own_forward(module: object) -> bool:
    """Whether a `forward` set on the instance computes something else than its class's."""
    if "forward" not in module.__dict__:
        return False
    forward = module.__dict__["forward"]
    if getattr(forward, "__self__", None) is not module:
        return True
    # Transformers gives an activation on a GPU a hub kernel of the same function, if it can.
    kernel = f"{getattr(module, 'kernel_layer_name', None)}.forward".lower()
    function, usual = forward.__func__, getattr(type(module), "forward", None)
    return function is not usual and function.__qualname__.lower() != kernel


def _is_idle(hook: object) -> bool:
    """Transformers leaves two hooks behind.

    One acts only inside its own models' `forward`, and the other, from gradient checkpointing, only
    where there are gradients.
    """
    name = getattr(hook, "__name__", "")
    return name == "output_capturing_hook" or (
        name == "make_inputs_require_grads" and not torch.is_grad_enabled()
    )


def has_hooks(module: object, excused: tuple[str, ...] = ()) -> bool:
    """Whether a call may run anything but `forward`, and hooks from the packages `excused`."""
    state = module.__dict__
    try:
        after, before = state["_forward_hooks"], state["_forward_pre_hooks"]
        if (
            state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or _global._global_forward_hooks
            or _global._global_forward_pre_hooks
            or _global._global_backward_hooks
            or _global._global_backward_pre_hooks
        ):
            return True
    except (AttributeError, KeyError):
        hooks_obstacle()
        return True
    if after or before:
        for hook in (*after.values(), *before.values()):
            if not (_is_idle(hook) or (getattr(hook, "__module__", "") or "").startswith(excused)):
                return True
    return "forward" in state and has_own_forward(module)


def is_watched(model: nn.Module) -> bool:
    """As `has_hooks`, but for the autocast that accelerate's `prepare` puts around `forward`."""
    state = vars(model)
    if "forward" not in state or "_original_forward" not in state or hooks_obstacle():
        return has_hooks(model)
    function = state["forward"].__func__ if hasattr(state["forward"], "__func__") else None
    while function is not None and function is not type(model).forward:
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        function = function.__wrapped__ if home.startswith(("accelerate.", "torch.amp")) else None
    return function is None or bool(state["_forward_hooks"] or state["_forward_pre_hooks"])


def tables_that_no_call_reads() -> set[str]:
    """Of the attributes that every module has, such as its hooks on `state_dict`."""
    own = vars(nn.Module())
    if not own.keys() >= {*names.OWN_HOOKS, "_modules"}:  # then there is no telling which they are
        return set()
    return own.keys() - {*names.OWN_HOOKS, "_modules"}


def global_hooks() -> list[Mapping[int, object]]:
    """The tables of the hooks that torch runs around every module.

    One that is gone needs no watching, since `has_hooks` then takes it for filled.
    """
    return [getattr(_global, name, {}) for name in names.GLOBAL_HOOKS]


def remove_load_hooks(module: nn.Module, owner: object) -> None:
    """Those that are methods of `owner`. Their handles would not survive a copy of the model."""
    # Looking through all of the module's tables saves knowing the private name of the right one.
    for table in [value for value in vars(module).values() if isinstance(value, dict)]:
        for key in [key for key, hook in table.items() if getattr(hook, "__self__", None) is owner]:
            del table[key]
