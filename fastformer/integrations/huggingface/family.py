"""What the engine has to know about a family of transformers' models, and the registry of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...compat import has_hooks, is_unpatched, weight_and_bias
from ...engine import fusable
from ...engine.spec import Called, PositionBias, Sublayer

_ACTIVATIONS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "SiLUActivation": "silu",
}


TEXT_INPUTS = frozenset(
    {"input_ids", "token_type_ids", "position_ids", "inputs_embeds", "attention_mask"}
)


class WordHead(NamedTuple):
    """How a head scores the vocabulary."""

    transform: Callable[[Any, Tensor], Tensor]  # takes the head and rows of the base's output
    output_layer: str  # its path from the head


class Family(NamedTuple):
    """A family of encoders."""

    base_model: str  # the class's name
    stack: str  # the base model's child that holds the layers, or "" for the model itself
    layers: str  # the stack's child that lists them
    # Takes a layer and its class's module. None if something in it is not as stock has it.
    describe_layer: Callable[[Any, str], tuple[Sublayer, ...] | None]
    embed: Callable[[Any, dict[str, Any]], Any]  # calls the embeddings as stock does
    output: str  # the name of the base model's output class
    # The heads that read position 0 alone, each with any child that is handed all positions.
    first_token_heads: dict[str, str | None]
    word_head: WordHead | None = None
    inputs: frozenset[str] = TEXT_INPUTS
    final_norm: str | None = None  # the base model's child that follows the layers
    normed_last_state: bool = True  # whether `hidden_states` ends after that norm
    pools_first: bool = False  # whether `pooler_output` is position 0 as it is
    # Takes a stack. A string is the reason why its bias cannot be described.
    position_bias: Callable[[Any], PositionBias | str | None] = lambda stack: None
    # Takes the model, the embeddings and any position_ids. Gives (batch or 1, length, kinds, dim).
    angles: Callable[[Any, Tensor, Any], Tensor] | None = None
    obstacle: Callable[[Any], str | None] = lambda model: None  # to fusing the model at all
    # Which positions a first-token head is set to read after all: "first", "real" or "all".
    pooling: Callable[[Any], str] = lambda head: "first"
    passes_kwargs: bool = True  # whether the heads hand unknown arguments to the base model
    uses_loss_function: bool = False  # or else the heads take a plain mean of cross entropy


class Seq2Seq(NamedTuple):
    """A family of encoder-decoders. Each of its two stacks is a model of transformers itself."""

    stacks: tuple[str, ...]  # the classes' names
    head: str  # the name of the class that generates
    describe_layer: Callable[[Any, str], tuple[Sublayer, ...] | None]
    # Takes a stack, its ids or features, and its inputs_embeds. Gives the first layer's input.
    embed: Callable[[Any, Any, Any], Tensor]
    # Takes a decoder, (rows, 1) ids and their (1,) position. Gives the (rows, 1, width) input.
    embed_step: Callable[[Any, Tensor, Tensor], Tensor]
    positions: Callable[[Any], float]  # how many of them `embed_step` knows
    shift: Callable[[Any, Tensor], Tensor]  # the head's way from labels to the decoder's ids
    before_output: Callable[[Any, Tensor], Tensor] = lambda head, x: x  # on the decoder's output
    logits_bias: Callable[[Any], Tensor | None] = lambda head: None  # after the output layer
    body: str | None = None  # for a head without a base model, the class that would be it
    output_layer: str = "lm_head"
    layers: str = "layers"
    final_norm: Callable[[Any], Any] = lambda stack: None  # described, if there is one
    final_dropout: str | None = None
    # Takes a stack. A string is the reason why its bias cannot be described.
    position_bias: Callable[[Any], PositionBias | str | None] = lambda stack: None
    masks_source: bool = True  # or else the decoder and the encoder attend to all of it


_FAMILIES: dict[str, Any] = {}


def register(model_type: str, family: Family | Seq2Seq) -> None:
    name = model_type.replace("-", "_")
    _FAMILIES[f"transformers.models.{name}.modeling_{name}"] = family


def covered() -> list[str]:
    return sorted(name.rpartition(".modeling_")[2] for name in _FAMILIES)


def fused_classes(family: Family | Seq2Seq) -> tuple[str, ...]:
    """The names of those whose `forward` runs a stack."""
    return (family.base_model,) if isinstance(family, Family) else family.stacks


def family_of(cls: type) -> Any:
    """Of any class in a family's own module."""
    return _FAMILIES.get(cls.__module__)


def are_stock(module_name: str, *modules: Any) -> bool:
    """Whether they are still the classes of that Python module, and nothing watches them."""
    for module in modules:
        kind = type(module)
        if kind.__module__ != module_name or has_hooks(module) or not is_unpatched(kind):
            return False
    return True


def activation(function: Any) -> str | Called:
    name = _ACTIVATIONS.get(type(function).__name__)
    if name is not None and are_stock("transformers.activations", function):
        return name
    return fusable.activation(function)


def count_heads(query: Any, head_dim: int, usual_width: int) -> int:
    """As transformers does, from the projection's width, which pruning may have changed."""
    if type(query) is nn.Linear:
        return weight_and_bias(query)[0].shape[0] // head_dim
    return getattr(query, "out_features", usual_width) // head_dim
