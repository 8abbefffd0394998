"""The outputs of heads that were asked for `predicted_tokens`. This file imports transformers."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import modeling_outputs
from transformers.models.bert import modeling_bert


@dataclass
class _TokensFirst(modeling_outputs.ModelOutput):
    """Trainer's predictions go by position, so the tokens must stand where the logits did.

    A dataclass begins with the fields of its last base.
    """

    loss: Tensor | None = None
    predicted_tokens: Tensor | None = None


@dataclass
class MaskedLMOutput(modeling_outputs.MaskedLMOutput, _TokensFirst):
    pass


@dataclass
class BertForPreTrainingOutput(modeling_bert.BertForPreTrainingOutput, _TokensFirst):
    pass


@dataclass
class Seq2SeqLMOutput(modeling_outputs.Seq2SeqLMOutput, _TokensFirst):
    pass


def with_tokens(output: dict[str, Any], tokens: Tensor) -> object:
    """A head's output with the tokens in place of its logits."""
    kinds = (MaskedLMOutput, BertForPreTrainingOutput, Seq2SeqLMOutput)
    kind = next(kind for kind in kinds if isinstance(output, kind.__bases__[0]))
    fields = {name: x for name, x in output.items() if name not in ("logits", "prediction_logits")}
    return kind(**fields, predicted_tokens=tokens)
