"""Models of transformers on the engine, without importing that package.

A base model's `forward` is replaced. Its embeddings, its pooler and its task head are called as
before, and a call that is not covered goes to the original.
"""

import sys
from typing import Any, cast

from torch import nn

from ..._compat import has_own_forward
from ..subclassing import subclass
from . import bert, distilbert  # noqa: F401  (each registers its families)
from .encoder import base_mixin, describe, layer_mixin
from .family import Family, covered, family_of
from .heads import convert_head

__all__ = ["convert_base", "convert_head", "fallback_reason", "is_transformers_model"]


def is_transformers_model(module: nn.Module) -> bool:
    utilities = sys.modules.get("transformers.modeling_utils")
    return utilities is not None and isinstance(module, utilities.PreTrainedModel)


def _refusal(model: Any, stock: Any) -> str | None:
    if type(model).forward is not stock.forward and not hasattr(model, "_skip_padding"):
        return "it has its own forward"
    for name in ("is_decoder", "add_cross_attention"):
        if getattr(model.config, name, False):
            return f"its config has {name}=True"
    positions = getattr(model.config, "position_embedding_type", None) or "absolute"
    if positions != "absolute":
        return f"its config has position_embedding_type={positions!r}"
    return None


def convert_base(model: Any, skip_padding: bool) -> str | None:
    """Convert a base model. Returns why not, if it cannot be."""
    for stock in reversed(type(model).__mro__):
        if (family := family_of(stock)) and stock.__name__ == family.base_model:
            break
    else:
        return f"it is not a BERT or its like: {', '.join(covered())}"
    if reason := _refusal(model, stock):
        return reason
    if not hasattr(model, "_skip_padding"):
        model.__class__ = subclass(type(model), base_mixin, stock)
        for layer in getattr(getattr(model, family.stack), family.layers):
            if type(layer).__module__ == stock.__module__:
                layer.__class__ = subclass(type(layer), layer_mixin, type(layer))
    if skip_padding:
        model._skip_padding = True
    return None


def fallback_reason(model: Any) -> str | None:
    """Why a base model runs its original `forward` on any input, if it does."""
    stock = getattr(model, "_stock_model", None)
    if stock is None:
        return "accelerate() does not cover it, or was not called on it"
    if has_own_forward(model):
        return "its forward has been replaced"
    spec = describe(model, cast(Family, family_of(stock)), stock.__module__)
    return spec if isinstance(spec, str) else None
