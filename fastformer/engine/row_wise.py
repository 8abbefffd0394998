"""The short list of called code that is known to work row by row, and so may see packed tokens.

Anything else gets the padded tensors that stock gives it: it may mix positions, or count on the
batch being axis 0, as per-sample gradient clipping does.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..compat import FSDP_HOOKS, children, has_hooks, is_unpatched
from .adapters import unwrapped

_FUNCTIONS = (torch.tanh, torch.sigmoid, F.elu, F.leaky_relu, F.mish, F.softplus, F.hardswish)
_CLASSES = (
    nn.Linear, nn.Dropout, nn.Identity, nn.ModuleDict, nn.ParameterDict,
    nn.ReLU, nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.Hardswish,
)  # fmt: skip
_NAMES = {
    "peft.tuners.lora.layer": ("Linear",),
    "peft.tuners.lora.bnb": ("Linear4bit", "Linear8bitLt"),
    "bitsandbytes.nn.modules": ("Linear4bit", "Linear8bitLt"),
    "torch.ao.nn.quantized.dynamic.modules.linear": ("Linear",),
    "torch.ao.nn.quantized.modules.linear": ("LinearPackedParams",),
    "transformers.activations": (
        "GELUActivation", "GELUTanh", "NewGELUActivation", "FastGELUActivation",
        "QuickGELUActivation", "SiLUActivation", "MishActivation", "ReLUSquaredActivation",
    ),
}  # fmt: skip
# The homes of hooks that only prepare a weight.
_WEIGHT_HOOKS = ("torch.nn.utils.", *FSDP_HOOKS)


def works_row_by_row(part: Any) -> bool:
    if not isinstance(part, nn.Module):
        return part in _FUNCTIONS
    part = unwrapped(part)
    kind: Any = type(part)
    known = (
        kind.__name__ in _NAMES.get(kind.__module__, ())
        or kind in _CLASSES
        or (isinstance(part, nn.Linear) and kind.forward is nn.Linear.forward)
        or (type(part) is nn.RMSNorm and len(part.normalized_shape) == 1)
    )
    if not known or not is_unpatched(kind) or has_hooks(part, _WEIGHT_HOOKS):
        return False
    if getattr(part, "lora_variant", None):  # such as one that starts at a position
        return False
    # A parametrisation sees weights, and never an activation.
    inside = [child for name, child in children(part).items() if name != "parametrizations"]
    return all(child is None or works_row_by_row(child) for child in inside)
