"""A linear projection followed by cross entropy."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Labels(NamedTuple):
    """What rows of logits are scored against."""

    target: Tensor
    ignore_index: int = -100
    smoothing: float = 0.0
    class_weight: Tensor | None = None


def explicit(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    *,
    class_weight: Tensor | None = None,
) -> Tensor:
    logits = F.linear(hidden, weight, bias).reshape(-1, len(weight))
    if class_weight is not None and not torch.is_autocast_enabled(logits.device.type):
        class_weight = class_weight.to(logits.dtype)
    loss = F.cross_entropy(
        logits,
        target.flatten(),
        class_weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )
    return loss.view(target.shape) if reduction == "none" else loss


def rows(
    logits: Tensor, vocab_size: int, labels: Labels, scales: Tensor | None, losses: Tensor
) -> None:
    """The twin of `kernels.cross_entropy.rows`, for logits without padding."""
    target, ignore_index, smoothing, class_weight = labels
    ignored = (target == ignore_index)[:, None]
    target = target[:, None].masked_fill(ignored, 0)
    log_probs = logits.log_softmax(-1, dtype=losses.dtype)
    own: Tensor | float = 1 - smoothing  # the target's weight, beside its share of the smoothing
    share: Tensor | float = smoothing / vocab_size
    if class_weight is not None:
        own, share = class_weight[target] * own, class_weight * share
    loss = log_probs.gather(1, target) * -own
    if smoothing and class_weight is None:
        loss -= smoothing * log_probs.mean(-1, keepdim=True)
    elif smoothing:
        loss -= (log_probs * share).sum(-1, keepdim=True)
    losses.copy_(loss.masked_fill(ignored, 0)[:, 0])
    if scales is not None:
        grad = log_probs.exp_()
        if isinstance(share, Tensor):
            grad *= own + share.sum()
        if smoothing:
            grad -= share
        grad.scatter_(1, target, grad.gather(1, target) - own)
        torch.mul(grad, scales[:, None].masked_fill(ignored, 0), out=logits)
