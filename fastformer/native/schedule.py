"""Groups a program's steps into stages, and gives each intermediate result a buffer.

Each result comes with a buffer of its own. Here, results that are never needed at the same time
come to share one, so that scratch memory does not depend on the number of layers.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

from .steps import (
    ABSENT,
    AttendStep,
    Buffer,
    Operand,
    RowStage,
    SelectStep,
    Stage,
    Step,
    Storage,
)


class Schedule(NamedTuple):
    buffers: list[Buffer]  # those of the caller come first
    stages: list[Stage]


def _is_operand(field: object) -> TypeGuard[Operand]:
    return isinstance(field, Operand) and field.buffer != ABSENT


def _operands(step: Step) -> list[Operand]:
    return [field for field in step if _is_operand(field)]


def _in_stages(steps: Sequence[Step], buffers: Sequence[Buffer]) -> list[Stage]:
    stages: list[Stage] = []
    for step in steps:
        if isinstance(step, AttendStep | SelectStep):
            stages.append(step)
            continue
        axis = buffers[step.x.buffer].axis
        if stages and isinstance(stages[-1], RowStage) and stages[-1].axis == axis:
            stages[-1].steps.append(step)
        else:
            stages.append(RowStage(axis, [step]))
    return stages


def _with_storage(steps: Sequence[Step], results: Sequence[Buffer]) -> list[Buffer]:
    """A result that one stage alone knows of needs room only for a block of rows."""
    users: defaultdict[int, set[int]] = defaultdict(set)
    for index, stage in enumerate(_in_stages(steps, results)):
        for step in stage.steps if isinstance(stage, RowStage) else [stage]:
            for operand in _operands(step):
                # A stage that mixes rows needs all of them, so it counts as two.
                users[operand.buffer] |= {index} if isinstance(stage, RowStage) else {index, -1}
    return [
        result._replace(storage=Storage.BLOCK if len(users[number]) == 1 else Storage.WHOLE)
        for number, result in enumerate(results)
    ]


def schedule(steps: Sequence[Step], results: Sequence[Buffer], given: Sequence[int]) -> Schedule:
    """`given` names the results that are the caller's tensors, in the order of their addresses."""
    results = _with_storage(steps, results)
    last_use = {x.buffer: index for index, step in enumerate(steps) for x in _operands(step)}
    buffers = [results[result]._replace(storage=Storage.GIVEN) for result in given]
    homes = {result: home for home, result in enumerate(given)}
    free: defaultdict[Buffer, list[int]] = defaultdict(list)
    placed: list[Step] = []
    for index, step in enumerate(steps):
        used = dict.fromkeys(operand.buffer for operand in _operands(step))
        for result in used:
            if result in homes:
                continue
            if not free[results[result]]:
                free[results[result]].append(len(buffers))
                buffers.append(results[result])
            homes[result] = free[results[result]].pop()
        # Only now are its inputs freed, so no step writes over what it reads.
        for result in used:
            if last_use[result] == index and result not in given:
                free[results[result]].append(homes[result])
        fields = [x._replace(buffer=homes[x.buffer]) if _is_operand(x) else x for x in step]
        placed.append(type(step)(*fields))  # type: ignore[arg-type]
    return Schedule(buffers, _in_stages(placed, buffers))
