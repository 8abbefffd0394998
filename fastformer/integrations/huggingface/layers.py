"""The layers of a model of transformers, for any family."""

from collections.abc import Iterable
from functools import cache, wraps
from typing import Any

from torch import Tensor

from ...compat import (
    FSDP_HOOKS,
    checkpoint_function,
    children,
    foreign_attention,
    has_hooks,
    is_unpatched,
)
from ...engine import fusable
from ...engine.context import Context
from ...engine.run import hooked_layer, run_layer
from ...engine.spec import Layer
from .family import family_of


def model_obstacle(model: Any) -> str | None:
    """Why the original `forward` has to run, whatever the layers are."""
    if name := foreign_attention(model.config):
        return f"the attention function {name!r} is not one of transformers'"
    return None if is_unpatched(model._stock_model) else "its class's forward has been patched"


def stack_of(model: Any, family: Any) -> Any:
    """The module that holds the layers of a base model, or of one stack of an encoder-decoder."""
    name = getattr(family, "stack", "")
    return children(model)[name] if name else model


def describe_layers(modules: Iterable[Any], family: Any, module_name: str) -> list[Layer] | str:
    """Or the reason why they cannot be."""
    layers = []
    for index, layer in enumerate(modules):
        ours, sublayers = hasattr(type(layer), "_stock_layer"), None
        stock = getattr(type(layer), "_stock_layer", type(layer))
        hooked = has_hooks(layer, FSDP_HOOKS if ours else ())
        if not hooked and stock.__module__ == module_name and is_unpatched(stock):
            sublayers = family.describe_layer(layer, module_name)
        if sublayers is None:
            return f"layer {index} is custom, changed or hooked, in itself or in a container"
        described = fusable.layer(*sublayers, checkpoint=checkpoint_function(layer))
        layers.append(hooked_layer(layer, described) if has_hooks(layer) else described)
    return layers


@cache
def layer_mixin(original: Any) -> type:
    """A layer that FSDP has sharded has to be called. This lets that call be fused too."""
    module_name, stock, family = original.__module__, original.forward, family_of(original)

    @wraps(stock)
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[-1], Context):  # after the memory, if there is one
            sublayers = family.describe_layer(self, module_name)
            return run_layer(fusable.layer(*sublayers), hidden_states, args[-1], *args[:-1])
        return original.forward(self, hidden_states, *args, **kwargs)

    return type("FusedLayer", (), {"forward": forward, "_stock_layer": original})
