"""How a model of transformers attends, masks, checkpoints and buckets its distances."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Protocol

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import names
from .compiler import constant_when_compiled
from .patches import is_unpatched
from .probes import first_missing, step_aside
from .torch_modules import DynamicModule

_UNKNOWN = "unknown"
# The other encoders make their masks inside `forward`, so for them the method is not gone.
_WITH_MASK_METHOD = {
    "BertModel",
    "CamembertModel",
    "ElectraModel",
    "RobertaModel",
    "XLMRobertaModel",
}


class _Config(Protocol):
    _attn_implementation: str | None


def _attention_name(config: _Config) -> str | None:
    try:
        return config._attn_implementation
    except AttributeError:
        step_aside("_attn_implementation")
        return _UNKNOWN


def foreign_attention(config: _Config) -> str | None:
    """The name of the attention function that a model of transformers uses, unless it is theirs."""
    name = _attention_name(config)
    return name if name == _UNKNOWN else _foreign_attention(name)


@constant_when_compiled
def _foreign_attention(name: str | None) -> str | None:
    try:  # a new `AttentionInterface` would not show what was assigned to this one
        functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    except AttributeError:
        step_aside("ALL_ATTENTION_FUNCTIONS")
        return _UNKNOWN
    if name not in functions:  # then it is the model's own eager function
        return None
    home = getattr(functions[name], "__globals__", {}).get("__name__", "")
    return None if home.startswith("transformers.") else name


def attention_obstacle() -> str | None:
    """Why every attention function has to be taken for foreign, if it has."""
    return first_missing("_attn_implementation", "ALL_ATTENTION_FUNCTIONS")


def uses_eager_attention(config: _Config) -> bool:
    return _attention_name(config) in (None, "eager")


def uses_flash_attention(config: _Config) -> bool:
    return "flash" in (_attention_name(config) or "")


def parts_packed_sequences(base_class: type) -> bool:
    """Whether the model keeps apart what `position_ids` mark as sequences, if it has no mask."""
    method = getattr(base_class, names.MASK_METHOD, None)
    return method is not None and "position_ids" in inspect.signature(method).parameters


@constant_when_compiled
def masks_obstacle(stock_class: type) -> str | None:
    """Why we cannot tell how a model of this class makes its masks, if we cannot."""
    if stock_class.__name__ in _WITH_MASK_METHOD and not hasattr(stock_class, names.MASK_METHOD):
        return step_aside(names.MASK_METHOD)
    return None


def changes_masks(model: nn.Module, stock_class: type) -> bool:
    name = names.MASK_METHOD
    if (stock := getattr(stock_class, name, None)) is None:
        return masks_obstacle(stock_class) is not None
    replaced = name in vars(model) or getattr(type(model), name) is not stock
    return replaced or not is_unpatched(stock_class, name)


def checkpoint_function(layer: DynamicModule) -> Callable[..., Tensor] | None:
    """What a layer of transformers checkpoints its calls with, if it does."""
    if not (getattr(layer, "gradient_checkpointing", False) and layer.training):
        return None
    try:
        return layer._gradient_checkpointing_func
    except AttributeError:
        step_aside("_gradient_checkpointing_func")
        return partial(checkpoint, use_reentrant=False)


def _buckets(module: nn.Module, user: str, function: str) -> Callable[..., Tensor] | None:
    """The function from distances to buckets, unless the bias may come about in another way."""
    kind, own = type(module), vars(module)
    for name in (user, function):
        if name in own or not is_unpatched(kind, name):
            return None
    return getattr(kind, function)


def t5_buckets(attention: nn.Module) -> Callable[..., Tensor] | str | None:
    """A string says that the function is gone."""
    if not hasattr(type(attention), "_relative_position_bucket"):
        return step_aside("_relative_position_bucket")
    return _buckets(attention, "compute_bias", "_relative_position_bucket")


def mpnet_buckets(encoder: nn.Module) -> Callable[..., Tensor] | None:
    return _buckets(encoder, "compute_position_bias", "relative_position_bucket")


def t5_shift(head: DynamicModule, labels: Tensor) -> Tensor:
    """By the stock class's public method, since its `forward` would not call a subclass's."""
    stock = getattr(head, "_stock_head", None) or head.__class__
    return stock.prepare_decoder_input_ids_from_labels(head, labels)  # type: ignore[union-attr]


def float32_modules(model: nn.Module) -> list[str]:
    """The names of those that transformers never loads in float16, such as T5's `wo`."""
    modules = [*model.modules()]
    theirs = any(type(one).__module__.startswith("transformers.") for one in modules)
    if theirs and first_missing("_keep_in_fp32_modules"):
        return []
    return [name for one in modules for name in vars(one).get("_keep_in_fp32_modules") or ()]
