"""Recognising PEFT's modules, without importing that package.

Each function mirrors the `forward` of the class that it recognises.
"""

from typing import TypeGuard

from torch import nn

from ..compat import DynamicModule, children, has_hooks, is_unpatched

_LORA = "peft.tuners.lora.layer"


def _is_exactly(module: object, home: str, name: str) -> bool:
    kind = type(module)
    return (kind.__module__, kind.__name__) == (home, name) and is_unpatched(kind)


def unwrapped(module: nn.Module) -> nn.Module:
    """What a wrapper from `modules_to_save` calls now. Any other module is its own."""
    if not _is_exactly(module, "peft.utils.other", "ModulesToSaveWrapper") or has_hooks(module):
        return module
    wrapper: DynamicModule = module  # type: ignore[assignment]
    copies, active = children(children(module)["modules_to_save"]), wrapper.active_adapters
    if wrapper.disable_adapters or not active or not all(name in copies for name in active):
        return children(module)["original_module"]
    return copies[active[0]]


def is_lora(module: object) -> TypeGuard[DynamicModule]:
    """On any kind of Linear."""
    return type(module).__module__.startswith("peft.tuners.lora.")


def active_adapters(layer: DynamicModule) -> list[str]:
    """Those whose updates a call adds. A merged one is in the base's weight already."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def lora_obstacle(layer: DynamicModule) -> str | None:
    """Why a LoRA layer has to be called, apart from anything about its children."""
    if not _is_exactly(layer, _LORA, "Linear"):
        return "its LoRA layer is custom, or its base is quantised"
    if has_hooks(layer):
        return "its LoRA layer has hooks, as it has when each row chooses its adapter"
    if layer.disable_adapters and layer.merged:
        return "its adapters are disabled while merged, so the call unmerges them"
    for name in active_adapters(layer):
        if name in layer.lora_variant:
            return f"its adapter is a {type(layer.lora_variant[name]).__name__}, and no plain LoRA"
        if not isinstance(layer.scaling[name], int | float):
            return "its adapter's scale is no plain number"
    if layer.fan_in_fan_out or not getattr(layer, "cast_input_dtype_enabled", True):
        return "its LoRA layer is transposed, or does not cast its input"
    return None
