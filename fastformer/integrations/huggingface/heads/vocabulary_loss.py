"""The loss over a vocabulary that `fused_loss=True` gives a head of transformers."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ....compat import DynamicModule as Module
from ....engine import fusable
from ....engine.state import warn_once
from ....ops import routing
from ....ops.cross_entropy import loss_and_tokens
from ....ops.host import check_ids, upload
from ..family import Arguments
from ..reads import IGNORE
from .state import as_asked, head_state


class Targets(NamedTuple):
    labels: Tensor  # (batch, length), as the caller gave them
    # If only some rows are scored: their positions in the flattened labels, and their own labels.
    # Both are on the CPU.
    chosen: tuple[Tensor, Tensor] | None = None
    divisor: Tensor | int | None = None  # of the sum, if that is not the number of its own labels
    wide: bool = False  # whether the loss is at least float32


class Score(NamedTuple):
    loss: Tensor
    tokens: Tensor | None  # in the labels' shape, if they were asked for


def targets_of(
    head: nn.Module, labels: Tensor, arguments: Arguments, uses_loss_function: bool = False
) -> Targets:
    """Trainer's smoothed loss goes by `num_items_in_batch`, as `loss_function` does."""
    like_trainers = uses_loss_function or head_state(head).label_smoothing > 0
    divisor = arguments.get("num_items_in_batch") if like_trainers else None
    return Targets(labels, None, divisor, wide=like_trainers)


def _finished(loss: Tensor, tokens: Tensor | None, targets: Targets) -> Score:
    labels, chosen, divisor, _ = targets
    if divisor is not None:
        loss = loss / (divisor.to(loss.device) if isinstance(divisor, Tensor) else divisor)
    if tokens is None:
        return Score(loss, None)
    if chosen is not None:
        everywhere = tokens.new_empty(labels.numel())
        tokens = everywhere.index_copy_(0, upload(chosen[0], tokens.device), tokens)
    unlabelled = upload(labels, tokens.device) == IGNORE
    return Score(loss, tokens.view(labels.shape).masked_fill(unlabelled, IGNORE))


def score_logits(head: nn.Module, logits: Tensor, targets: Targets) -> Score:
    state, logits = head_state(head), logits.flatten(0, -2)
    labels = targets.labels if targets.chosen is None else targets.chosen[1]
    loss = F.cross_entropy(
        logits.float() if targets.wide and logits.itemsize < 4 else logits,
        upload(labels, logits.device).flatten(),
        reduction="mean" if targets.divisor is None else "sum",
        label_smoothing=state.label_smoothing,
    )
    return _finished(loss, logits.argmax(-1) if state.predicts_tokens else None, targets)


def vocabulary_loss(
    head: nn.Module, path: str, hidden: Tensor, targets: Targets, added: Tensor | None = None
) -> Score:
    """`path` leads from the head to its output layer, and `added` is a bias that follows that."""
    state, output_layer = head_state(head), head.get_submodule(path)
    layer = fusable.matrix(output_layer)
    if layer is None:
        reason = "the output layer is custom or has hooks"
        routing.note("linear_cross_entropy", "module", reason, output_layer)
        warn_once(state.warned, "fused_loss", reason, "still makes logits")
        logits = output_layer(hidden) if added is None else output_layer(hidden) + added
        return score_logits(head, logits, targets)
    (weight, bias), labels = layer, targets.labels
    if added is not None:
        bias = added.flatten() if bias is None else bias + added.flatten()
    if targets.chosen is not None:
        check_ids("the scored labels", labels := targets.chosen[1], len(weight), "words", IGNORE)
    with routing.inside(output_layer):
        loss, tokens = loss_and_tokens(
            hidden,
            weight,
            labels.reshape(hidden.shape[:-1]),
            bias,
            IGNORE,
            state.label_smoothing,
            "mean" if targets.divisor is None else "sum",
            select=targets.chosen is None,
            wide=targets.wide,
            predicts=state.predicts_tokens,
        )
    return _finished(loss, tokens, targets)


def head_output(
    head: Module, output: Module, tokens: Tensor | None, arguments: Arguments
) -> object:
    if tokens is not None:
        from .outputs import with_tokens

        output = with_tokens(output, tokens)  # type: ignore[arg-type, assignment]
    return as_asked(output, head, arguments)


def next_sentence_loss(logits: Tensor | None, arguments: Arguments) -> Tensor | int:
    if logits is None:
        return 0
    return F.cross_entropy(logits.view(-1, 2), arguments["next_sentence_label"].view(-1))
