"""A linear projection followed by cross entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor


def explicit(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    loss = F.cross_entropy(
        F.linear(hidden, weight, bias).reshape(-1, len(weight)),
        target.flatten(),
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )
    return loss.view(target.shape) if reduction == "none" else loss


def rows(
    logits: Tensor,
    words: int,
    target: Tensor,
    scales: Tensor | None,
    ignore_index: int,
    smoothing: float,
    losses: Tensor,
) -> None:
    """The twin of `kernels.cross_entropy.rows`, for logits without padding."""
    ignored = (target == ignore_index)[:, None]
    target = target[:, None].masked_fill(ignored, 0)
    log_probs = logits.log_softmax(-1, dtype=losses.dtype)
    loss = log_probs.gather(1, target) * (smoothing - 1)
    if smoothing:
        loss -= smoothing * log_probs.mean(-1, keepdim=True)
    losses.copy_(loss.masked_fill(ignored, 0)[:, 0])
    if scales is not None:
        grad = log_probs.exp_().sub_(smoothing / words) if smoothing else log_probs.exp_()
        grad.scatter_(1, target, grad.gather(1, target) - (1 - smoothing))
        torch.mul(grad, scales[:, None].masked_fill(ignored, 0), out=logits)
