"""Loading and saving BERT in the Hugging Face format."""

import inspect
import re
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from ...compat import trainer_call
from .. import checkpoint, filling
from ..checkpoint import Stored
from ..outline import are_tied, check_comes_back, outline, refusal
from .config import BertConfig, as_config

Model = TypeVar("Model", bound="Pretrained")

_POOLER = "add_pooling_layer"  # also the config's key, which is there only if it is false
_ON_THE_POOLER = ("pooler.", "bert.pooler.", "cls.seq_relationship.")


def _renamed(stored: dict[str, Stored], model: nn.Module) -> dict[str, Stored]:
    """The model's share of a checkpoint, under today's names."""
    has_heads, own = hasattr(model, "bert"), model.state_dict().keys()
    roots = ("embeddings.", "encoder.") + ("pooler.",) * (has_heads or model.pooler is not None)
    wanted = {}
    for name, entry in stored.items():
        name = re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", name.removeprefix("bert."))
        name = re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", name)
        if name.startswith(roots) and not name.endswith(("position_ids", "token_type_ids")):
            wanted["bert." * has_heads + name] = entry
        elif name in own or (has_heads and name.startswith("cls.")):
            wanted[name] = entry
    return wanted


def _may_lack_pooler(cls: type) -> bool:
    return _POOLER in inspect.signature(cls).parameters


def _build(cls: type[Model], config: BertConfig, pooler: bool) -> Model:
    return cls(config, **({_POOLER: False} if not pooler and _may_lack_pooler(cls) else {}))


def _needs_only_a_config(cls: type) -> bool:
    try:
        inspect.signature(cls).bind(None)
    except TypeError:
        return False
    return True


def _is_tied(model: Any) -> bool:
    return are_tied(
        model.cls.predictions.decoder.weight, model.bert.embeddings.word_embeddings.weight
    )


def _current_config(model: Any) -> BertConfig:
    """Read from the modules, which may have been changed since they were built."""
    has_heads, config = hasattr(model, "bert"), model.config
    base = model.bert if has_heads else model
    tables, layer = base.embeddings, base.encoder.layer[0]
    vocab_size, width = tables.word_embeddings.weight.shape
    pad = tables.word_embeddings.padding_idx
    return replace(
        config,
        vocab_size=vocab_size,
        hidden_size=width,
        num_hidden_layers=len(base.encoder.layer),
        num_attention_heads=layer.attention.self.num_attention_heads,
        intermediate_size=len(layer.intermediate.dense.weight),
        # The vocabulary head reads its activation from the config on every call.
        hidden_act=config.hidden_act if has_heads else layer.activation,
        hidden_dropout_prob=getattr(tables.dropout, "p", 0.0),
        attention_probs_dropout_prob=layer.attention.self.dropout.p,
        max_position_embeddings=len(tables.position_embeddings.weight),
        type_vocab_size=len(tables.token_type_embeddings.weight),
        layer_norm_eps=tables.LayerNorm.eps,
        pad_token_id=pad,
        tie_word_embeddings=_is_tied(model) if has_heads else config.tie_word_embeddings,
    )


def _remedy(missing: list[str]) -> str:
    only_those = all(name.startswith(_ON_THE_POOLER) for name in missing)
    return ". Pass fresh_pooler=True to initialise them anew" if only_those else ""


class Pretrained(nn.Module):
    config: BertConfig

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Torch's. While `Trainer` saves it, which fails on tied tensors, those are copies."""
        state = super().state_dict(*args, **kwargs)
        if trainer_call("save_model") is not None:
            prefix = kwargs.get("prefix", "")
            for name in ("cls.predictions.decoder.weight", "cls.predictions.decoder.bias"):
                if prefix + name in state:
                    state[prefix + name] = state[prefix + name].clone()
        return state

    @classmethod
    def from_pretrained(
        cls: type[Model],
        source: checkpoint.Source,
        *,
        add_pooling_layer: bool | None = None,
        fresh_pooler: bool = False,
        **changes: object,
    ) -> Model:
        """Load a hub model or a folder, in float32 and in eval mode. `changes` edit the config.

        Every weight must be in the checkpoint. The heads of other tasks in it are passed over.
        `add_pooling_layer` is true unless the model was saved without a pooler. With `fresh_pooler`
        the pooler and any next-sentence head are initialised anew, as a masked-LM checkpoint needs.
        """
        if unknown := changes.keys() - vars(BertConfig()).keys():
            raise TypeError(f"BertConfig has no field {sorted(unknown)}")
        if add_pooling_layer is not None and not add_pooling_layer and not _may_lack_pooler(cls):
            raise TypeError(f"{cls.__name__} needs its pooler: add_pooling_layer is BertModel's")
        values = checkpoint.read_config(source) | changes
        saved_without = values.pop(_POOLER, True) is False
        config, header = as_config(values), checkpoint.read_header(source)
        filling.check_depth("num_hidden_layers", config.num_hidden_layers, header, source)
        pooler = add_pooling_layer
        if pooler is None:
            # Transformers keeps the key, also when it saves a pooler of its own.
            pooler = fresh_pooler or not saved_without or any("pooler." in name for name in header)
        expected = outline(lambda: _build(cls, config, pooler))
        stored = _renamed(header, expected)
        fresh = _ON_THE_POOLER if fresh_pooler else ()
        if fresh:
            stored = {name: entry for name, entry in stored.items() if not name.startswith(fresh)}
        filling.check_fit(expected, stored, source, fresh, _remedy)
        model = _build(cls, config, pooler)
        filling.fill(model, stored)
        if hasattr(model, "bert"):
            model.config.tie_word_embeddings = _is_tied(model)
        return model.eval()

    def save_pretrained(self, folder: checkpoint.Source) -> None:
        """Write config.json and model.safetensors, which transformers loads as they are.

        The model is saved as it is now. One that would not come back the same, such as one with a
        replaced layer, raises ValueError before the folder is touched.
        """
        has_heads = hasattr(self, "bert")
        try:
            config = _current_config(self)
        except (AttributeError, IndexError, TypeError) as error:
            raise refusal(f"a part of BERT was replaced ({error})") from error
        except ValueError as error:
            raise refusal(str(error)) from error
        pooler = has_heads or self.pooler is not None
        # A subclass that needs more than a config can come back only as its base.
        cls = next(filter(_needs_only_a_config, type(self).__mro__))
        check_comes_back(self, outline(lambda: _build(cls, config, pooler)))
        tensors = checkpoint.distinct_tensors(self)
        bias = tensors.get("cls.predictions.bias")
        if bias is not None and not config.tie_word_embeddings:
            # Transformers unties this too.
            tensors.setdefault("cls.predictions.decoder.bias", bias.clone())
        values = config.to_dict() | {
            "architectures": ["BertForPreTraining" if has_heads else "BertModel"],
            "dtype": str(next(self.parameters()).dtype).removeprefix("torch."),
        }
        for stale in ("torch_dtype", _POOLER):
            values.pop(stale, None)
        checkpoint.save(folder, values if pooler else values | {_POOLER: False}, tensors)
