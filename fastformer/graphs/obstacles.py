"""Why no graph can stand in for a job.

No answer here depends on which graphs exist. So a checkpoint's two runs of a stack agree.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import compat
from ..engine.backends.kernels.spans import handed_off
from ..engine.backends.table import Bound
from ..engine.plan import Activate, Attend, LowRank
from ..ops import disentangled, routing, turing
from ..ops.attention import MAX_HEAD_DIM
from ..ops.layer_norm import MAX_WIDTH
from .job import Job

# The options of torch's checkpoint that change neither the results nor what is kept.
_PLAIN_OPTIONS = {"use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"}


def _is_too_wide(op: Attend) -> bool:
    return op.head_dim > (disentangled.MAX_HEAD_DIM if op.disentangled else MAX_HEAD_DIM)


def _has_wide_heads(bound: Bound) -> bool:
    return any(type(op) is Attend and _is_too_wide(op) for op in bound.plan.ops)


def pads_sequences(job: Job) -> bool:
    """Whether attention may be torch's, which pads each sequence to the longest."""
    wide = any(one.bound.remember(_has_wide_heads) for one in job.passes)
    return wide or routing.obstacle(job.like) is not None or turing.is_turing(job.like.get_device())


def _drops_beyond_the_kernels(bound: Bound) -> bool:
    ops = bound.plan.ops
    beyond: list[Attend | Activate | LowRank] = []
    adapted = [op for op in ops if type(op) is LowRank]
    beyond += [op for op in adapted if bound.weights[op.adapters[0].down].shape[1] > MAX_WIDTH]
    beyond += [op for op in ops if type(op) is Attend and _is_too_wide(op)]
    beyond += [op for op in ops if type(op) is Activate and op.custom is not None]
    return any(op.dropout is not None for op in beyond)


def _our_dropout_falls_back(job: Job) -> bool:
    bounds, x = [one.bound for one in job.passes if one.bound.plan.seeds], job.like
    if bounds and not (routing.has_all_kernels(x) and x.shape[-1] <= MAX_WIDTH):
        return True
    if bounds and job.passes[-1].stack.spec.is_disentangled and disentangled.device_limit(x):
        return True
    return any(bound.remember(_drops_beyond_the_kernels) for bound in bounds)


def drops_in_torch(job: Job) -> bool:
    """Whether torch draws any mask. It goes by the tensor's shape, where ours go by the token."""
    for one in job.passes:
        if one.stack.spec.calls_dropout:
            return True
        if rules := handed_off(one.bound.plan.blocks, one.context, job.like):
            ops = [op for op in one.bound.plan.ops if type(op) is Attend]
            if any(op.dropout is not None and op.number in rules for op in ops):
                return True
    return _our_dropout_falls_back(job)


def _is_torchs(function: Callable[..., Tensor]) -> bool:
    if isinstance(function, partial) and function.func is checkpoint:
        return not function.args and function.keywords.keys() <= _PLAIN_OPTIONS
    return False


def _checkpoint_obstacle(job: Job) -> str | None:
    layers = [layer for one in job.passes for layer in one.stack.spec.layers]
    functions = {layer.checkpoint for layer in layers if layer.checkpoint is not None}
    if not all(map(_is_torchs, functions)):
        return "a layer's checkpoint is custom, or offloads its inputs"
    reentrant = any(getattr(one, "keywords", {}).get("use_reentrant") for one in functions)
    if reentrant and torch.is_grad_enabled() and not job.passes[0].x.requires_grad:
        return "a reentrant checkpoint gives no gradients, since its input needs none"
    if functions and drops_in_torch(job):
        return "a checkpointed layer has torch's dropout, which a graph could not draw again"
    return None


def obstacle(job: Job) -> str | None:
    stack, _, _, context, _ = job.passes[-1]
    if compat.offloads_activations() or compat.in_dispatch_mode():
        unseen = compat.unseen_recomputation() or compat.dispatch_mode_obstacle()
        return unseen or "offloading or a dispatch mode is on"
    if context.layout.starts is None:
        unseen = compat.hooks_obstacle() or compat.unseen_transforms()
        return unseen or "the batch is not packed"
    if compat.is_replica(stack.module):
        return compat.replica_obstacle() or "DataParallel makes its replicas anew for each call"
    if context.request.states is not None:
        return "hidden states were asked for"
    if any(one.stack.variant.skipped is not None for one in job.passes):
        return "layer drop chooses other layers for each call"
    if not all(one.stack.spec.layers for one in job.passes):
        return "the stack has no layers"
    if not all(len(operand.x) for operand in job.operands):
        return "the batch has no tokens"
    if context.layout.places is not None and _our_dropout_falls_back(job):
        return "torch's dropout has to draw for the padded batch, whose size a graph does not fix"
    return _checkpoint_obstacle(job)
