"""BERT's configuration, with the names and defaults of transformers."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Protocol

from .. import limits

# Transformers' names, and the kernel's.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_LIMITS = {
    "vocab_size": limits.MAX_ROWS,
    "max_position_embeddings": limits.MAX_ROWS,
    "type_vocab_size": limits.MAX_ROWS,
    "num_hidden_layers": limits.MAX_LAYERS,
    "hidden_size": limits.MAX_WIDTH,
    "intermediate_size": limits.MAX_INNER_WIDTH,
    "num_attention_heads": limits.MAX_WIDTH,
}
_REQUIRED = {
    "model_type": "bert",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "is_causal": False,
}


@dataclass
class BertConfig:
    """The defaults are BERT-base. `extra` keeps a config.json's other keys for saving."""

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    extra: dict[str, object] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self._check()

    def _check_numbers(self) -> None:
        for name, most in _LIMITS.items():
            if isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
            limits.check_size(name, value, most)
        sizes = {name: int(getattr(self, name)) for name in _LIMITS}
        *rows, layers, width, inner, _ = sizes.values()
        limits.check_total(sizes, width * (sum(rows) + layers * (4 * width + 2 * inner)))
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob"):
            limits.check_number(name, getattr(self, name), 1)
        for name in ("initializer_range", "layer_norm_eps"):
            limits.check_number(name, getattr(self, name))
        pad, size = self.pad_token_id, self.vocab_size
        if pad is not None and not (hasattr(pad, "__index__") and -size <= pad < size):
            raise ValueError(f"pad_token_id is {pad!r}, but there are {size} words")

    def _check(self) -> None:
        self._check_numbers()
        if isinstance(tied := self.tie_word_embeddings, str):
            raise ValueError(f"tie_word_embeddings must be true or false, got {tied!r}")
        if not isinstance(self.hidden_act, str) or self.hidden_act not in ACTIVATIONS:
            raise ValueError(f"hidden_act must be one of {[*ACTIVATIONS]}, got {self.hidden_act!r}")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"hidden_size={self.hidden_size} must be a multiple of "
                f"num_attention_heads={self.num_attention_heads}"
            )
        for name, covered in _REQUIRED.items():
            if self.extra.get(name) not in (None, covered):
                raise ValueError(f"{name}={self.extra[name]!r} is not supported, only {covered!r}")

    def to_dict(self) -> dict[str, Any]:
        own = asdict(self)
        return own.pop("extra") | own | {"model_type": "bert"}

    def to_json_string(self) -> str:
        """The loggers of transformers' `Trainer` ask for this."""
        return json.dumps(self.to_dict(), indent=2)


class ForeignConfig(Protocol):
    """A config of transformers."""

    def to_dict(self) -> dict[str, Any]: ...


AnyConfig = BertConfig | ForeignConfig | Mapping[str, Any]


def as_config(config: AnyConfig) -> BertConfig:
    """From ours, from a config of transformers, or from the contents of a config.json."""
    if isinstance(config, BertConfig):
        config._check()  # its fields may have been set since it was made
        return config
    values = dict(config if isinstance(config, Mapping) else config.to_dict())
    names = [f.name for f in fields(BertConfig) if f.name in values and f.name != "extra"]
    return BertConfig(**{name: values.pop(name) for name in names}, extra=values)
