"""When a child module may be computed from its attributes instead of being called.

Fusing means not calling children. That is invisible only while nothing has been attached to them,
so every sublayer asks here first, on every call.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from ..ops.layer_norm import Norm
from ..ops.routing import is_ordinary


def undecorated(module: nn.Module, ignore: int = 0) -> bool:
    """Whether it has no `forward` of its own and no hooks, beyond `ignore` forward hooks."""
    return not (
        len(module._forward_hooks) > ignore
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def plain(module: object, *classes: type[nn.Module]) -> bool:
    """Whether calling `module` would run the `forward` of one of `classes` and nothing else."""
    if not isinstance(module, nn.Module) or type(module).__call__ is not nn.Module.__call__:
        return False
    forward = type(module).forward
    for cls in classes:
        if forward is cls.forward:
            return undecorated(module)
    return False


def linear_parameters(module: Any) -> tuple[Tensor, Tensor | None] | None:
    if not plain(module, nn.Linear):
        return None
    weight = module.weight
    return (weight, module.bias) if is_ordinary(weight) else None


def norm_parameters(module: Any) -> Norm | None:
    from .normalization import LayerNorm

    if not plain(module, LayerNorm, nn.LayerNorm) or len(module.normalized_shape) != 1:
        return None
    return Norm(module.weight, module.bias, module.eps)


def dropout_rate(module: Any) -> float | None:
    if module is None:
        return 0.0
    if plain(module, nn.Dropout):
        return module.p if module.training else 0.0
    return 0.0 if plain(module, nn.Identity) else None


def activation_name(activation: Any) -> str | None:
    """The fused op's name for a function or module, if it has one."""
    if activation is F.relu or activation is torch.relu or plain(activation, nn.ReLU):
        return "relu"
    if activation is F.gelu:
        return "gelu"
    if activation is F.silu or plain(activation, nn.SiLU):
        return "silu"
    if plain(activation, nn.GELU):
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    if isinstance(activation, partial) and activation.func is F.gelu:
        return "gelu_tanh" if activation.keywords.get("approximate") == "tanh" else "gelu"
    return None


def unobserved(module: nn.Module) -> bool:
    """`undecorated`, but for the hooks that transformers leaves behind, which are idle here."""
    hooks = module._forward_hooks
    idle = hooks and sum(
        getattr(h, "__name__", "") == "output_capturing_hook" for h in hooks.values()
    )
    return undecorated(module, idle or 0)


def replayable(*modules: object) -> bool:
    """Whether a CUDA graph may stand in for calling them.

    A hook would fire only at the capture, and code of the user's may read the device.
    """
    return all(
        isinstance(root, nn.Module)
        and all(
            undecorated(module)
            and type(module).__module__.startswith(("torch.nn.", "fastformer."))
            and activation_name(getattr(module, "activation", F.relu)) is not None
            for module in root.modules()
        )
        for root in modules
    )
