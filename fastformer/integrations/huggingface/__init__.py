"""Models of transformers on the engine, without importing that package.

A base model's `forward` is replaced. Its embeddings, its pooler and its task head are called as
before, and a call that is not covered goes to the original.
"""

import sys
from typing import Any

from torch import nn

from ...compat import has_own_forward
from ..subclassing import subclass
from . import (  # noqa: F401  (they register)
    bart,
    bert,
    dinov2,
    distilbert,
    encoder,
    heads,
    m2m_100,
    marian,
    modernbert,
    mpnet,
    seq2seq_heads,
    seq2seq_stacks,
    t5,
    vit,
    whisper,
)
from .family import Family, covered, family_of, fused_classes
from .layers import layer_mixin, stack_of

__all__ = ["convert_base", "convert_head", "fallback_reason", "is_transformers_model"]


def is_transformers_model(module: nn.Module) -> bool:
    utilities = sys.modules.get("transformers.modeling_utils")
    return utilities is not None and isinstance(module, utilities.PreTrainedModel)


def _config_refusal(config: Any, family: Family) -> str | None:
    for name in ("is_decoder", "add_cross_attention"):
        if getattr(config, name, False):
            return f"its config has {name}=True"
    positions = getattr(config, "position_embedding_type", None) or "absolute"
    if positions != "absolute" and family.angles is None:
        return f"its config has position_embedding_type={positions!r}"
    return None


def convert_base(model: Any, skip_padding: bool | str) -> str | None:
    """Convert a base model, or one stack of an encoder-decoder. Returns why not, if it cannot."""
    stock: Any
    for stock in reversed(type(model).__mro__):
        if (family := family_of(stock)) and stock.__name__ in fused_classes(family):
            break
    else:
        return f"it is not of a covered type: {', '.join(covered())}"
    converted, encodes = hasattr(model, "_skip_padding"), isinstance(family, Family)
    if type(model).forward is not stock.forward and not converted:
        return "it has its own forward"
    if encodes and (reason := _config_refusal(model.config, family)):
        return reason
    if not converted:
        mixin = encoder.base_mixin if encodes else seq2seq_stacks.stack_mixin
        model.__class__ = subclass(type(model), mixin, stock)
        for layer in getattr(stack_of(model, family), family.layers):
            if type(layer).__module__ == stock.__module__:
                layer.__class__ = subclass(type(layer), layer_mixin, type(layer))
    if skip_padding:
        model._skip_padding = True
    if skip_padding == "always":
        model._always_skips, model._padding_is_read = True, False
    return None


def convert_head(model: Any, ignores_padding: bool, fused_loss: bool) -> str | None:
    """Returns what is left alone, if anything is."""
    reason = heads.convert_head(model, ignores_padding, fused_loss)
    return seq2seq_heads.convert_head(model, ignores_padding, fused_loss) or reason


def fallback_reason(model: Any) -> str | None:
    """Why a base model runs its original `forward` on any input, if it does."""
    stock = getattr(model, "_stock_model", None)
    if stock is None:
        return "accelerate() does not cover it, or was not called on it"
    if has_own_forward(model):
        return "its forward has been replaced"
    if isinstance(family := family_of(stock), Family):
        spec = encoder.describe(model, family, stock.__module__)
    else:
        spec = seq2seq_stacks.describe(model)
    return spec if isinstance(spec, str) else None
