"""The outputs of heads that were asked for `predicted_tokens`. This file imports transformers."""

from dataclasses import dataclass

from torch import Tensor
from transformers import modeling_outputs
from transformers.models.bert import modeling_bert


@dataclass
class MaskedLMOutput(modeling_outputs.MaskedLMOutput):
    predicted_tokens: Tensor | None = None


@dataclass
class BertForPreTrainingOutput(modeling_bert.BertForPreTrainingOutput):
    predicted_tokens: Tensor | None = None


@dataclass
class Seq2SeqLMOutput(modeling_outputs.Seq2SeqLMOutput):
    predicted_tokens: Tensor | None = None


def with_tokens(output: dict[str, object], tokens: Tensor) -> object:
    """A head's output with the tokens in place of its logits."""
    kinds = (MaskedLMOutput, BertForPreTrainingOutput, Seq2SeqLMOutput)
    kind = next(kind for kind in kinds if isinstance(output, kind.__base__))
    fields = {name: x for name, x in output.items() if name not in ("logits", "prediction_logits")}
    return kind(**fields, predicted_tokens=tokens)
