"""Cross entropy of a chunk of logits, which its gradient then overwrites. One program per row.

The first sweep finds the softmax's normaliser online. The second, which finds the row in L2, writes
the gradient in place, so a chunk needs one buffer where torch's ops need three.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _label(ClassWeight, words, target, own, smoothing, WORDS: tl.constexpr, SMOOTHED: tl.constexpr):
    """Each word's weight in the loss. The target has `own`, beside its share of the smoothing."""
    label = tl.where(words == target, own, 0.0)
    if SMOOTHED:
        if ClassWeight is not None:
            label += tl.load(ClassWeight + words, mask=words < WORDS, other=0.0) * smoothing
        else:
            label += tl.where(words < WORDS, smoothing, 0.0)
    return label


@triton.jit(
    do_not_specialize=["ignore_index"],
    do_not_specialize_on_alignment=["Losses", "Target", "Scales"],
)
def cross_entropy_rows(
    Logits, stride, Losses, Target, Scales, ClassWeight, ignore_index, smoothing,
    WORDS: tl.constexpr, SMOOTHED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    Logits += row * stride
    target = tl.load(Target + row)
    scored = target != ignore_index
    # Clamping first keeps a huge bad label from wrapping into range.
    target = tl.minimum(tl.maximum(target, -1), WORDS).to(tl.int32)
    valid = (target >= 0) & (target < WORDS)
    own, smoothing = 1.0 - tl.cast(smoothing, tl.float32), tl.cast(smoothing, tl.float32) / WORDS
    mass = tl.cast(1.0, tl.float32)  # of the whole label
    if ClassWeight is not None:
        own *= tl.load(ClassWeight + target, mask=valid, other=0.0)
        mass = tl.cast(0.0, tl.float32) if SMOOTHED else own

    maximum = tl.cast(-3.4028234663852886e38, tl.float32)
    total = tl.cast(0.0, tl.float32)
    wanted = tl.zeros((BLOCK,), tl.float32)  # each logit times its share of the label
    for start in range(0, WORDS, BLOCK):
        words = start + tl.arange(0, BLOCK)
        # Bounding the load by the padded stride, not the vocabulary, keeps it 16 bytes wide.
        x = tl.load(Logits + words, mask=words < stride, other=0.0).to(tl.float32)
        label = _label(ClassWeight, words, target, own, smoothing, WORDS, SMOOTHED)
        wanted += tl.where((words < WORDS) if SMOOTHED else (words == target), x * label, 0.0)
        if SMOOTHED and ClassWeight is not None:
            mass += tl.sum(label)
        x = tl.where(words < WORDS, x, float("-inf"))
        previous, maximum = maximum, tl.maximum(maximum, tl.max(x))
        total = total * tl.exp(previous - maximum) + tl.sum(tl.exp(x - maximum))
    # A label out of range that no one could check, as in a CUDA graph, must not pass silently.
    total = tl.where(valid, total, float("nan"))
    loss = mass * maximum - tl.sum(wanted) + mass * tl.log(total)
    tl.store(Losses + row, tl.where(scored, loss, 0.0))

    if Scales is not None:
        scale = tl.load(Scales + row)
        for start in range(0, WORDS, BLOCK):
            words = start + tl.arange(0, BLOCK)
            x = tl.load(Logits + words, mask=words < stride, other=0.0).to(tl.float32)
            label = _label(ClassWeight, words, target, own, smoothing, WORDS, SMOOTHED)
            grad = (tl.exp(x - maximum) * (mass / total) - label) * scale
            grad = tl.where(scored & (words < WORDS), grad, 0.0)
            tl.store(Logits + words, grad, mask=words < stride)


def rows(
    logits: Tensor,
    words: int,
    target: Tensor,
    scales: Tensor | None,
    ignore_index: int,
    smoothing: float,
    losses: Tensor,
    class_weight: Tensor | None = None,
) -> None:
    """Fill `losses`. With `scales`, replace `logits` by each row's gradient times its scale.

    `logits` is contiguous, and its columns from `words` on are padding.
    """
    block = min(4096, max(16, 1 << (words - 1).bit_length()))
    cross_entropy_rows[(len(logits),)](
        logits, logits.shape[1], losses, target, scales, class_weight, ignore_index, smoothing,
        words, smoothing > 0, block, num_warps=8 if block == 4096 else 4,
    )  # fmt: skip
