"""Whole plans, against their explicit maths."""

import pytest
import torch

from fastformer import native
from fastformer.engine import plan
from fastformer.engine.plan import BRANCH, HIDDEN, RESIDUAL

from .stacks import Stack, bert, check, decoder, modern_encoder, rotary_tables, starts_of

pytestmark = [pytest.mark.offline, pytest.mark.usefixtures("instruction_set")]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=["float32", "int8"])


def full_batch(lengths):
    """With all that any of the stacks reads."""
    memory_lengths = [length % 5 + 2 for length in lengths]
    return native.Batch(
        starts_of(lengths),
        causal=True,
        distances=torch.randn(4, 9),
        rotary=rotary_tables(sum(lengths), 2, 18),
        memory=torch.randn(sum(memory_lengths), 28),
        memory_starts=starts_of(memory_lengths),
    )


@DTYPES
@pytest.mark.parametrize("make", [bert, modern_encoder, decoder])
def test_each_kind_of_stack(make, dtype, instruction_set):
    stack = make()
    assert stack.program(dtype).instruction_set == instruction_set
    check(stack, torch.randn(110, stack.width), full_batch([9, 70, 1, 30]), dtype)


@DTYPES
# Threads share each step, by strips and then by rows too. In the last case each has its own blocks.
@pytest.mark.parametrize(("threads", "tokens"), [(2, 5), (3, 50), (5, 130), (2, 200)])
def test_the_threads_change_no_bit(threads, tokens, dtype, set_threads):
    stack = modern_encoder()
    program, x = stack.program(dtype), torch.randn(tokens, stack.width)
    batch = full_batch([tokens // 5] * 5)
    alone = program(x, stack.weights, batch).residual
    set_threads(threads)
    assert torch.equal(program(x, stack.weights, batch).residual, alone)


@DTYPES
def test_a_sequences_neighbours_change_no_bit(dtype):
    stack = bert()
    program, x = stack.program(dtype), torch.randn(40, stack.width)
    x[:11] *= 1000
    together = program(x, stack.weights, native.Batch(starts_of([11, 9, 20]))).residual
    alone = program(x[11:20], stack.weights, native.Batch(starts_of([9]))).residual
    assert torch.equal(together[11:20], alone)


@pytest.mark.parametrize("rows", [[17, 0, 5, 17], []], ids=["some", "none"])
def test_a_select_keeps_its_rows(rows):
    stack = bert()
    stack.ops.insert(-6, plan.Select("select", (BRANCH, RESIDUAL)))
    batch = native.Batch(starts_of([5, 13]), rows=torch.tensor(rows, dtype=torch.int64))
    assert len(check(stack, torch.randn(18, stack.width), batch).residual) == len(rows)


def test_a_plan_runs_in_two_blocks_that_share_matrices():
    stack = modern_encoder()
    matrices, x, batch = stack.matrices(), torch.randn(12, stack.width), full_batch([12])
    first, second = (native.Program(ops, matrices, 44) for ops in (stack.ops[:10], stack.ops[10:]))
    assert second.reads_hidden and not first.reads_hidden
    residual, hidden = first(x, stack.weights, batch)
    check(stack, x, batch, result=second(residual, stack.weights, batch, hidden))


def test_hidden_is_returned_only_if_the_last_op_writes_it():
    stack = Stack(8).add_norm(RESIDUAL, adds=False, pre_norm=True).project(HIDDEN, (BRANCH,), 8)
    stack.add(plan.AddNorm("add", BRANCH, RESIDUAL, True, None, False, False))
    assert check(stack, torch.randn(3, 8)).hidden is None


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=["no sequences", "no tokens"])
def test_an_empty_batch(lengths):
    stack = decoder()
    out = stack.program()(torch.empty(0, stack.width), stack.weights, full_batch(lengths)).residual
    assert out.shape == (0, stack.width)


def test_a_norms_weights_are_read_on_each_call():
    stack = bert()
    program, x, batch = stack.program(), torch.randn(6, stack.width), native.Batch(starts_of([6]))
    before = program(x, stack.weights, batch).residual
    weight, bias, _ = stack.ops[-1].norm
    stack.weights[weight].mul_(2)
    stack.weights[bias] = torch.randn(2 * stack.width)[::2]
    after = check(stack, x, batch, result=program(x, stack.weights, batch)).residual
    assert not torch.equal(before, after)
