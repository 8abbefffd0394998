"""The loss over a vocabulary that `fused_loss=True` gives a head of transformers."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ....engine import fusable
from ....engine.state import warn_once
from ....ops import routing
from ....ops.cross_entropy import projected_loss
from ....ops.host import check_ids, upload
from ..reads import IGNORE
from .state import head_state


class Targets(NamedTuple):
    labels: Tensor
    chosen: bool  # whether the unlabelled rows are gone, and the labels are on the CPU
    reduction: str = "mean"
    wide: bool = False  # whether the loss is at least float32


def vocabulary_loss(
    head: nn.Module, path: str, hidden: Tensor, targets: Targets, added: Tensor | None = None
) -> Tensor:
    """`path` leads from the head to its output layer, and `added` is a bias that follows that."""
    (labels, chosen, reduction, wide), output_layer = targets, head.get_submodule(path)
    layer = fusable.matrix(output_layer)
    if layer is None:
        reason = "the output layer is custom or has hooks"
        routing.note("linear_cross_entropy", "module", reason, output_layer)
        warn_once(head_state(head).warned, "fused_loss", reason, "still makes logits")
        logits = output_layer(hidden) if added is None else output_layer(hidden) + added
        logits = logits.flatten(0, -2).float() if wide else logits.flatten(0, -2)
        return F.cross_entropy(logits, upload(labels, logits.device).flatten(), reduction=reduction)
    weight, bias = layer
    if added is not None:
        bias = added.flatten() if bias is None else bias + added.flatten()
    if chosen:
        check_ids("the scored labels", labels, len(weight), "words", IGNORE)
    labels, options = labels.reshape(hidden.shape[:-1]), (IGNORE, 0.0, reduction)
    with routing.inside(output_layer):
        return projected_loss(hidden, weight, labels, bias, *options, select=not chosen, wide=wide)
