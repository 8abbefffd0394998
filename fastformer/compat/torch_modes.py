"""What is watching or transforming torch's ops. Whatever cannot be seen is taken to be active."""

import torch
from torch import Tensor, nn

from .probes import first_missing, step_aside


def is_tracer_tensor(tensor: Tensor) -> bool:
    """A fake or functional tensor, which stands for an ordinary one."""
    return type(tensor).__module__.split(".")[:2] == ["torch", "_subclasses"]


def values_obstacle(tensor: Tensor) -> str | None:
    """Why it may have no values. Once the tracers' own classes have moved, any subclass may not."""
    if tensor.is_meta or is_tracer_tensor(tensor):
        return "the tensors have no values"
    return None if type(tensor) in (Tensor, nn.Parameter) else first_missing("_subclasses")


def in_dispatch_mode() -> bool:
    try:
        return torch._C._len_torch_dispatch_stack() > 0
    except AttributeError:
        step_aside("_len_torch_dispatch_stack")
        return True


def dispatch_mode_obstacle() -> str | None:
    """Why `in_dispatch_mode` is always true, if it is."""
    return first_missing("_len_torch_dispatch_stack")


def in_func_transform() -> bool:
    try:
        return torch._C._are_functorch_transforms_active()
    except AttributeError:
        step_aside("_are_functorch_transforms_active")
        return True


def in_forward_mode() -> bool:
    try:
        return torch.autograd.forward_ad._current_level >= 0
    except AttributeError:
        step_aside("_current_level")
        return True


def unseen_transforms() -> str | None:
    """Why `in_func_transform` or `in_forward_mode` is always true, if one is."""
    return first_missing("_are_functorch_transforms_active", "_current_level")


def may_be_recomputed() -> bool:
    """As in either kind of activation checkpointing, the first time or the second.

    The reentrant kind runs inside an autograd Function, which alone turns forward mode off, and
    then inside the backward pass. The other kind hooks the saved tensors, as `save_on_cpu` does.
    """
    try:
        in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        return in_function or hooked or torch._C._current_graph_task_id() != -1
    except AttributeError:
        unseen_recomputation()
        return True


def unseen_recomputation() -> str | None:
    """Why `may_be_recomputed` is always true, if it is."""
    return first_missing(
        "_is_fwd_grad_enabled", "_top_saved_tensors_default_hooks", "_current_graph_task_id"
    )
