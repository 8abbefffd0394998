"""What the engine has to know about a family of transformers' models, and the registry of them."""

from collections.abc import Callable, Iterable
from inspect import isfunction
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...compat import DynamicModule as Module
from ...compat import children, constant_when_compiled, has_hooks, is_unpatched
from ...engine import fusable
from ...engine.adapters import unwrapped
from ...engine.row_wise import works_row_by_row
from ...engine.spec import Attention, Called, Norm, PositionBias, Sublayer, Weight
from .reads import IGNORE

Arguments = dict[str, Any]  # of a call of `forward`, by name
# Takes a layer, and the name of its class's Python module. None if a part is not as stock has it.
DescribeLayer = Callable[[Module, str], tuple[Sublayer, ...] | None]
# Takes the module that holds the layers. A string is the reason why the bias cannot be described.
DescribeBias = Callable[[Module], PositionBias | str | None]

_ACTIVATIONS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "SiLUActivation": "silu",
}
TEXT_INPUTS = frozenset(
    {"input_ids", "token_type_ids", "position_ids", "inputs_embeds", "attention_mask"}
)


class LanguageHead(NamedTuple):
    """How a masked-LM head gets from hidden states to logits."""

    transform: Callable[[Module, Tensor], Tensor]  # takes the head and rows of the base's output
    output_layer: str  # its path from the head


class Family(NamedTuple):
    """A family of encoders, or of decoders that are run as encoders are, without a cache."""

    base_model: str  # the class's name
    stack: str  # the base model's child that holds the layers, or "" for the model itself
    layers: str  # the stack's child that lists them
    describe_layer: DescribeLayer
    embed: Callable[[Module, Arguments], Tensor]  # calls the embeddings as stock does
    output: str  # the name of the base model's output class
    # The heads that read position 0 alone, each with any child that is handed all positions.
    first_token_heads: dict[str, str | None]
    # Other heads that read no padding but position 0. A head that is not known gets all of it.
    masking_heads: tuple[str, ...] = ()
    language_head: LanguageHead | None = None
    inputs: frozenset[str] = TEXT_INPUTS
    final_norm: str | None = None  # the base model's child that follows the layers
    describe_norm: Callable[[Module, str], Norm | Called] = lambda module, home: fusable.norm(
        module
    )
    normed_last_state: bool = True  # whether `hidden_states` ends after that norm
    # For a model with no `pooler`. Takes it, its output and the call, and gives `pooler_output`.
    pool_output: Callable[[Module, Tensor, Arguments], Tensor | None] | None = None
    # Takes the model and its ids. Gives the position that `pool_output` reads of each sequence.
    pooled_position: Callable[[Module, Tensor], Tensor] | None = None
    is_causal: Callable[[Module], bool] = lambda model: False
    is_decoder: bool = False  # whether it can return a cache, and has the heads of a decoder
    position_bias: DescribeBias = lambda stack: None
    # Takes the model, the embeddings and any position_ids. Gives (batch or 1, length, tables, dim).
    rotary: Callable[[Module, Tensor, Tensor | None], Tensor] | None = None
    # Takes the stack. Gives any embeddings of relative positions, and `Layout.buckets` for them.
    relative_positions: Callable[[Module], tuple[Tensor, Tensor] | None] = lambda stack: None
    # Takes the stack. Gives the first layer's `Layer.epilogue`, whose `Context.arguments` are the
    # padded embeddings and the attention mask.
    first_epilogue: Callable[[Module], Called | None] = lambda stack: None
    # Takes the model and its ids. Gives the position_ids that its embeddings would use, if any.
    positions: Callable[[Module, Tensor], Tensor | None] = lambda model, ids: None
    # Why the model cannot be fused at all. It is asked on every call, so it may look beyond it.
    obstacle: Callable[[Module], str | None] = lambda model: None
    # The same for a cause that the model's guard watches, so that it is asked only after a change.
    lasting_obstacle: Callable[[Module], str | None] = lambda model: None
    # Which positions a first-token head is set to read after all: "first", "real" or "all".
    pooling: Callable[[Module], str] = lambda head: "first"
    passes_kwargs: bool = True  # whether the heads hand unknown arguments to the base model
    uses_loss_function: bool = False  # or else the heads take a plain mean of cross entropy
    # Takes the stack. Gives its layers as they run, if that is not each child of `layers` once.
    in_order: Callable[[Module], list[Module]] | None = None
    # For a `pooler` that takes position 0 alone. Takes the model and that position, and pools it.
    pool_first: Callable[[Module, Tensor], Tensor] | None = None
    # The paths of the modules that `embed` and the pooler may call, which a graph can hold too.
    # With none, a graph holds the layers alone.
    ends: tuple[str, ...] = ("embeddings", "embeddings_project", "pooler")

    def layers_of(self, stack: Module) -> Iterable[Module]:
        return children(stack)[self.layers] if self.in_order is None else self.in_order(stack)

    def pool(self, model: Module, states: Tensor) -> Tensor:
        """For a model that has a pooler."""
        if self.pool_first is None:
            return model.pooler(states)
        return self.pool_first(model, states[:, 0])


class Seq2Seq(NamedTuple):
    """A family of encoder-decoders. Each of its two stacks is a model of transformers itself."""

    stacks: tuple[str, ...]  # the classes' names
    head: str  # the name of the class that generates
    describe_layer: DescribeLayer
    # Takes a stack, its ids or features, and its inputs_embeds. Gives the first layer's input.
    embed: Callable[[Module, Tensor | None, Tensor | None], Tensor]
    # Takes a decoder, (rows, 1) ids and their (1,) position. Gives the (rows, 1, width) input.
    # In a family that `transcribes`, it also takes (rows, length) ids, with a position for each.
    embed_step: Callable[[Module, Tensor, Tensor], Tensor]
    positions: Callable[[Module], float]  # how many of them `embed_step` knows
    shift: Callable[[Module, Tensor], Tensor]  # the head's way from labels to the decoder's ids
    output_scale: Callable[[Module], float] = lambda head: 1.0  # of the decoder's output
    logits_bias: Callable[[Module], Tensor | None] = lambda head: None  # after the output layer
    # T5's head holds the two stacks itself. This names the class whose `forward` runs just those.
    headless_class: str | None = None
    encoder_output: str = "BaseModelOutput"  # the name of the encoder's output class
    output_layer: str = "lm_head"
    layers: str = "layers"
    final_norm: Callable[[Module], Norm | Called | None] = lambda stack: None
    final_dropout: str | None = None
    position_bias: DescribeBias = lambda stack: None
    masks_source: bool = True  # or else the decoder and the encoder attend to all of it
    heeds_return_dict: bool = True  # or else the base model follows its config, and not the call
    # Whether `generate` is Whisper's, which works in windows and counts no padding in a prompt.
    transcribes: bool = False


# By the name of the Python module that holds a family's classes.
ENCODERS: dict[str, Family] = {}
SEQ2SEQ: dict[str, Seq2Seq] = {}
# By that name and the class's. The towers of one family agree in their layers and their heads.
_BASE_MODELS: dict[tuple[str, str], Family] = {}


def register(model_type: str, family: Family | Seq2Seq) -> None:
    name = model_type.replace("-", "_")
    home = f"transformers.models.{name}.modeling_{name}"
    if isinstance(family, Family):
        ENCODERS[home] = _BASE_MODELS[home, family.base_model] = family
    else:
        SEQ2SEQ[home] = family


def covered() -> list[str]:
    return sorted(name.rpartition(".modeling_")[2] for name in [*ENCODERS, *SEQ2SEQ])


def family_of(cls: type) -> Family | Seq2Seq | None:
    """Of any class in a family's own module."""
    return ENCODERS.get(cls.__module__) or SEQ2SEQ.get(cls.__module__)


def family_of_base(base_model: type) -> Family:
    return _BASE_MODELS[base_model.__module__, base_model.__name__]


def is_stack_class(cls: type) -> bool:
    """Whether it is an encoder's base model, or a stack of an encoder-decoder."""
    seq2seq = SEQ2SEQ.get(cls.__module__)
    return (cls.__module__, cls.__name__) in _BASE_MODELS or (
        seq2seq is not None and cls.__name__ in seq2seq.stacks
    )


def are_stock(module_name: str, *modules: object) -> bool:
    """Whether they are still the classes of that Python module, and nothing watches them."""
    kinds = [type(module) for module in modules]
    stock = all(kind.__module__ == module_name and is_unpatched(kind) for kind in kinds)
    return stock and not any(has_hooks(module) for module in modules)


def replaces_method(module: Module, name: str) -> bool:
    """For a step that stock's `forward` calls, and that can be patched in its place."""
    kind = type(module)
    return name in module.__dict__ or (hasattr(kind, name) and not is_unpatched(kind, name))


def sees_only_rows(module: Module, module_name: str) -> bool:
    """Whether a part of a model can be passed over, or be given a choice of rows, unnoticed."""
    module = unwrapped(module)  # type: ignore[assignment]
    if works_row_by_row(module) or fusable.is_fusable(module, *fusable.LAYER_NORMS):
        return True
    if fusable.is_fusable(module, nn.Embedding):
        return module.max_norm is None  # which would rewrite the rows that it looks up
    if fusable.is_fusable(module, nn.CrossEntropyLoss):  # DistilBERT's
        settings = (module.ignore_index, module.reduction, module.label_smoothing)
        return module.weight is None and settings == (IGNORE, "mean", 0.0)
    inside = [child for child in children(module).values() if child is not None]
    return are_stock(module_name, module) and all(sees_only_rows(x, module_name) for x in inside)


def counted_positions(model: Module, ids: Tensor) -> Tensor:
    """BERT's `Family.positions`."""
    return model.embeddings.position_ids[:, : ids.shape[1]]


def activation(function: Callable[..., Tensor]) -> str | Called:
    name = _ACTIVATIONS.get(type(function).__name__)
    if name is not None and are_stock("transformers.activations", function):
        return name
    return fusable.activation(function)


@constant_when_compiled
def _methods_of(kind: type) -> tuple[str, ...]:
    return tuple(name for name, member in vars(kind).items() if isfunction(member))


def rms_norm(module: Module, module_name: str, offset: bool = False) -> Norm | Called:
    """One that a family defines for itself. Gemma's, with an `offset`, names its epsilon `eps`."""
    module = unwrapped(module)  # type: ignore[assignment]
    steps = _methods_of(type(module))
    if not are_stock(module_name, module) or any(replaces_method(module, name) for name in steps):
        return Called(module)
    eps = module.eps if offset else module.variance_epsilon
    return Norm(module, Weight(module, "weight"), None, eps, rms=True, offset=offset)


def may_be_float16(norm: Norm | Called) -> bool:
    """Whether the layer around this norm may compute in float16, where stock clamps its sums."""
    if isinstance(norm, Called) or norm.weight is None:
        return True
    return norm.weight.read().dtype is torch.float16


def attention(module: Module, linears: tuple[Module, ...], head_dim: int, width: int) -> Attention:
    """From Q, K, V and the output projection, with no dropout and the usual scale.

    As in transformers, the heads are counted from Q's width, which pruning may have made less than
    the `width` that the module was built with.
    """
    *inputs, out = [fusable.linear(linear) for linear in linears]
    stacked = 3 // len(inputs)
    heads = fusable.out_features(linears[0], stacked * width) // (stacked * head_dim)
    return Attention(module, tuple(inputs), out, heads, heads, head_dim, dropout=0.0)
