"""Cross entropy of a chunk of logits, which its gradient then overwrites. One program per row.

The first sweep finds the softmax's normaliser online. The second, which finds the row in L2, writes
the gradient in place, so a chunk needs one buffer where torch's ops need three.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..reference.cross_entropy import Labels
from .softmax import LOG2_E, absorb, combine, start_softmax


@triton.jit
def _read(state, Logits, ClassWeight, ids, stride, VOCAB: tl.constexpr, SMOOTHED: tl.constexpr):
    """Fold in a block of logits. A `stride` says that it is the last, which may be ragged."""
    softmax, weighted, mass = state
    if stride is None:
        x, real = tl.load(Logits + ids).to(tl.float32), ids >= 0
    else:
        # Bounding the load by the padded stride, not the vocabulary, keeps it 16 bytes wide.
        x, real = tl.load(Logits + ids, mask=ids < stride).to(tl.float32), ids < VOCAB
    if SMOOTHED:
        terms = x
        if ClassWeight is not None:
            weights = tl.load(ClassWeight + ids, mask=real, other=0.0)
            terms, mass = x * weights, mass + weights
        weighted += terms if stride is None else tl.where(real, terms, 0.0)
    if stride is not None:
        x = tl.where(real, x, float("-inf"))
    return absorb(softmax, tl.reshape(x, (x.shape[0] // 8, 8))), weighted, mass


@triton.jit
def _gradient(x, ClassWeight, ids, terms, VOCAB: tl.constexpr, SMOOTHED: tl.constexpr):
    """But for the target's own part of the label."""
    maximum, factor, smoothing = terms
    grad = tl.exp2((x - maximum) * LOG2_E) * factor
    if SMOOTHED:
        if ClassWeight is not None:
            smoothing *= tl.load(ClassWeight + ids, mask=ids < VOCAB, other=0.0)
        grad -= smoothing
    return grad


@triton.jit(
    do_not_specialize=["ignore_index"],
    do_not_specialize_on_alignment=["Losses", "Target", "Scales"],
)
def cross_entropy_rows(
    Logits, stride, Losses, Target, Scales, ClassWeight, ignore_index, smoothing,
    VOCAB: tl.constexpr, SMOOTHED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    Logits += row * stride
    target = tl.load(Target + row)
    scored = target != ignore_index
    # Clamping first keeps a huge bad label from wrapping into range.
    target = tl.minimum(tl.maximum(target, -1), VOCAB).to(tl.int32)
    valid = (target >= 0) & (target < VOCAB)
    own, smoothing = 1.0 - tl.cast(smoothing, tl.float32), tl.cast(smoothing, tl.float32) / VOCAB
    if ClassWeight is not None:
        own *= tl.load(ClassWeight + target, mask=valid, other=0.0)
    target_logit = tl.load(Logits + target, mask=valid, other=0.0).to(tl.float32)

    # The loops take the whole blocks, with no mask and no look at the target.
    LAST: tl.constexpr = (VOCAB - 1) // BLOCK * BLOCK
    steps = tl.arange(0, BLOCK)
    state = (start_softmax(BLOCK), tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32))
    for start in range(0, LAST, BLOCK):
        state = _read(state, Logits, ClassWeight, start + steps, None, VOCAB, SMOOTHED)
    state = _read(state, Logits, ClassWeight, LAST + steps, stride, VOCAB, SMOOTHED)
    maximum, total = combine(state[0])
    wanted = own * target_logit  # each logit times its share of the label
    mass = tl.cast(1.0, tl.float32) if ClassWeight is None else own  # of the whole label
    if SMOOTHED:
        wanted += smoothing * tl.sum(state[1])
        if ClassWeight is not None:
            mass += smoothing * tl.sum(state[2])
    # A label out of range that no one could check, as in a CUDA graph, must not pass silently.
    total = tl.where(valid, total, float("nan"))
    loss = mass * maximum - wanted + mass * tl.log(total)
    tl.store(Losses + row, tl.where(scored, loss, 0.0))

    if Scales is not None:
        scale = tl.load(Scales + row)
        terms = (maximum, scale * (mass / total), scale * smoothing)
        tl.debug_barrier()  # every thread has read the target's logit
        for start in range(0, LAST, BLOCK):
            x = tl.load(Logits + start + steps).to(tl.float32)
            grad = _gradient(x, ClassWeight, start + steps, terms, VOCAB, SMOOTHED)
            tl.store(Logits + start + steps, tl.where(scored, grad, 0.0))
        ids = LAST + steps
        x = tl.load(Logits + ids, mask=ids < stride).to(tl.float32)
        grad = _gradient(x, ClassWeight, ids, terms, VOCAB, SMOOTHED)
        tl.store(Logits + ids, tl.where(scored & (ids < VOCAB), grad, 0.0), mask=ids < stride)
        tl.debug_barrier()
        token = tl.where(valid, target, 0)
        grad = _gradient(target_logit, ClassWeight, token, terms, VOCAB, SMOOTHED) - scale * own
        tl.store(Logits + token, grad, mask=scored & valid)


def rows(
    logits: Tensor, vocab_size: int, labels: Labels, scales: Tensor | None, losses: Tensor
) -> None:
    """Fill `losses`. With `scales`, replace `logits` by each row's gradient times its scale.

    `logits` is contiguous, and its columns from `vocab_size` on are padding.
    """
    target, ignore_index, smoothing, class_weight = labels
    block = min(4096, max(16, 1 << (vocab_size - 1).bit_length()))
    cross_entropy_rows[(len(logits),)](
        logits, logits.shape[1], losses, target, scales, class_weight, ignore_index, smoothing,
        vocab_size, smoothing > 0, block, num_warps=8 if block == 4096 else 4,
    )  # fmt: skip
