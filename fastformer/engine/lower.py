"""From a spec to a plan. This turns layers into ops, so no back end knows what a layer is.

It cuts a stack where the kernels cut it. A branch's last bias, the dropout, the residual add and
the norm that follows are one op. In a pre-norm stack, the norm that follows is the next sublayer's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import spec
from .plan import (
    BRANCH,
    DROPPED_MEMORY,
    GATE,
    HIDDEN,
    KEYS,
    MEMORY,
    ON_MEMORY,
    POSITION_KEYS,
    POSITIONS,
    RESIDUAL,
    VALUES,
    Activate,
    AdapterSlots,
    AddNorm,
    Attend,
    Block,
    Call,
    Drop,
    Dropout,
    HeadNorms,
    LinearSlots,
    LowRank,
    NormSlots,
    Op,
    Plan,
    Project,
    Rotate,
    Select,
    Slot,
    Terms,
    Value,
)
from .spec import (
    Adapted,
    Attention,
    Called,
    FeedForward,
    Layer,
    Linear,
    Norm,
    StackSpec,
    Sublayer,
    Weight,
)


class Variant(NamedTuple):
    """What a call may ask for that changes the plan.

    `rows`, `states` and `checkpoints` leave each dropout's site as it is, and so its mask.
    """

    rows: bool = False  # only the request's rows of the output are read
    states: bool = False  # each layer's output is read
    checkpoints: bool = False  # layers that have a checkpoint use it
    dropout: bool = True  # a search turns it off, whatever mode the model is in
    skipped: tuple[int, ...] | None = None  # under layer drop, the layers that are left out
    merges: bool = False  # a frozen model adds its adapters to its copies of the weights
    outer_bias: bool = False  # for a lone layer: the stack that calls it has a position bias


class Lowered(NamedTuple):
    """A plan, and what its slots stand for."""

    plan: Plan
    weights: tuple[Weight | Callable[[], Tensor], ...]
    callables: tuple[Callable[..., Tensor], ...]


class _NextNorm(NamedTuple):
    """The norm that an AddNorm applies, and who reads its output."""

    norm: Norm | None = None
    pre_norm: bool = False
    for_matmul: bool = False


def _reads_by_matmul(branch: spec.Branch) -> bool:
    if isinstance(branch, Called):
        return False
    return not any(isinstance(part, Called) for part in spec.input_projections(branch))


def attend_op(part: Attention) -> Attend:
    """As a lone attention module runs it. A stack gives it a name, a number and a dropout site."""
    scale = max(part.head_dim, 1) ** -0.5 if part.scale is None else float(part.scale)
    dropout = Dropout(float(part.dropout), 0, False) if part.dropout else None
    sizes = (part.heads, part.kv_heads, part.head_dim)
    return Attend("", 0, *sizes, scale, cross=part.cross, dropout=dropout, window=part.window)


class _Lowering:
    def __init__(self, stack: StackSpec, variant: Variant, names: Mapping[int, str]) -> None:
        self.stack, self.variant, self.names = stack, variant, names
        self.weights: list[Weight | Callable[[], Tensor]] = []
        self.callables: list[Callable[..., Tensor]] = []
        self.blocks: list[Block] = []
        self.ops: list[Op] = []  # of the block that is being filled
        self.first_slot = self.projects = self.adapted = self.attends = self.sites = 0
        self.hidden_is_ready = False  # whether the last op left the next branch's input in HIDDEN
        self.selected = False

    def name(self, module: object) -> str:
        return self.names.get(id(module), "") if self.names else ""

    def slot(self, weight: Weight | Callable[[], Tensor]) -> Slot:
        self.weights.append(weight)
        return len(self.weights) - 1

    def optional_slot(self, weight: Weight | None) -> Slot | None:
        return None if weight is None else self.slot(weight)

    def callable_slot(self, function: Callable[..., Tensor]) -> Slot:
        self.callables.append(function)
        return len(self.callables) - 1

    def dropout(self, rate: spec.Dropout) -> Dropout | None:
        if isinstance(rate, Called) or rate == 0 or not self.variant.dropout:
            return None
        self.sites += 1
        return Dropout(float(rate), self.sites - 1, self.selected)

    def end_block(self, layer: Layer | None) -> None:
        block = Block(tuple(self.ops), range(self.first_slot, len(self.weights)), layer is not None)
        if layer is not None:
            checkpoint = self.checkpoint_of(layer)
            slot = None if checkpoint is None else self.callable_slot(checkpoint)
            block = block._replace(checkpoint=slot)
        self.blocks.append(block)
        self.ops, self.first_slot = [], len(self.weights)

    def end_layer(self, layer: Layer) -> None:
        self.end_block(layer)
        if layer.epilogue is not None:
            self.call(layer.epilogue, "epilogue", RESIDUAL, RESIDUAL)
            self.end_block(None)
        self.blocks[-1] = self.blocks[-1]._replace(is_state=self.variant.states)

    def call(
        self, part: Called, role: str, x: Value, out: Value, cast: torch.dtype | None = None
    ) -> None:
        name = self.name(part.function if part.module is None else part.module)
        noun = {"linear": "projection", "add_norm": "norm"}.get(role, role)
        reason = part.reason or f"the {noun} is custom or has hooks"
        whole = role in ("layer", "sublayer", "attention", "epilogue")
        slot = self.callable_slot(part.function)
        self.ops.append(Call(name, x, out, slot, role, reason, whole, cast))

    def name_of(self, part: spec.Projection) -> str:
        return self.name(part.weight.module if isinstance(part, Linear) else part.function)

    def linear_slots(self, part: Linear | Adapted) -> LinearSlots:
        linear = part.base if isinstance(part, Adapted) else part
        return LinearSlots(self.slot(linear.weight), self.optional_slot(linear.bias))

    def matmul(self, name: str, x: Value, linears: list[LinearSlots], outs: list[Value]) -> Project:
        self.projects += 1
        return Project(name, self.projects - 1, x, tuple(linears), tuple(outs), False)

    def low_ranks(self, op: Project, parts: Sequence[Linear | Adapted]) -> list[Op]:
        """The Project, and then the ops of its adapters."""
        merged: list[tuple[AdapterSlots, float]] = []
        groups: dict[tuple[float, Dropout | None], list[AdapterSlots]] = {}
        for index, part in enumerate(parts):
            for down, up, scale, rate in part.adapters if isinstance(part, Adapted) else ():
                slots, dropout = (
                    AdapterSlots(index, self.slot(down), self.slot(up)),
                    self.dropout(rate),
                )
                if dropout is None and self.variant.merges:
                    merged.append((slots, scale))
                    continue
                # Each dropout has a site of its own, so only adapters without one are grouped.
                dropout = None if dropout is None else dropout._replace(of_memory=op.x in ON_MEMORY)
                groups.setdefault((scale, dropout), []).append(slots)
        ops: list[Op] = [op._replace(has_adapters=bool(groups), merged=tuple(merged))]
        for (scale, dropout), members in groups.items():
            name = self.name_of(parts[members[0].linear])
            ops.append(LowRank(name, self.adapted, op.x, op.outs, tuple(members), scale, dropout))
            self.adapted += 1
        return ops

    def project(self, parts: tuple[spec.Projection, ...], x: Value, outs: list[Value]) -> None:
        """Linears of one input are one op, unless one of them has to be called."""
        linears = [part for part in parts if not isinstance(part, Called)]
        if len(linears) == len(parts):
            slots = [self.linear_slots(linear) for linear in linears]
            op = self.matmul(self.name_of(linears[0]), x, slots, outs[: len(slots)])
            self.ops += self.low_ranks(op, linears)
            return
        for part, out in zip(parts, outs):
            if isinstance(part, Called):
                self.call(part, "linear", x, out)
            else:
                self.project((part,), x, [out])

    def project_alone(
        self, part: spec.Projection, x: Value, bias_may_wait: bool, cast: torch.dtype | None = None
    ) -> None:
        if isinstance(part, Called):
            self.call(part, "linear", x, BRANCH, cast)
            return
        op = self.matmul(self.name_of(part), x, [self.linear_slots(part)], [BRANCH])
        self.ops += self.low_ranks(op._replace(bias_may_wait=bias_may_wait, cast=cast), [part])

    def project_across(self, part: Attention, x: Value) -> None:
        """Queries from `x`, and keys and values from the memory."""
        stacked = part.inputs[0]
        if len(part.inputs) > 1 or not isinstance(stacked, Linear):
            self.project(part.inputs[:1], x, [BRANCH])
            self.project(part.inputs[1:], MEMORY, [KEYS, VALUES])
            return
        name, slots = self.name(part.module), [self.linear_slots(stacked)]
        queries, end = part.heads * part.head_dim, (part.heads + 2 * part.kv_heads) * part.head_dim
        self.ops.append(self.matmul(name, x, slots, [BRANCH])._replace(rows=(0, queries)))
        self.ops.append(self.matmul(name, MEMORY, slots, [KEYS])._replace(rows=(queries, end)))

    def head_norms(self, queries: Norm, keys: Norm) -> HeadNorms:
        assert queries.weight and keys.weight and queries.rms and queries[2:] == keys[2:]
        return HeadNorms(
            self.slot(queries.weight), self.slot(keys.weight), float(keys.eps), keys.offset
        )

    def project_positions(self, part: spec.RelativePositions, name: str) -> Terms:
        x, parts = MEMORY, tuple(one for one in (part.queries, part.keys) if one is not None)
        if parts and (dropout := self.dropout(part.dropout)) is not None:
            self.ops.append(Drop(name, dropout._replace(of_memory=True)))
            x = DROPPED_MEMORY
        if parts:
            self.project(parts, x, [POSITIONS, POSITION_KEYS])
        return Terms(part.queries is not None, part.keys is not None)

    def attention(self, part: Attention, x: Value) -> None:
        """Up to its output projection."""
        name, sizes = self.name(part.module), (part.heads, part.kv_heads, part.head_dim)
        if part.cross:
            self.project_across(part, x)
        else:
            self.project(part.inputs, x, [BRANCH, KEYS, VALUES])
        if part.rotary is not None:
            norms = None if part.head_norms is None else self.head_norms(*part.head_norms)
            self.ops.append(Rotate(name, part.rotary, *sizes, norms))
        terms = None if part.relative is None else self.project_positions(part.relative, name)
        biased = self.stack.position_bias is not None or self.variant.outer_bias
        op = attend_op(part)._replace(
            name=name,
            number=self.attends,
            dropout=self.dropout(part.dropout),
            position_bias=biased and not part.cross,
            disentangled=terms,
        )
        self.ops.append(op)
        self.attends += 1

    def feed_forward(self, part: FeedForward, x: Value) -> None:
        """Up to its way down."""
        gated, function = part.holds_gate or part.gate is not None, part.activation
        if gated:
            self.project(spec.input_projections(part), x, [BRANCH, GATE])
        else:
            self.project_alone(part.up, x, bias_may_wait=isinstance(function, str))
        op = Activate(
            self.name_of(part.up),
            function if isinstance(function, str) else "",
            gated=gated,
            dropout=self.dropout(part.dropout),
            custom=None if isinstance(function, str) else self.callable_slot(function.function),
            recomputable=not (isinstance(part.down, Called) or isinstance(part.dropout, Called)),
        )
        self.ops.append(op)
        if isinstance(part.dropout, Called):
            self.call(part.dropout, "dropout", BRANCH, BRANCH)

    def add_norm(self, x: Value, following: _NextNorm, name: str = "") -> AddNorm:
        """The caller sets any options. A branch is added to the residual."""
        norm, slots = following.norm, None
        if norm is not None:
            name = self.name(norm.module)
            weight, bias = self.optional_slot(norm.weight), self.optional_slot(norm.bias)
            slots = NormSlots(weight, bias, float(norm.eps))
        self.hidden_is_ready = following.pre_norm or following.for_matmul
        return AddNorm(
            name,
            x,
            out=RESIDUAL,
            adds=x == BRANCH,
            norm=slots,
            pre_norm=following.pre_norm,
            for_matmul=following.for_matmul,
            rms=norm is not None and norm.rms,
            offset=norm is not None and norm.offset,
        )

    def branch_input(self, sublayer: Sublayer) -> Value:
        norm = sublayer.norm
        if self.hidden_is_ready:
            return HIDDEN
        if not sublayer.norm_first or norm is None:
            return RESIDUAL
        if isinstance(norm, Called):
            self.call(norm, "add_norm", RESIDUAL, HIDDEN)
        else:
            for_matmul = _reads_by_matmul(sublayer.branch)
            self.ops.append(self.add_norm(RESIDUAL, _NextNorm(norm, True, for_matmul)))
        return HIDDEN

    def select(self, *values: Value) -> None:
        self.ops.append(Select("", values))
        self.selected = True

    def sublayer(self, sublayer: Sublayer, following: _NextNorm, narrows: bool) -> None:
        branch, x = sublayer.branch, self.branch_input(sublayer)
        bias_may_wait = not isinstance(sublayer.dropout, Called) and sublayer.branch_norm is None
        if isinstance(branch, Called):
            self.call(branch, "attention" if branch.reason else "sublayer", x, BRANCH)
        elif isinstance(branch, Attention):
            self.attention(branch, x)
            if narrows:  # all that follows works row by row
                self.select(BRANCH, RESIDUAL)
            self.project_alone(branch.out, BRANCH, bias_may_wait)
        else:
            self.feed_forward(branch, x)
            self.project_alone(branch.down, BRANCH, bias_may_wait, branch.down_dtype)

        if isinstance(sublayer.branch_norm, Called):
            self.call(sublayer.branch_norm, "add_norm", BRANCH, BRANCH)
        elif sublayer.branch_norm is not None:
            only_norms = self.add_norm(BRANCH, _NextNorm(sublayer.branch_norm))
            self.ops.append(only_norms._replace(out=BRANCH, adds=False))
        name, scale = self.ops[-1].name, self.optional_slot(sublayer.scale)
        if isinstance(sublayer.dropout, Called):
            if scale is not None:
                only_scales = self.add_norm(BRANCH, _NextNorm(), name)
                self.ops.append(only_scales._replace(out=BRANCH, adds=False, scale=scale))
                scale = None
            self.call(sublayer.dropout, "dropout", BRANCH, BRANCH)
        op, dropout = self.add_norm(BRANCH, following, name), self.dropout(sublayer.dropout)
        self.ops.append(op._replace(dropout=dropout, scale=scale, clamp=sublayer.clamp))
        if not sublayer.norm_first and isinstance(sublayer.norm, Called):
            self.call(sublayer.norm, "add_norm", RESIDUAL, RESIDUAL)

    def layer(
        self, layer: Layer, after: Sublayer | None, final: Norm | None, narrows: bool
    ) -> None:
        """`after` is the next layer's first sublayer, if this layer may prepare its input.

        `final` is the stack's norm, if this layer is to apply it. With `narrows`, only the
        request's rows go on from its last attention.
        """
        sublayers, narrowed = layer.sublayers, -1
        for index, one in enumerate(sublayers):
            if narrows and isinstance(one.branch, Attention):
                narrowed = index
        for index, one in enumerate(sublayers):
            ends = index + 1 == len(sublayers)
            following = _norm_after(one, after if ends else sublayers[index + 1])
            if ends and final is not None and one.norm_first:
                following, final = _NextNorm(final), None
            self.sublayer(one, following, index == narrowed)
        if final is not None:
            self.ops.append(self.add_norm(RESIDUAL, _NextNorm(final)))

    def finish(self, norm: Norm | Called | None) -> None:
        """What follows the layers."""
        if isinstance(norm, Called):
            self.call(norm, "add_norm", RESIDUAL, RESIDUAL)
        elif norm is not None:
            self.ops.append(self.add_norm(RESIDUAL, _NextNorm(norm)))
        if isinstance(self.stack.dropout, Called):
            self.call(self.stack.dropout, "dropout", RESIDUAL, RESIDUAL)
        elif (dropout := self.dropout(self.stack.dropout)) is not None:
            self.ops.append(self.add_norm(RESIDUAL, _NextNorm())._replace(dropout=dropout))
        if self.variant.rows and not self.selected:
            self.select(RESIDUAL)
        if self.ops:
            self.end_block(None)

    def checkpoint_of(self, layer: Layer) -> Callable[..., Tensor] | None:
        return layer.checkpoint if self.variant.checkpoints else None

    def stands_alone(self, layer: Layer) -> bool:
        """Whether it takes and gives RESIDUAL alone, and so shares no norm with a neighbour."""
        apart = self.variant.states or self.checkpoint_of(layer) is not None
        return apart or layer.called is not None or layer.epilogue is not None

    def run(self) -> Lowered:
        stack, variant, bias_slots = self.stack, self.variant, None
        if stack.position_bias is not None:
            bias_slots = (self.slot(stack.position_bias.table), self.slot(stack.position_bias[1]))
            self.first_slot = len(self.weights)
        skipped = variant.skipped or ()
        layers = [one for index, one in enumerate(stack.layers) if index not in skipped]
        norm, needs_all_rows = stack.norm, stack.padded_reason or stack.calls_dropout
        may_narrow = variant.rows and not variant.states and not needs_all_rows
        for index, layer in enumerate(layers):
            last, after, final = index + 1 == len(layers), None, None
            if not (last or self.stands_alone(layer) or self.stands_alone(layers[index + 1])):
                after = layers[index + 1].sublayers[0]
            if layer.called is not None:
                self.call(layer.called, "layer", RESIDUAL, RESIDUAL)
            else:
                ends = last and layer.epilogue is None
                if ends and not variant.states and isinstance(norm, Norm):
                    final, norm = norm, None
                self.layer(layer, after, final, narrows=ends and may_narrow)
            self.end_layer(layer)
        self.finish(norm)
        plan = Plan(tuple(self.blocks), self.sites, bias_slots)
        return Lowered(plan, tuple(self.weights), tuple(self.callables))


def _norm_after(sublayer: Sublayer, after: Sublayer | None) -> _NextNorm:
    """The norm that follows a sublayer's residual add, unless it has to be called."""
    alike = after is not None and after.norm_first == sublayer.norm_first
    for_matmul = alike and after is not None and _reads_by_matmul(after.branch)
    if not sublayer.norm_first and isinstance(sublayer.norm, Norm):
        return _NextNorm(sublayer.norm, False, for_matmul)
    if alike and after is not None and after.norm_first and isinstance(after.norm, Norm):
        return _NextNorm(after.norm, True, for_matmul)
    return _NextNorm()


def lower(stack: StackSpec, variant: Variant, root: nn.Module | None = None) -> Lowered:
    """The ops are named by their modules' paths from `root`, if there is one."""
    names = {} if root is None else {id(module): name for name, module in root.named_modules()}
    return _Lowering(stack, variant, names).run()
