"""Telling fastformer about an encoder that has code of its own."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

__all__ = ["Attention", "FeedForward", "register"]

FAMILY_ATTRIBUTE = "_fastformer_family"
_Dropout = nn.Module | float  # a module, or a rate that applies in training mode


@dataclass(frozen=True, kw_only=True)
class _Sublayer:
    """`norm(x + dropout(f(x)))`, or with `norm_first`, `x + dropout(f(norm(x)))`."""

    norm: nn.Module
    norm_first: bool = False
    dropout: _Dropout = 0.0


@dataclass(frozen=True, kw_only=True)
class Attention(_Sublayer):
    """A layer's self-attention, with its norm and its residual connection."""

    qkv: nn.Module | Sequence[nn.Module]  # three Linears, or one whose thirds are Q, K and V
    out: nn.Module
    heads: int  # of the queries. A narrower K and V mean grouped-query attention.
    attention_dropout: _Dropout = 0.0
    scale: float | None = None  # of the scores; by default, head_dim ** -0.5
    window: int | None = None  # how far from its query a key may lie
    rotary: bool = False  # whether RoPE is applied, from the tables that `run_layers` is given


@dataclass(frozen=True, kw_only=True)
class FeedForward(_Sublayer):
    """`down(activation(up(x)) * multiplier(x))`, with its norm and its residual connection."""

    up: nn.Module
    activation: Callable[[Tensor], Tensor]
    down: nn.Module
    multiplier: nn.Module | None = None
    activation_dropout: _Dropout = 0.0


class Registration(NamedTuple):
    """What `register` was given."""

    model_class: type[nn.Module]
    layers: str
    describe: Callable[[Any], Sequence[Attention | FeedForward]]
    forward: Callable[..., object]
    covered: frozenset[str]  # the arguments that `forward` takes
    # For the model's class and the layers' classes, the `forward` that the description is true of.
    original_forwards: dict[type, object]


def register(
    model_class: type[nn.Module],
    *,
    layers: str,
    layer_classes: Sequence[type[nn.Module]],
    describe: Callable[[Any], Sequence[Attention | FeedForward]],
    forward: Callable[..., object],
) -> None:
    """Let `accelerate` and `freeze` convert the models of a class. Check the result by `compare`.

    Args:
        model_class: The module whose `forward` loops over the layers.
        layers: The path from that module to the list of its layers, such as "encoder.layer".
        layer_classes: The class of a layer, and of each module in it whose `forward` the
            description replaces. A layer that holds anything unforeseen is not fused.
        describe: Takes a layer, and returns its `Attention` and `FeedForward` in order.
        forward: Replaces the model's `forward`. It takes the model, `run_layers`, and by name the
            arguments that it covers. A call with any other argument runs the original.
            `run_layers(x, attention_mask=None, *, causal=False, rotary=None)` stands for the loop.

    Example:
        >>> class Mixer(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         parts = [torch.nn.Linear(8, 32), torch.nn.Linear(32, 8), torch.nn.LayerNorm(8)]
        ...         self.blocks = torch.nn.ModuleList([torch.nn.ModuleList(parts)])
        ...     def forward(self, x):
        ...         for up, down, norm in self.blocks:
        ...             x = norm(x + down(torch.relu(up(x))))
        ...         return x
        >>> def describe(block):
        ...     up, down, norm = block
        ...     mix = fastformer.families.FeedForward
        ...     return [mix(up=up, activation=torch.relu, down=down, norm=norm)]
        >>> fastformer.families.register(
        ...     Mixer, layers="blocks", layer_classes=[], describe=describe,
        ...     forward=lambda model, run_layers, x: run_layers(x),
        ... )
        >>> fastformer.compare(Mixer().eval(), torch.randn(2, 5, 8)).largest_difference < 1e-5
        True
    """
    classes = (model_class, *layer_classes)
    for kind in classes:
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise TypeError(f"expected a subclass of torch.nn.Module, got {kind!r:.80}")
    if hasattr(model_class, "_stacks"):
        raise ValueError("register takes the stock class, and not the one of a converted model")
    parameters = [*inspect.signature(forward).parameters.values()]
    if len(parameters) < 3 or any(one.kind is one.VAR_KEYWORD for one in parameters):
        raise TypeError("forward must take the model, run_layers, and each argument by its name")
    covered = frozenset(one.name for one in parameters[2:])
    original_forwards: dict[type, object] = {kind: kind.forward for kind in classes}
    # A model's guard watches its class, so the next call notices a second registration.
    registration = Registration(model_class, layers, describe, forward, covered, original_forwards)
    setattr(model_class, FAMILY_ATTRIBUTE, registration)
