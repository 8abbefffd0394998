"""What is watching or transforming torch's ops. Whatever cannot be seen is taken to be active."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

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


def parametrization_obstacle() -> str | None:
    """Why no graph may hold a parametrised weight just now, if none may."""
    try:
        if parametrize._cache_enabled:
            return "parametrize.cached() keeps weights that would be freed before the graph"
    except AttributeError:
        return step_aside("_cache_enabled")
    return None


def _packing_hook() -> object:
    """What takes the tensors that are saved for backward, if anything does."""
    try:
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    except AttributeError:
        unseen_recomputation()
        return object()
    return None if hooks is None else hooks[0]


def _is_a_checkpoints(hook: object) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


def in_checkpoint() -> bool:
    """In the first run or the second of the kind with `use_reentrant=False`."""
    return _is_a_checkpoints(_packing_hook())


def offloads_activations() -> bool:
    """Whether anything but a checkpoint takes the saved tensors, as `save_on_cpu` does."""
    hook = _packing_hook()
    return hook is not None and not _is_a_checkpoints(hook)


def recomputation_scope() -> object:
    """A value that changes where either run of either kind of checkpoint begins.

    The reentrant kind runs inside an autograd Function, which turns forward mode off, and then
    inside the backward pass. The other kind hooks the saved tensors.
    """
    try:
        in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        return in_function, _packing_hook(), torch._C._current_graph_task_id()
    except AttributeError:
        unseen_recomputation()
        return object()


def backward_pass_id() -> int:
    """Each call of `backward` has its own. `graph_obstacle` probes for it."""
    return torch._C._current_graph_task_id()


def unseen_recomputation() -> str | None:
    """Why checkpoints cannot be told from other code, if they cannot."""
    return first_missing(
        "_is_fwd_grad_enabled", "_top_saved_tensors_default_hooks", "_current_graph_task_id"
    )
