"""BERT's modules, nested and named as in transformers, so that the state dicts are the same."""

from typing import NoReturn

from torch import Tensor, nn

from ...compat import DynamicModule, children
from ...engine import fusable, spec
from ...engine.context import Context
from ...engine.run import run_layer
from ...engine.spec import Attention, Called, FeedForward, Sublayer
from ...nn.normalization import LayerNorm
from .config import ACTIVATIONS, BertConfig


def bert_sublayers(
    layer: nn.Module, heads: int, head_dim: int, scale: float | None, activation: str | Called
) -> tuple[Sublayer, Sublayer]:
    """Of our layer, or of one of transformers."""
    parts, linear = children(layer), fusable.linear
    owner, first, second = parts["attention"].self, parts["attention"].output, parts["output"]
    inputs = (linear(owner.query), linear(owner.key), linear(owner.value))
    rate = owner.dropout.p if owner.training else 0.0
    attend = Attention(owner, inputs, linear(first.dense), heads, heads, head_dim, rate, scale)
    mix = FeedForward(linear(parts["intermediate"].dense), activation, linear(second.dense))
    return (
        Sublayer(attend, fusable.dropout(first.dropout), fusable.norm(first.LayerNorm)),
        Sublayer(mix, fusable.dropout(second.dropout), fusable.norm(second.LayerNorm)),
    )


class Group(DynamicModule):
    """A level of names in the state dict. It is never called, so it refuses hooks."""

    def __init__(self, /, **children: object) -> None:
        super().__init__()
        for name, child in children.items():
            setattr(self, name, child)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "this module only groups others and is never called, so a hook on it would not fire: "
            f"hook a whole layer, or one of {[*children(self)]}"
        )

    register_forward_hook = register_forward_pre_hook = _refuse
    register_full_backward_hook = register_full_backward_pre_hook = _refuse


def check_groups(*groups: object) -> None:
    for group in groups:
        if type(group) is not Group:
            raise TypeError(
                f"a {type(group).__name__} has replaced a module that only groups others, and "
                "would never be called: replace a whole layer, or one of the group's children"
            )


def norm(config: BertConfig) -> LayerNorm:
    return LayerNorm(config.hidden_size, config.layer_norm_eps)


class Layer(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size

        def output(inputs: int) -> Group:
            dropout = nn.Dropout(config.hidden_dropout_prob)
            return Group(dense=nn.Linear(inputs, width), LayerNorm=norm(config), dropout=dropout)

        own = Group(
            **{name: nn.Linear(width, width) for name in ("query", "key", "value")},
            dropout=nn.Dropout(config.attention_probs_dropout_prob),
            num_attention_heads=config.num_attention_heads,
        )
        self.attention = Group(self=own, output=output(width))
        self.intermediate = Group(dense=nn.Linear(width, inner))
        self.output = output(inner)
        self.activation = config.hidden_act

    def describe(self) -> spec.Layer:
        attention = self.attention
        check_groups(attention, attention.self, attention.output, self.intermediate, self.output)
        heads, activation = attention.self.num_attention_heads, ACTIVATIONS[self.activation]
        usual = getattr(attention.output.LayerNorm, "normalized_shape", (0,))[0]
        width = fusable.out_features(attention.self.query, usual)
        return fusable.layer(*bert_sublayers(self, heads, width // heads, None, activation))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return run_layer(self, Layer.describe, x, context)


def initialise(model: nn.Module, config: BertConfig) -> None:
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=config.initializer_range)
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding) and module.padding_idx is not None:
            nn.init.zeros_(module.weight[module.padding_idx])
