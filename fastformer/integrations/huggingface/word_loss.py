"""The loss over a vocabulary that `fused_loss=True` gives a head of transformers."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...engine import fusable
from ...engine.spec import Linear
from ...ops import routing
from ...ops.cross_entropy import projected_loss
from ...ops.host import check_ids, upload
from .reads import IGNORE


def word_loss(
    hidden: Tensor,
    output_layer: Any,
    labels: Tensor,
    chosen: bool,
    added: Tensor | None = None,
    reduction: str = "mean",
    wide: bool = False,
) -> Tensor:
    """`chosen` says that the unlabelled rows are gone, and the labels are on the CPU.

    `added` is a bias that follows the output layer. With `wide`, the loss is at least float32.
    """
    layer = fusable.linear(output_layer)
    if not isinstance(layer, Linear):
        routing.note("linear_cross_entropy", "module", "the output layer is custom or has hooks")
        logits = output_layer(hidden) if added is None else output_layer(hidden) + added
        logits = logits.flatten(0, -2).float() if wide else logits.flatten(0, -2)
        return F.cross_entropy(logits, upload(labels, logits.device).flatten(), reduction=reduction)
    weight, bias = layer
    if added is not None:
        bias = added.flatten() if bias is None else bias + added.flatten()
    if chosen:
        check_ids("the scored labels", labels, len(weight), "words", IGNORE)
    labels, options = labels.reshape(hidden.shape[:-1]), (IGNORE, 0.0, reduction)
    return projected_loss(hidden, weight, labels, bias, *options, select=not chosen, wide=wide)
