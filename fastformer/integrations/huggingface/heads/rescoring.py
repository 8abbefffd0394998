"""`label_smoothing` and `predicted_tokens` for a call in which a head makes its logits.

That is so in eval mode, and wherever the fused loss cannot run. The loss is then taken again.
"""

from collections.abc import Callable, Sequence

from torch import nn

from ....compat import DynamicModule as Module
from ....compat import is_unpatched
from ..family import ENCODERS, Arguments
from .state import fuses_loss, head_state, warn_of_logits
from .vocabulary_loss import head_output, next_sentence_loss, score_logits, targets_of


def has_own_loss_function(head: Module, original: type[nn.Module], arguments: Arguments) -> bool:
    from transformers.loss.loss_utils import ForMaskedLMLoss

    family = ENCODERS.get(original.__module__)
    if family is None or not family.uses_loss_function:
        return False
    return head.loss_function is not ForMaskedLMLoss or "ignore_index" in arguments


def call_and_rescore(
    head: Module,
    original: type[nn.Module],
    forward: Callable[[Arguments], Module],
    arguments: Arguments,
) -> object:
    """`forward(arguments)`, with the smoothed loss and the tokens if the head asks for them."""
    state, labels = head_state(head), arguments.get("labels")
    if labels is None or not (state.label_smoothing or state.predicts_tokens):
        return forward(arguments)
    if state.label_smoothing and (
        not is_unpatched(original) or has_own_loss_function(head, original, arguments)
    ):
        raise ValueError(
            f"{original.__name__} has a custom loss function or a patched forward, whose loss "
            "label_smoothing would replace. Smooth in that loss, and pass label_smoothing=0"
        )
    output = forward(arguments | {"return_dict": True})
    logits = output.prediction_logits if hasattr(output, "prediction_logits") else output.logits
    targets = targets_of(head, labels, arguments)
    if logits.shape[:-1].numel() != labels.numel():  # as under ModernBERT's `sparse_prediction`
        flat = labels.flatten().cpu()
        positions = (flat != head.sparse_pred_ignore_index).nonzero()[:, 0]
        targets = targets._replace(chosen=(positions, flat[positions]))
    loss, tokens = score_logits(head, logits, targets)
    if state.label_smoothing and output.loss is not None:
        relationship = getattr(output, "seq_relationship_logits", None)
        output.loss = loss + next_sentence_loss(relationship, arguments)
    return head_output(head, output, tokens, arguments)


def call_altered_head(
    head: Module,
    original: type[nn.Module],
    args: Sequence[object],
    kwargs: Arguments,
    arguments: Arguments,
) -> object:
    """For a head whose code, or whose base's, is not stock's. `arguments` has all by name."""
    if fuses_loss(head, arguments):
        warn_of_logits(head, "its forward, or that of its base model, has been replaced")
    state = head_state(head)
    if not (state.label_smoothing or state.predicts_tokens):
        return original.forward(head, *args, **kwargs)
    return call_and_rescore(
        head, original, lambda named: original.forward(head, **named), arguments
    )
