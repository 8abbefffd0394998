"""Turns a plan's ops into the engine's steps, and checks that the widths of their values agree.

An Activate that follows a Project becomes part of its matmul.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from ..engine import plan
from ..engine.backends.table import Implementation, Table, unsupported
from ..engine.plan import BRANCH, GATE, HIDDEN, KEYS, MEMORY, RESIDUAL, VALUES, Op, Slot, Value
from .matrices import Linear, Matrix, pack_together
from .steps import (
    ABSENT,
    ACTIVATIONS,
    NO_OPERAND,
    ActivateStep,
    AddNormStep,
    AttendStep,
    Axis,
    Buffer,
    MatmulStep,
    Norm,
    Operand,
    RotateStep,
    SelectStep,
    Step,
    Storage,
)


def declined(op: Op) -> str | None:
    """Why the engine cannot run an op, if it cannot."""
    if isinstance(op, plan.Activate) and op.custom is None and op.function not in ACTIVATIONS[1:]:
        return f"it has no activation {op.function!r}"
    return unsupported(op, TABLE)


def _fused_activations(ops: Sequence[Op]) -> dict[int, plan.Activate]:
    """By the number of the Project whose matmul applies them."""
    fused, gate_is_apart = {}, False
    for before, op in pairwise(ops):
        if isinstance(before, plan.Project) and before.outs[0] == GATE:
            gate_is_apart = True
        if isinstance(op, plan.Activate):
            if isinstance(before, plan.Project) and before.outs[0] == BRANCH and not gate_is_apart:
                fused[before.number] = op
            gate_is_apart = False
    return fused


def pack(
    ops: Sequence[Op], linears: Mapping[int, Linear], dtype: torch.dtype = torch.float32
) -> dict[int, Matrix]:
    """Pack Linears for the Projects of `ops`, by their numbers, as float32 or int8.

    Projects that are given the same tensors, as shared layers are, get the same matrix.
    """
    gated = {number for number, op in _fused_activations(ops).items() if op.gated}
    keys = {n: (id(one.weight), id(one.bias), n in gated) for n, one in linears.items()}
    distinct = {key: (linears[number], number in gated) for number, key in keys.items()}
    matrices = dict(zip(distinct, pack_together([*distinct.values()], dtype)))
    return {number: matrices[key] for number, key in keys.items()}


class Vector(NamedTuple):
    """A weight that is read from the live tensor on each call."""

    name: str
    slot: Slot
    width: int


class Assembler:
    """Goes through the ops once. Every step writes a new result, which `schedule` then places.

    With `cached`, attention reads caches, and the Projects of MEMORY are left to the caller.
    """

    def __init__(
        self, ops: Sequence[Op], matrices: Mapping[int, Matrix], width: int, cached: bool = False
    ) -> None:
        if width < 1:
            raise ValueError(f"width is {width}, expected at least 1")
        self.matrices, self.width, self.cached = matrices, width, cached
        self.steps: list[Step] = []
        self.results: list[Buffer] = []
        self.values = {RESIDUAL: self.new(width, Axis.TOKENS)}  # the result that each one holds
        self.inputs = dict(self.values)  # those that are read before they are written
        self.vectors: list[Vector] = []
        self.attends: list[plan.Attend] = []
        self.rotates: list[plan.Rotate] = []
        self.instruction_sets: set[str] = set()
        self._fused = _fused_activations(ops)
        self._set_aside: dict[Value, Matrix] = {}
        self._is_activated = False
        for op in ops:
            self._add(op)

    def new(self, width: int, axis: Axis) -> int:
        self.results.append(Buffer(width, axis, Storage.WHOLE))
        return len(self.results) - 1

    def multiply(self, x: int, matrix: Matrix, function: str = "") -> int:
        out = self.new(matrix.outputs, self.results[x].axis)
        activation = ACTIVATIONS.index(function)
        self.steps.append(MatmulStep(matrix.packed, activation, Operand(x), Operand(out)))
        self.instruction_sets.add(matrix.instruction_set)
        return out

    def _add(self, op: Op) -> None:
        if reason := declined(op):
            raise ValueError(f"{op.name}: {reason}")
        TABLE[type(op)].run(self, op)  # the implementations are methods

    def _read(
        self, op: Op, value: Value, width: int | None = None, axis: Axis | None = None
    ) -> int:
        if value not in self.values:
            if value == HIDDEN:
                self.inputs[value] = self.values[value] = self.new(self.width, Axis.TOKENS)
            elif value == MEMORY and width is not None:
                self.inputs[value] = self.values[value] = self.new(width, Axis.MEMORY)
            else:
                raise ValueError(f"{op.name} reads value {value}, which holds nothing")
        result = self.results[self.values[value]]
        if width not in (None, result.width):
            raise ValueError(f"{op.name} reads a width of {result.width}, expected {width}")
        if axis is not None and axis != result.axis:
            raise ValueError(f"{op.name} reads rows of {result.axis.name}, expected {axis.name}")
        return self.values[value]

    def _vector(self, name: str, slot: Slot | None, width: int) -> int:
        if slot is None:
            return ABSENT
        self.vectors.append(Vector(name, slot, width))
        return len(self.vectors) - 1

    def _project(self, op: plan.Project) -> None:
        matrix, activation = self.matrices[op.number], self._fused.get(op.number)
        if matrix.gated != (activation is not None and activation.gated):
            raise ValueError(f"the matrix of {op.name} was packed for other ops than these")
        if self.cached and op.x == MEMORY:
            self._set_aside[op.outs[0]] = matrix
            return
        x = self._read(op, op.x, matrix.inputs)
        for value in op.outs:
            self.values.pop(value, None)
        self.values[op.outs[0]] = self.multiply(
            x, matrix, activation.function if activation else ""
        )
        self._is_activated = activation is not None

    def _activate(self, op: plan.Activate) -> None:
        if self._is_activated:
            self._is_activated = False
            return
        x = self._read(op, BRANCH)
        width, axis, _ = self.results[x]
        gate = NO_OPERAND
        if op.gated and GATE in self.values:
            gate = Operand(self._read(op, GATE, width, axis))
        elif op.gated:
            width //= 2
            gate = Operand(self._read(op, BRANCH, 2 * width), width)
        self.values.pop(GATE, None)
        self.values[BRANCH] = out = self.new(width, axis)
        self.steps.append(
            ActivateStep(ACTIVATIONS.index(op.function), Operand(x), gate, Operand(out))
        )

    def _add_norm(self, op: plan.AddNorm) -> None:
        x = self._read(op, op.x)
        width, axis, _ = self.results[x]
        residual = Operand(self._read(op, RESIDUAL, width, axis)) if op.adds else NO_OPERAND
        total = self.new(width, axis)
        normed = self.new(width, axis) if op.norm and op.pre_norm else total
        scale = self._vector(f"the scale of {op.name}", op.scale, width)
        step = AddNormStep(Operand(x), Operand(total), residual, scale)
        if op.norm:
            step = step._replace(
                norm=Norm.RMS if op.rms else Norm.LAYER,
                eps=op.norm.eps,
                weight=self._vector(f"the weight of {op.name}", op.norm.weight, width),
                bias=self._vector(f"the bias of {op.name}", op.norm.bias, width),
                normed=Operand(normed),
                offset=float(op.offset),
            )
        self.steps.append(step)
        self.values[op.out] = total
        if op.pre_norm or op.for_matmul:
            self.values[HIDDEN] = normed

    def _rotate(self, op: plan.Rotate) -> None:
        _check_heads(op)
        if op.head_dim % 2 or op.table < 0:
            raise ValueError(f"{op.name} needs an even head_dim and a table from 0 on, got {op}")
        x = self._read(op, BRANCH, (op.heads + 2 * op.kv_heads) * op.head_dim, Axis.TOKENS)
        if [*self.values.values()].count(x) > 1:
            raise ValueError(f"{op.name} works in place, so no other value may share BRANCH")
        self.rotates.append(op)
        step = RotateStep(op.table, op.heads + op.kv_heads, op.head_dim, Operand(x))
        if (norms := op.norms) is not None:
            step = step._replace(
                query_heads=op.heads,
                query_weight=self._vector(
                    f"the queries' norm in {op.name}", norms.queries, op.head_dim
                ),
                key_weight=self._vector(f"the keys' norm in {op.name}", norms.keys, op.head_dim),
                eps=norms.eps,
                offset=float(norms.offset),
            )
        self.steps.append(step)

    def _attention_operands(self, op: plan.Attend) -> tuple[Operand, Operand, Operand]:
        inner, kv_inner = op.heads * op.head_dim, op.kv_heads * op.head_dim
        if KEYS not in self.values and not op.cross:
            qkv = self._read(op, BRANCH, inner + 2 * kv_inner, Axis.TOKENS)
            return Operand(qkv), Operand(qkv, inner), Operand(qkv, inner + kv_inner)
        q = Operand(self._read(op, BRANCH, inner, Axis.TOKENS))
        if self.cached and op.cross:
            parts = [self._set_aside.pop(v) for v in (KEYS, VALUES) if v in self._set_aside]
            if [part.outputs for part in parts] not in ([2 * kv_inner], [kv_inner, kv_inner]):
                raise ValueError(f"{op.name} expected keys and values of width {kv_inner} each")
            return q, NO_OPERAND, NO_OPERAND
        axis = Axis.MEMORY if op.cross else Axis.TOKENS
        if VALUES not in self.values:
            kv = self._read(op, KEYS, 2 * kv_inner, axis)
            return q, Operand(kv), Operand(kv, kv_inner)
        k, v = (Operand(self._read(op, value, kv_inner, axis)) for value in (KEYS, VALUES))
        return q, k, v

    def _with_positions(self, step: AttendStep, op: plan.Attend, terms: plan.Terms) -> AttendStep:
        if self.cached or op.cross or op.window is not None or op.kv_heads != op.heads:
            raise ValueError(f"{op.name}: disentangled attention has to see its whole sequence")
        inner, queries, keys = op.heads * op.head_dim, NO_OPERAND, NO_OPERAND
        if any(terms):
            tables = self._read(op, plan.POSITIONS, sum(terms) * inner, Axis.MEMORY)
            queries = Operand(tables) if terms.queries else NO_OPERAND
            keys = Operand(tables, inner * terms.queries) if terms.keys else NO_OPERAND
        return step._replace(disentangled=True, position_queries=queries, position_keys=keys)

    def _attend(self, op: plan.Attend) -> None:
        _check_heads(op)
        if op.window is not None and op.window < 0:
            raise ValueError(f"{op.name} has a window of {op.window}, expected at least 0")
        q, k, v = self._attention_operands(op)
        self.values.pop(KEYS, None)
        self.values.pop(VALUES, None)
        self.values[BRANCH] = out = self.new(op.heads * op.head_dim, Axis.TOKENS)
        step = AttendStep(
            heads=op.heads,
            kv_heads=op.kv_heads,
            head_dim=op.head_dim,
            scale=op.scale,
            window=ABSENT if op.window is None else min(op.window, 2**31),
            cross=op.cross,
            position_bias=op.position_bias,
            cache=len(self.attends) if self.cached else ABSENT,
            q=q,
            k=k,
            v=v,
            out=Operand(out),
        )
        if op.disentangled is not None:
            step = self._with_positions(step, op, op.disentangled)
        self.attends.append(op)
        self.steps.append(step)

    def _select(self, op: plan.Select) -> None:
        if self.cached:
            raise ValueError(f"{op.name}: a decoding step cannot select rows")
        for value in op.values:
            x = self._read(op, value, axis=Axis.TOKENS)
            self.values[value] = out = self.new(self.results[x].width, Axis.SELECTED)
            self.steps.append(SelectStep(Operand(x), Operand(out)))


def _check_heads(op: plan.Attend | plan.Rotate) -> None:
    if min(op.heads, op.kv_heads, op.head_dim) < 1 or op.heads % op.kv_heads:
        sizes = f"{op.heads} heads and {op.kv_heads} key heads of {op.head_dim}"
        raise ValueError(f"{op.name} has {sizes}, expected whole groups of heads")


TABLE: Table = {
    # `rows` and `merged` are settled before a matrix is packed, and `cast` finds only float32.
    plan.Project: Implementation(Assembler._project, ("rows", "cast", "merged")),
    plan.Rotate: Implementation(Assembler._rotate, ("kv_heads", "norms")),
    plan.Attend: Implementation(
        Assembler._attend, ("kv_heads", "cross", "window", "position_bias", "disentangled")
    ),
    plan.Activate: Implementation(Assembler._activate, ("gated", "recomputable")),
    plan.AddNorm: Implementation(Assembler._add_norm, ("rms", "scale", "offset")),
    plan.Select: Implementation(Assembler._select),
}
