"""The layers of a model of transformers, for any family."""

from collections.abc import Iterable
from functools import wraps

from torch import Tensor, nn

from ...compat import (
    FSDP_HOOKS,
    attention_obstacle,
    checkpoint_function,
    foreign_attention,
    has_hooks,
    hooks_obstacle,
    is_unpatched,
)
from ...compat import DynamicModule as Module
from ...engine import fusable
from ...engine.context import Context
from ...engine.run import run_layer
from ...engine.spec import Layer
from .family import DescribeLayer, family_of


def model_obstacle(model: Module) -> str | None:
    """Why the original `forward` has to run, for a cause that lies outside the model's guard."""
    if name := foreign_attention(model.config):
        return (
            attention_obstacle() or f"the attention function {name!r} is not one of transformers'"
        )
    if has_hooks(model) and (reason := hooks_obstacle()):
        return reason
    return None if is_unpatched(model._stock_model) else "its class's forward has been patched"


def describe_layers(
    modules: Iterable[Module], describe: DescribeLayer, module_name: str
) -> list[Layer] | str:
    """The layers' specs, or the reason why they cannot be described."""
    layers = []
    for index, layer in enumerate(modules):
        ours, sublayers = hasattr(type(layer), "_stock_layer"), None
        stock = getattr(type(layer), "_stock_layer", type(layer))
        hooked = has_hooks(layer, FSDP_HOOKS if ours else ())
        if not hooked and stock.__module__ == module_name and is_unpatched(stock):
            sublayers = describe(layer, module_name)
        if sublayers is None:
            return f"layer {index} is custom, changed or hooked, in itself or in a container"
        described = fusable.layer(*sublayers, checkpoint=checkpoint_function(layer))
        layers.append(fusable.hooked_layer(layer, described) if has_hooks(layer) else described)
    return layers


def layer_mixin(original: type[nn.Module]) -> type:
    """A layer that FSDP has sharded has to be called. This lets that call be fused too."""
    family = family_of(original)

    def describe(layer: Module) -> Layer:
        sublayers = family and family.describe_layer(layer, original.__module__)
        assert sublayers, "its stack has just described it"
        return fusable.layer(*sublayers)

    @wraps(original.forward)
    def forward(self: Module, hidden_states: Tensor, *args: Tensor, **kwargs: object) -> object:
        if args and isinstance(args[-1], Context):  # after the memory, if there is one
            return run_layer(self, describe, hidden_states, args[-1], *args[:-1])
        return original.forward(self, hidden_states, *args, **kwargs)

    return type("FusedLayer", (), {"forward": forward, "_stock_layer": original})
