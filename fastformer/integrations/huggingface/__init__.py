"""Models of transformers on the engine, without importing that package.

A base model's `forward` is replaced. Its embeddings, its pooler and its task head are called as
before, and a call that is not covered goes to the original.
"""

import sys
from typing import TypeGuard

from torch import nn

from ...compat import DynamicModule as Module
from ...compat import children, has_own_forward
from ...engine.state import set_options
from ..subclassing import subclass
from . import encoder, families, seq2seq_stacks  # noqa: F401 (the families register)
from .family import SEQ2SEQ, Family, covered, family_of_base, is_stack_class
from .heads import convert_head, has_fused_loss, set_loss_options
from .layers import layer_mixin

__all__ = [
    "convert_base",
    "convert_head",
    "fallback_reason",
    "has_fused_loss",
    "is_base_model",
    "set_loss_options",
]


def is_transformers_model(module: nn.Module) -> TypeGuard[Module]:
    utilities = sys.modules.get("transformers.modeling_utils")
    return utilities is not None and isinstance(module, utilities.PreTrainedModel)


def is_base_model(module: nn.Module) -> TypeGuard[Module]:
    return is_transformers_model(module) and module.base_model is module


def _config_refusal(model: Module, family: Family) -> str | None:
    for name in () if family.is_decoder else ("is_decoder", "add_cross_attention"):
        if getattr(model.config, name, False):
            return f"its config has {name}=True"
    positions = getattr(model.config, "position_embedding_type", None) or "absolute"
    if positions != "absolute" and family.rotary is None:
        return f"its config has position_embedding_type={positions!r}"
    return None


def convert_base(model: Module, skip_padding: bool | str) -> str | None:
    """Convert a base model, or one stack of an encoder-decoder. Returns why not, if it cannot."""
    stock = next(filter(is_stack_class, reversed(type(model).__mro__)), None)
    if stock is None or not issubclass(stock, nn.Module):
        return f"it is not of a covered type: {', '.join(covered())}"
    family = SEQ2SEQ.get(stock.__module__) or family_of_base(stock)
    if isinstance(family, Family) and (reason := _config_refusal(model, family)):
        return reason
    if not hasattr(type(model), "_stock_model"):
        if type(model).forward is not stock.forward:
            return "it has its own forward"
        if isinstance(family, Family):
            mixin, layers = (
                encoder.base_mixin,
                family.layers_of(encoder.layers_owner(model, family)),
            )
        else:
            mixin, layers = seq2seq_stacks.stack_mixin, children(model)[family.layers]
        model.__class__ = subclass(type(model), mixin, stock)
        for layer in dict.fromkeys(layers):  # one may run several times
            if type(layer).__module__ == stock.__module__:
                layer.__class__ = subclass(type(layer), layer_mixin, type(layer))
    if skip_padding:
        set_options(model, skip_padding=True)
    if skip_padding == "always":
        set_options(model, always_skips=True, padding_is_read=False)
    return None


def fallback_reason(model: Module) -> str | None:
    """Why a base model runs its original `forward` on any input, if it does."""
    if not hasattr(type(model), "_stock_model"):
        return "accelerate() does not cover it, or was not called on it"
    if has_own_forward(model):
        return "its forward has been replaced"
    stack = (encoder if encoder.is_fused_encoder(model) else seq2seq_stacks).stack_of(model)
    return stack if isinstance(stack, str) else None
