"""What the kernels take for granted, since they are given bare addresses.

A block that fails here runs op by op, and the ops name whatever is wrong with it.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from ....compat import below_autograd_obstacle
from ....ops import disentangled, hand_offs, routing
from ....ops.arguments import autocast_dtype
from ....ops.attention import MAX_HEAD_DIM, MAX_REACH, reach_of
from ....ops.layer_norm import MAX_WIDTH
from ....ops.library import needs_dispatcher, trains
from ...plan import (
    BRANCH,
    HIDDEN,
    KEYS,
    MEMORY,
    POSITIONS,
    RESIDUAL,
    Activate,
    AddNorm,
    Attend,
    Block,
    LowRank,
    Op,
    Project,
    Rotate,
    Slot,
    Value,
)
from ...weights import are_alike, heights
from ..table import Frame
from .attention import hand_off


def _are_vectors(slots: Iterable[Slot | None], weights: Sequence[Tensor], size: int) -> bool:
    vectors = [weights[slot] for slot in slots if slot is not None]
    return all(vector.shape == (size,) and vector.is_contiguous() for vector in vectors)


def _fits(op: Op, weights: Sequence[Tensor], widths: dict[Value, int], parts: list[int]) -> bool:
    """Whether the op's operands have the sizes that it expects.

    It updates `widths`, and `parts`, which has the width of each result of the last Project.
    """
    if isinstance(op, Project):
        parts[:] = heights(op, weights)
        first, end = op.rows or (0, sum(parts))
        widths[op.outs[0]] = end - first
        covered = op.rows is None or op.x != MEMORY or end == parts[0]
        biased = all(_are_vectors([b], weights, n) for (_, b), n in zip(op.linears, parts))
        return covered and biased and are_alike([weights[weight] for weight, _ in op.linears])
    if isinstance(op, LowRank):
        downs = [weights[adapter.down] for adapter in op.adapters]
        ups = [weights[adapter.up] for adapter in op.adapters]
        ranks = [down.shape[0] for down in downs]
        width, outs = downs[0].shape[-1], [parts[adapter.linear] for adapter in op.adapters]
        expected = [(rank, width) for rank in ranks] + [*zip(outs, ranks)]
        return [x.shape for x in downs + ups] == expected and 0 < width <= MAX_WIDTH and all(ranks)
    if isinstance(op, Rotate):
        norms = _are_vectors((op.norms or ())[:2], weights, op.head_dim)
        return (
            norms
            and op.head_dim % 2 == 0
            and widths[BRANCH] == (op.heads + 2 * op.kv_heads) * op.head_dim
        )
    if isinstance(op, Attend):
        given, inner = widths[BRANCH], op.heads * op.head_dim
        widths[BRANCH] = inner
        if op.cross:
            return (given, widths[KEYS], op.kv_heads) == (inner, 2 * inner, op.heads)
        if op.disentangled is not None:
            return (given, widths.pop(POSITIONS, 0)) == (3 * inner, sum(op.disentangled) * inner)
        whole_groups = op.kv_heads > 0 and op.heads % op.kv_heads == 0
        return whole_groups and given == inner + 2 * op.kv_heads * op.head_dim
    if isinstance(op, Activate) and op.gated:
        widths[BRANCH], odd = divmod(widths[BRANCH], 2)
        return not odd
    if isinstance(op, AddNorm):
        slots, width = (op.scale, *(op.norm or ())[:2]), widths[RESIDUAL]
        return widths[op.x] == width and _are_vectors(slots, weights, width)
    return True


def misfit(block: Block, weights: Sequence[Tensor]) -> str | None:
    if not any(isinstance(op, Project) for op in block.ops):
        return "it has no matmul"
    own = [weights[slot] for slot in block.slots]
    like, width = own[0], own[0].shape[-1]
    if any(type(weight) not in (nn.Parameter, Tensor) for weight in own):
        return "a weight is a subclass of Tensor"
    base = [weights[slot] for slot in block.base_slots]
    if len({weight.device for weight in own}) > 1 or len({weight.dtype for weight in base}) > 1:
        return "its weights differ in dtype or device"
    for slots in [op.slots for op in block.ops if isinstance(op, LowRank)]:
        if {weights[slot].dtype for slot in slots} not in ({like.dtype}, {torch.float32}):
            return "its adapters are neither in float32 nor in the dtype of their base"
    if like.dtype not in routing.KERNEL_DTYPES or not 0 < width <= MAX_WIDTH:
        return f"the kernels do not take {like.dtype} at a width of {width}"
    widths = {RESIDUAL: width, HIDDEN: width}
    parts: list[int] = []
    for op in block.ops:
        dropout = getattr(op, "dropout", None)
        if dropout is not None and not 0 < dropout.rate <= 1:
            return f"a dropout rate is {dropout.rate}"
        if isinstance(op, Attend) and not (0 < op.head_dim <= MAX_HEAD_DIM and op.scale > 0):
            return f"the kernels take heads of 1 to {MAX_HEAD_DIM}, and a positive scale"
        if (
            isinstance(op, Attend)
            and op.disentangled
            and (reason := disentangled.head_limit(op.head_dim))
        ):
            return reason
        if not _fits(op, weights, widths, parts):
            return f"a weight of {op.name} has an unusual shape or layout"
    return None


def may_hand_off(x: Tensor, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and hand_offs.are_open(x)


def _trains_on_sdpa(blocks: Sequence[Block], frame: Frame) -> bool:
    """Torch's SDPA has its backward in autograd, and not on our tape."""
    x, context = frame[RESIDUAL], frame.context
    kinds = {
        (op.cross, op.head_dim, op.window): op
        for block in blocks
        for op in block.ops
        if type(op) is Attend and op.dropout is None
    }
    return any(
        hand_off(op, context, x, context.source(x, op.cross).shape[:-1].numel(), training=True)
        for op in kinds.values()
    )


def _is_disentangled(blocks: Sequence[Block]) -> bool:
    return any(type(op) is Attend and op.disentangled for op in blocks[0].ops)


def obstacle(blocks: Sequence[Block], frame: Frame) -> str | None:
    x, context, like = frame[RESIDUAL], frame.context, frame.bound.weights[blocks[0].slots.start]
    memory = context.source(x, cross=True)
    if context.request.maps is not None or context.cache is not None:
        return "attention weights were asked for, or a cache is in use"
    if needs_dispatcher(x):
        return "a compiler or a dispatch mode has to see each op"
    if reason := routing.obstacle(x) or routing.obstacle(memory, cuda_cpp=True):
        return reason
    if reason := below_autograd_obstacle():
        return reason
    if not (x.numel() and memory.numel() and x.shape[-1] == like.shape[-1]):
        return "the input is empty, or has another width than the weights"
    if not x.device == memory.device == like.device:
        return "the input and the weights are on different devices"
    if trains(context.layout.keys.mask) or trains(context.key_layout(True).keys.mask):
        return "a mask requires a gradient"
    if _is_disentangled(blocks) and (reason := disentangled.device_limit(x)):
        return reason
    if reach_of(context.distances) > MAX_REACH:
        return f"the bias by distance reaches further than {MAX_REACH}"
    low = autocast_dtype(x)
    if like.dtype not in (low, torch.float32) if low else not x.dtype is memory.dtype is like.dtype:
        return "the input and the weights differ in dtype"
    if low is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return "with allow_fp16_accumulation, cuBLAS refuses to write float32 gradients"
    unmasked = context.layout.starts is None  # packed sequences are never handed off
    if unmasked and torch.is_grad_enabled() and may_hand_off(x, low or x.dtype):
        handed_off = _trains_on_sdpa(blocks, frame)
        return "a tuned table hands its attention to torch" if handed_off else None
    return None
