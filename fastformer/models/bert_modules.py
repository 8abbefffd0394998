"""BERT's modules, nested and named as in transformers, so that the state dicts are the same."""

from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor, nn

from ..nn.bert_encoder import BertLayer, bert_layer, run_layer
from ..nn.masks import Masks
from ..nn.normalization import LayerNorm
from .bert_config import ACTIVATIONS, BertConfig


class Group(nn.Module):
    """A level of names in the state dict. It is never called, so it refuses hooks."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, /, **children: Any) -> None:
        super().__init__()
        for name, child in children.items():
            setattr(self, name, child)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "this module only groups others and is never called, so a hook on it would not fire: "
            f"hook a whole layer, or one of {[*self._modules]}"
        )

    register_forward_hook = register_forward_pre_hook = _refuse
    register_full_backward_hook = register_full_backward_pre_hook = _refuse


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

    def parts(self) -> BertLayer:
        return bert_layer(self, ACTIVATIONS[self.activation])

    def forward(self, x: Tensor, masks: Masks) -> Tensor:
        return run_layer(self.parts(), x, masks)


def initialise(model: nn.Module, config: BertConfig) -> None:
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=config.initializer_range)
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding) and module.padding_idx is not None:
            nn.init.zeros_(module.weight[module.padding_idx])
