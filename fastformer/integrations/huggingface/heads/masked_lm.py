"""A masked-LM or pre-training head that scores only the labelled positions, and has no logits."""

import sys

from torch import nn

from ....compat import DynamicModule as Module
from ....compat import children, has_hooks, has_own_forward
from ..encoder import is_fused_encoder
from ..family import ENCODERS, Arguments, sees_only_rows
from ..reads import IGNORE, READS, HeadReads, Scored
from .rescoring import has_own_loss_function
from .vocabulary_loss import head_output, next_sentence_loss, targets_of, vocabulary_loss

_LABELS = ("labels", "next_sentence_label")


def obstacle(head: Module, original: type[nn.Module], arguments: Arguments) -> str | None:
    """Why the head's original `forward` has to make the logits, if it has."""
    base = head.base_model
    if has_own_forward(base) or not is_fused_encoder(base):
        return "its base model, or the forward of that, has been replaced"
    for name, child in children(head).items():
        if (
            child is not base
            and child is not None
            and not sees_only_rows(child, original.__module__)
        ):
            return f"its {name} is custom or has hooks"
    language_head = ENCODERS[original.__module__].language_head
    if language_head is None or language_head.output_layer.partition(".")[0] not in children(head):
        return "its output layer is not the usual one"
    sparse = vars(head).get("sparse_prediction") and head.sparse_pred_ignore_index != IGNORE
    if sparse or has_own_loss_function(head, original, arguments):
        return "its loss function is not the usual one"
    if (
        original.__name__.endswith("ForPreTraining")
        and arguments.get("next_sentence_label") is None
    ):
        return "without next_sentence_label it has no loss"
    return None


def forward(head: Module, original: type[nn.Module], arguments: Arguments) -> object:
    family = ENCODERS[original.__module__]
    assert family.language_head is not None
    base, labels = head.base_model, arguments["labels"]
    inputs = {name: x for name, x in arguments.items() if name not in _LABELS}
    reads = HeadReads(read=labels != IGNORE, labels=None if has_hooks(base) else labels)
    encoded = base(**inputs | {"return_dict": True, READS: reads})
    targets = targets_of(head, labels, arguments, family.uses_loss_function)
    fields: dict[str, object] = {}
    if isinstance(encoded, Scored):
        hidden, pooled = encoded.hidden, encoded.pooled
        targets = targets._replace(chosen=(encoded.positions, encoded.labels))
    else:
        hidden, pooled = encoded.last_hidden_state, encoded.get("pooler_output")
        fields = {"hidden_states": encoded.hidden_states, "attentions": encoded.attentions}

    transform, output_layer = family.language_head
    loss, tokens = vocabulary_loss(head, output_layer, transform(head, hidden), targets)
    home = sys.modules[original.__module__]
    if arguments.get("next_sentence_label") is None:
        output = home.MaskedLMOutput(loss=loss, **fields)
    else:
        relationship = head.cls.seq_relationship(pooled)
        loss = loss + next_sentence_loss(relationship, arguments)
        output = home.BertForPreTrainingOutput(loss, None, relationship, **fields)
    return head_output(head, output, tokens, arguments)
