"""Running each layer as one autograd node, which is what keeps the host ahead of the GPU.

A node for the whole stack would be cheaper still, but DDP could then start no reduction before the
last gradient. Between steps travel `residual`, and `hidden` for the next product: that is in
autocast's dtype, and has a gradient of its own, which the norm's backward kernel adds for free.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..compat import below_autograd
from ..ops import hand_offs, routing
from ..ops.arguments import autocast_dtype
from ..ops.attention import MAX_REACH, reach_of
from ..ops.layer_norm import NO_NORM
from ..ops.library import first_order, needs_dispatcher, trains
from . import fused_parts as parts
from .context import Context
from .fused_parts import Gradients, Run, SavedAttention, SavedFeedForward, SavedNorm, Wanted
from .spec import Attention, Linear, Operands, input_projections
from .steps import Step, draw_step_seeds
from .weights import join


def product_dtype(operands: Operands | None, x: Tensor, context: Context) -> torch.dtype | None:
    """The dtype of the matrix products, if layers with these operands can take this route."""
    if operands is None or context.maps is not None or context.cache is not None:
        return None
    memory = context.source(x, cross=True)
    if needs_dispatcher(x) or routing.obstacle(x) or routing.obstacle(memory, cuda_cpp=True):
        return None
    if not (x.numel() and memory.numel() and x.shape[-1] == operands.width):
        return None
    if not x.device == memory.device == operands.device:
        return None
    if trains(context.keys(False).mask) or trains(context.keys(True).mask):
        return None
    if reach_of(context.distances) > MAX_REACH:
        return None
    low = autocast_dtype(x)
    if low is None:
        return x.dtype if x.dtype is memory.dtype is operands.dtype else None
    if low is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return None  # cuBLAS then refuses to write float32
    return low if operands.dtype in (low, torch.float32) else None


HandOffs = dict[int, hand_offs.Rule]  # by the id of an `Attention`


def find_hand_offs(
    layers: Sequence[Sequence[Step]], x: Tensor, context: Context, dtype: Any
) -> HandOffs:
    """The attentions that torch's SDPA should take. It trains on the stepwise route."""
    plain = [context.keys(cross).is_plain() for cross in (False, True)]
    if True not in plain or dtype.itemsize != 2 or not hand_offs.are_open(x):
        return {}
    rows = [context.source(x, cross).shape[:-1].numel() for cross in (False, True)]
    found, rule_for = {}, partial(hand_offs.for_attention, x=x, training=torch.is_grad_enabled())
    rules: dict[tuple[int, int], hand_offs.Rule | None] = {}  # layers are mostly alike
    lengths = [min(rows[0], keys) // context.layout.sequences for keys in rows]
    for part in [step.branch for layer in layers for step in layer]:
        if type(part) is Attention and plain[part.cross] and not part.dropout:
            size = cast(Linear, part.out).weight.shape[1] // part.heads, lengths[part.cross]
            if size not in rules:
                rules[size] = rule_for(*size)
            if part.window is None and (rule := rules[size]):
                found[id(part)] = rule
    return found


class _Inputs(NamedTuple):
    """What the layers of a run read. Backward holds none of it, and has the saved tensors."""

    run: Run
    full: torch.dtype  # of a norm's output
    weights: Any  # an iterator over each branch's weight, bias and output weight, in `run.dtype`
    seeds: Any  # an iterator over each step's seeds
    keys: list[Any]  # of self-attention and of cross-attention, from `split_visibility`
    memory: Tensor | None  # as a matrix in `run.dtype`
    memory_trains: bool
    distances_train: bool
    handed_off: HandOffs


class _Record(NamedTuple):
    """What backward has to know of a step, beyond its saved tensors."""

    step: Step
    keys: Any  # of an attention
    wanted: Any  # of a branch
    hidden_was_given: bool
    shape: torch.Size
    out_dtype: torch.dtype | None  # of the gradient of the branch's output; None if none is needed
    residual_dtype: torch.dtype | None
    vectors: tuple[bool, ...]  # whether the norm's weight and bias, the last bias and scale train


def _parameters(step: Any) -> tuple[Any, ...]:
    """In the order in which `_backward` gives their gradients."""
    weight, bias, _, _, _ = step.norm or NO_NORM
    if step.branch is None:
        return weight, bias
    weights, biases = zip(*input_projections(step.branch))
    return *weights, *biases, *step.branch.out, step.scale, weight, bias


def _wanted(branch: Any, upstream: bool, inputs: _Inputs) -> Wanted:
    weight = bias = False
    for part in input_projections(branch):
        weight, bias = weight or part.weight.requires_grad, bias or trains(part.bias)
    attends = type(branch) is Attention
    memory = inputs.memory_trains and attends and branch.cross
    distances = inputs.distances_train and attends and not branch.cross
    return Wanted(upstream, memory, weight, bias, branch.out.weight.requires_grad, distances)


def _forward(
    inputs: _Inputs, steps: Any, shape: Any, hidden: Any, residual: Any, ctx: Any = None
) -> tuple[Tensor | None, Tensor]:
    """`shape` is that of the stack's output, for the last layer. With `ctx`, it saves."""
    run, _, weights, seeds, all_keys, memory, _, _, handed_off = inputs
    training, records = ctx is not None, []
    saved: list[Tensor | None] = []
    upstream = training and residual.requires_grad  # whether anything before a step trains
    for step, (branch_seed, seed) in zip(steps, seeds):
        branch, p, norm, pre_norm, following, rows, _, scale = step
        kept: Any = None
        keys = wanted = out_bias = added = None
        out, seed = residual, seed if p else None
        if branch is not None:
            x = residual.to(run.dtype) if hidden is None else hidden
            weight, bias, out_weight = next(weights), next(weights), next(weights)
            branch_seed = branch_seed if branch.dropout else None
            wanted = _wanted(branch, upstream, inputs) if training else None
            if type(branch) is Attention:
                keys, masks = all_keys[branch.cross]
                out, kept = parts.attention_forward(
                    run, branch, keys, masks, weight, bias, out_weight,
                    x, memory if branch.cross else None, rows, branch_seed, wanted,
                    id(branch) in handed_off,
                )  # fmt: skip
            else:
                out, kept = parts.feed_forward_forward(
                    run, branch, weight, bias, out_weight, x, branch_seed, wanted
                )
            out_bias = branch.out.bias
            added = residual if rows is None else residual.index_select(0, rows)

        full = run.stored if norm is not None and norm.rms else inputs.full
        y_dtype = None if norm is None else full if following is None else run.dtype
        copy_dtype = None if pre_norm or y_dtype in (None, full) else full
        keep_sum = added is not None and (training or pre_norm or norm is None)
        norm = norm or NO_NORM
        y, y_copy, total, stats = parts.add_norm_forward(
            run, out, out_bias, scale, p, seed, added, norm, y_dtype, copy_dtype, keep_sum
        )
        total = residual if added is None else total

        if training:
            into_branch = upstream if wanted is None else True in wanted
            vectors = (trains(norm.weight), trains(norm.bias), trains(out_bias), trains(scale))
            records.append(_Record(
                step, keys, wanted, hidden is not None, out.shape,
                out.dtype if into_branch else None,
                added.dtype if upstream and added is not None else None, vectors,
            ))  # fmt: skip
            saved += kept or ()
            scaled = (out, out_bias, scale) if vectors[3] else (None, None, scale)
            saved += SavedNorm(None if y is None else total, stats, norm.weight, seed, *scaled)
            upstream = into_branch or True in vectors

        hidden = None if following is None else y
        if pre_norm or y is None:
            residual = total
        elif y_copy is None:  # an alias still gets a gradient of its own
            residual = y.detach() if training and hidden is not None else y
        else:
            residual = y_copy
    if training:
        ctx.run, ctx.records = run, records
        ctx.save_for_backward(*saved)
    # Here autograd does not see the view. FSDP would object to one as a layer's output.
    return hidden, residual if shape is None else residual.view(shape)


def _pop(saved: list[Any], kind: Any) -> Any:
    """The last of the saved tensors, under their names again."""
    count = len(kind.__annotations__)
    found, saved[-count:] = kind(*saved[-count:]), ()
    return found


def _backward(ctx: Any, saved: list[Any], d_hidden: Any, d_residual: Any) -> tuple[Any, ...]:
    """The gradients of `hidden`, `residual`, the memory, the distances and all `_parameters`."""
    run, d_memory, d_distances = ctx.run, None, None
    grads: tuple[Tensor | None, ...] = ()
    d_residual = d_residual.contiguous()
    for record in reversed(ctx.records):
        branch, p, norm, pre_norm, following, rows, _, _ = record.step
        # The gradients of the norm's output, of its copy, and of the sum.
        if following is not None:
            incoming = (d_hidden, None, d_residual) if pre_norm else (d_hidden, d_residual, None)
        else:
            incoming = (None, None, d_residual) if norm is None else (d_residual, None, None)
        d_out = d_hidden = d_residual = None
        d_vectors: Sequence[Tensor | None] = (None,) * len(record.vectors)
        kept = _pop(saved, SavedNorm)
        if record.out_dtype is not None or True in record.vectors:
            d_out, d_residual, *d_vectors = parts.add_norm_backward(
                run, record.shape, incoming, kept, p, norm is not None and norm.rms,
                record.out_dtype, record.residual_dtype, record.vectors,
            )  # fmt: skip
        d_norm_weight, d_norm_bias, d_out_bias, d_scale = d_vectors
        if branch is None:
            d_residual, grads = d_out, (d_norm_weight, d_norm_bias, *grads)
            continue

        attends = type(branch) is Attention
        kept = _pop(saved, SavedAttention if attends else SavedFeedForward)
        if d_out is None:
            own = Gradients()
        elif attends:
            own = parts.attention_backward(run, branch, record.keys, record.wanted, kept, d_out)
        else:
            own = parts.feed_forward_backward(run, branch, record.wanted, kept, d_out)
        if own.memory is not None:
            d_memory = own.memory if d_memory is None else d_memory + own.memory
        if own.distances is not None:
            d_distances = own.distances  # a layer has one self-attention
        if own.x is not None and rows is not None:
            d_residual = d_residual.new_zeros(own.x.shape).index_copy_(0, rows, d_residual)
        if record.hidden_was_given:
            d_hidden = own.x
        elif own.x is not None:
            d_residual = d_residual + own.x
        firsts: Sequence[Tensor | None] = (own.weight, own.bias)
        if len(joined := input_projections(branch)) > 1:
            firsts = _shares(joined, own.weight, own.bias)
        grads = (*firsts, own.out_weight, d_out_bias, d_scale, d_norm_weight, d_norm_bias, *grads)
    return d_hidden, d_residual, d_memory, d_distances, *grads


def _shares(joined: Sequence[Any], d_weight: Any, d_bias: Any) -> list[Tensor | None]:
    """The gradients of the weights, and then of the biases, of Linears that ran as one."""
    count, sizes = len(joined), [joined[0].weight.shape[0]] * len(joined)
    weights = [None] * count if d_weight is None else d_weight.split_with_sizes(sizes)
    biases = [None] * count if d_bias is None else d_bias.split_with_sizes(sizes)
    return [*weights, *[None if part.bias is None else d for part, d in zip(joined, biases)]]


class FusedLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: _Inputs, steps: Sequence[Step], shape: Any,
        hidden: Tensor | None, residual: Tensor, memory: Tensor | None, distances: Tensor | None,
        *parameters: Tensor | None,
    ) -> tuple[Tensor | None, Tensor]:  # fmt: skip
        with below_autograd():
            return _forward(inputs, steps, shape, hidden, residual, ctx)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_hidden: Any, d_residual: Tensor) -> tuple[Tensor | None, ...]:
        saved = [*ctx.saved_tensors]  # under checkpointing, this runs the forward pass again
        with below_autograd():
            return None, None, None, *_backward(ctx, saved, d_hidden, d_residual)


def _note(part: Any, op: str, path: str, reason: str = "") -> None:
    """`explain` finds the module through this frame's first argument."""
    routing.note(op, path, reason)


def _explain(steps: Sequence[Step], handed_off: HandOffs) -> None:
    for step in steps:
        if type(step.branch) is Attention:
            if step.branch.rotation is not None:
                _note(step.branch, "rotary", "triton")
            if rule := handed_off.get(id(step.branch)):
                _note(step.branch, "attention", "reference", hand_offs.reason(rule))
            else:
                _note(step.branch, "attention", "triton")
        elif step.branch is not None:
            _note(step.branch, "bias_activation", "cuda")
        _note(step.norm, "add_norm", "triton")


def _product_weights(steps: Sequence[Any], dtype: torch.dtype | None) -> list[Tensor | None]:
    groups: list[Sequence[Any]] = []
    for branch in filter(None, [step.branch for step in steps]):
        weights, biases = zip(*input_projections(branch))
        # The plain activation's kernel adds the bias, and reads it as it is stored.
        in_product = type(branch) is Attention or branch.gated
        groups += weights, biases if in_product else (None,), (branch.out.weight,)
    return join(groups, dtype)


def run_layers(
    layers: Sequence[Sequence[Step]], x: Tensor, context: Context, dtype: Any, operands: Any,
    handed_off: HandOffs,
) -> Tensor:  # fmt: skip
    """Given the dtype that `product_dtype` found for the layers' `operands`."""
    if x.get_device() != torch.cuda.current_device():
        with torch.cuda.device(x.device):
            return run_layers(layers, x, context, dtype, operands, handed_off)
    steps, layout = [step for layer in layers for step in layer], context.layout
    if routing.observers:
        _explain(steps, handed_off)
    memory = None if context.memory is None else context.memory.x.flatten(0, -2)
    with below_autograd():
        weights = _product_weights(steps, None if dtype is operands.dtype else dtype)
        seeds = draw_step_seeds(steps, x.device)
    inputs = _Inputs(
        Run(x.device, dtype, operands.dtype),
        torch.float32 if torch.is_autocast_enabled("cuda") else dtype,
        iter(weights),
        iter(seeds),
        [parts.split_visibility(context.keys(c), layout) for c in (False, True)],
        None if memory is None else memory.detach().to(dtype),
        trains(memory),
        trains(context.distances),
        handed_off,
    )
    whole = x.dim() > 2 and all(step.rows is None for step in steps)
    hidden, residual, training = None, x.flatten(0, -2).contiguous(), torch.is_grad_enabled()
    for layer in layers:
        shape = x.shape if whole and layer is layers[-1] else None
        if training:
            parameters = [parameter for step in layer for parameter in _parameters(step)]
            hidden, residual = FusedLayer.apply(
                inputs, layer, shape, hidden, residual, memory, context.distances, *parameters
            )
        else:
            with below_autograd():
                hidden, residual = _forward(inputs, layer, shape, hidden, residual)
    return residual
