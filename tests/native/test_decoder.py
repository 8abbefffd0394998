"""Decoding steps, against the explicit maths of the whole prefix."""

import pytest
import torch
import torch.nn.functional as F

from fastformer import native
from fastformer.engine import plan
from fastformer.engine.plan import MEMORY, RESIDUAL
from fastformer.reference import tolerance
from tests.harness.compare import assert_within_tolerance

from .stacks import Stack, decoder, explicit, judge, linear_for, rotary_tables, starts_of

pytestmark = [pytest.mark.offline, pytest.mark.usefixtures("instruction_set")]
STEPS = 19


def new_state(stack, rows, sources, **tables):
    """Every slot of its past holds NaN, and every origin is out of range, until it is written."""
    attends = [op for op in stack.ops if isinstance(op, plan.Attend) and not op.cross]
    past = {
        op.number: torch.full((rows, STEPS + 2, 2, op.kv_heads, op.head_dim), torch.nan)
        for op in attends
    }
    origins = torch.full((rows, STEPS + 2), 2**30, dtype=torch.int32)
    return native.DecodingState(0, origins, past, sources, **tables)


def project_memory(stack, matrices, memory):
    """A state's `sources`, from a memory of (sequences, length, width)."""
    projects = [op for op in stack.ops if isinstance(op, plan.Project) and op.x == MEMORY]
    crossing = [op for op in stack.ops if isinstance(op, plan.Attend) and op.cross]
    return {
        attend.number: native.linear(memory, matrices[project.number])
        for project, attend in zip(projects, crossing, strict=True)
    }


def search(step, stack, state, beams, rotary):
    """Shuffles each sequence's beams before every step. Returns their inputs and last outputs."""
    rows = len(state.origins)
    own, inputs = torch.arange(rows), torch.empty(rows, 0, stack.width)
    for position in range(STEPS):
        parents = own // beams * beams + torch.randint(beams, (rows,))
        state.origins.copy_(state.origins[parents])
        inputs = torch.cat([inputs[parents], torch.randn(rows, 1, stack.width)], 1)
        now = state._replace(step=position, rotary=rotary[position].expand(rows, -1, -1))
        out = step(inputs[:, -1], stack.weights, now)
        state.origins[:, position] = own
    return inputs, out


@pytest.mark.parametrize(
    ("sequences", "beams", "threads", "dtype", "options"),
    [
        (1, 1, 1, torch.float32, {}),
        (3, 2, 1, torch.float32, {"table": 0, "window": 4}),
        (1, 3, 4, torch.float32, {}),
        (2, 2, 2, torch.int8, {}),
    ],
    ids=["greedy", "rotary and a window", "threads share heads", "int8"],
)
def test_steps_equal_the_whole_prefix(sequences, beams, threads, dtype, options, set_threads):
    stack, rows, length = decoder(**options), sequences * beams, 21
    step = native.Decoder(stack.ops, stack.matrices(dtype), stack.width)
    memory, padding = torch.randn(sequences, length, 28), torch.rand(sequences, length) < 0.3
    padding[2:] = True
    distances, rotary = torch.randn(4, 11), rotary_tables(STEPS, 1, 20)
    sources = project_memory(stack, stack.matrices(dtype), memory)
    state = new_state(stack, rows, sources, memory_padding=padding, distances=distances)
    set_threads(threads)
    inputs, out = search(step, stack, state, beams, rotary)
    set_threads(1)

    def compute(weights, inputs, memory, distances, rotary):
        batch = native.Batch(
            starts_of([STEPS] * rows),
            causal=True,
            distances=distances,
            rotary=rotary.repeat(rows, 1, 1),
            memory=memory.repeat_interleave(beams, 0).flatten(0, 1),
            memory_starts=starts_of([length] * rows),
            memory_padding=padding.repeat_interleave(beams, 0).flatten(),
        )
        values = explicit(stack.ops, weights, inputs.flatten(0, 1), batch, None, linear_for(dtype))
        return {"out": values[RESIDUAL][STEPS - 1 :: STEPS]}

    given = {"inputs": inputs, "memory": memory, "distances": distances, "rotary": rotary}
    judge({"out": out}, compute, stack.weights, given, tolerance.MODEL)


def test_the_past_holds_each_steps_keys_and_then_its_values():
    stack = Stack(9).self_attention(RESIDUAL, 2, 1, 5).keep_branch()
    matrices, x, state = stack.matrices(), torch.randn(3, 9), new_state(stack, 3, {})
    native.Decoder(stack.ops, matrices, 9)(x, stack.weights, state)
    assert torch.equal(state.past[0][:, 0].flatten(1), native.linear(x, matrices[0])[:, 10:])
    assert state.past[0][:, 1:].isnan().all()


@pytest.mark.parametrize("hidden", [1, 17])
def test_positions_without_an_origin_are_left_out(hidden):
    stack = Stack(9).self_attention(RESIDUAL, 2, 1, 5).keep_branch()
    step, inputs = native.Decoder(stack.ops, stack.matrices(), 9), torch.randn(2, 3, 9)

    def after(first):
        state = new_state(stack, 3, {})
        state.origins[:, :first], state.origins[:, first] = -1, torch.arange(3)
        step(inputs[0], stack.weights, state._replace(step=first))
        return step(inputs[1], stack.weights, state._replace(step=first + 1))

    torch.testing.assert_close(after(hidden), after(0))


def test_a_cross_attention_keeps_its_queries_if_it_is_given_room():
    stack = Stack(9).cross_attention(RESIDUAL, 2, 2, 5, 7).keep_branch()
    matrices, x = stack.matrices(), torch.randn(4, 9)
    step, queries = native.Decoder(stack.ops, matrices, 9), torch.zeros(4, STEPS + 2, 10)
    sources = project_memory(stack, matrices, torch.randn(2, 3, 7))
    state = new_state(stack, 4, sources, queries={0: queries})
    state.origins.zero_()
    step(x, stack.weights, state._replace(step=2))
    assert torch.equal(queries[:, 2], native.linear(x, matrices[0]))
    assert queries.count_nonzero() == queries[:, 2].numel()
    with pytest.raises(ValueError, match="the queries has shape"):
        step(x, stack.weights, state._replace(queries={0: queries[:3]}))


def test_a_source_of_no_tokens_is_like_one_that_is_all_padding():
    stack = Stack(9).cross_attention(RESIDUAL, 2, 2, 5, 7).keep_branch()
    step, x = native.Decoder(stack.ops, stack.matrices(), 9), torch.randn(2, 9)

    def attend_to(length):
        sources = project_memory(stack, stack.matrices(), torch.randn(2, length, 7))
        padding = torch.ones(2, length, dtype=torch.bool)
        return step(x, stack.weights, new_state(stack, 2, sources, memory_padding=padding))

    assert torch.equal(attend_to(0), attend_to(3))


class TestOutputLayer:
    VOCABULARY, WIDTH, FACTOR = 1003, 50, 0.3

    @pytest.fixture(autouse=True)
    def _inputs(self):
        self.x, self.weight = torch.randn(3, self.WIDTH), torch.randn(self.VOCABULARY, self.WIDTH)
        self.own_bias, self.bias = torch.randn(2, self.VOCABULARY)

    def logits(self, dtype, weight=None):
        matrix = native.pack_one(native.Linear(self.weight, self.own_bias), dtype)
        step = native.Decoder([], {}, self.WIDTH, native.OutputLayer(matrix, self.FACTOR, 8))
        return step(self.x, [], new_state(Stack(self.WIDTH), 3, {}), weight, self.bias)

    def check(self, logits, linear, chosen=...):
        def compute(x, weight, own_bias, bias):
            return {"logits": (linear(x * self.FACTOR, weight, own_bias) + bias)[chosen]}

        inputs = {name: getattr(self, name) for name in ("x", "weight", "own_bias", "bias")}
        assert_within_tolerance({"logits": logits[chosen]}, compute, inputs)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=["float32", "int8"])
    def test_it_has_a_factor_before_it_and_a_bias_after_it(self, dtype):
        self.check(self.logits(dtype), linear_for(dtype))

    def test_in_int8_the_best_candidates_are_exact_and_the_rest_stay(self):
        self.bias[-1], self.bias[0] = 50, -torch.inf
        rounded, rescored = self.logits(torch.int8), self.logits(torch.int8, self.weight)
        best = torch.zeros_like(rounded, dtype=torch.bool).scatter(1, rounded.topk(8).indices, True)
        self.check(rescored, F.linear, best)
        assert torch.equal(rescored[~best], rounded[~best])

    def test_nan_is_not_scored_away(self):
        self.x[1, 0] = torch.nan
        logits = self.logits(torch.int8, self.weight)
        assert logits[1].isnan().all() and logits[::2].isfinite().all()
