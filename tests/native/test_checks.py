"""What the engine declines, and that nothing of a wrong size or type reaches C++."""

import pytest
import torch

from fastformer import native
from fastformer.engine import plan
from fastformer.engine.plan import BRANCH, HIDDEN, KEYS, RESIDUAL, VALUES
from fastformer.native.assembler import Assembler
from fastformer.native.extension import ISA_VARIABLE
from fastformer.native.schedule import schedule

from .stacks import Stack, bert, decoder, rotary_tables, starts_of
from .test_decoder import new_state, project_memory

pytestmark = pytest.mark.offline
DROPOUT = plan.Dropout(0.1, 0, False)


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (plan.Call("op", RESIDUAL, RESIDUAL, 0, "layer", "it has hooks"), "it has hooks"),
        (plan.Attend("op", 0, 1, 1, 4, 1.0, dropout=DROPOUT), "Attend op has no dropout"),
        (plan.Activate("op", "", custom=0), "Activate op has no custom"),
        (plan.Activate("op", "mish"), "no activation 'mish'"),
        (plan.AddNorm("op", BRANCH, RESIDUAL, True, None, False, False, clamp=abs), "no clamp"),
    ],
)
def test_an_op_or_option_that_it_lacks_is_declined(op, reason):
    assert reason in native.declined(op)
    with pytest.raises(ValueError, match=reason):
        native.Program([op], {}, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: s.project(RESIDUAL, (BRANCH,), 4, inputs=7), "width of 8, expected 7"),
        (lambda s: s.project(RESIDUAL, (BRANCH,), 9).add_norm(), "width of 8, expected 9"),
        (lambda s: s.add_norm(), "holds nothing"),
        (lambda s: s.project(RESIDUAL, (BRANCH,), 23).attend(2, 2, 4), "expected 24"),
        (lambda s: s.project(RESIDUAL, (BRANCH,), 28).attend(3, 2, 4), "whole groups"),
        (lambda s: s.self_attention(RESIDUAL, 1, 1, 3, table=0), "even head_dim"),
        (lambda s: s.self_attention(RESIDUAL, 1, 1, 4, window=-1), "window of -1"),
        (lambda s: s.add(plan.Select("op", (RESIDUAL,))).add_norm(HIDDEN), "rows of SELECTED"),
        (
            lambda s: s.add(plan.Select("op", (RESIDUAL,))).self_attention(RESIDUAL, 1, 1, 4),
            "rows of SELECTED",
        ),
        (
            lambda s: (
                s.project(RESIDUAL, (BRANCH,), 4)
                .project(RESIDUAL, (KEYS, VALUES), 8)
                .attend(1, 1, 4, cross=True)
            ),
            "expected MEMORY",
        ),
    ],
)
def test_ops_that_do_not_fit_together(make, message):
    with pytest.raises(ValueError, match=message):
        make(Stack(8)).program()


def test_a_matrix_that_was_packed_without_its_gate():
    stack = Stack(8).feed_forward(4, gated=True)
    matrices = stack.matrices() | {0: native.pack_one(native.Linear(torch.randn(8, 8)))}
    with pytest.raises(ValueError, match="packed for other ops"):
        native.Program(stack.ops, matrices, 8)


def test_matrices_of_two_instruction_sets(monkeypatch):
    if len(native.instruction_sets()) == 1:
        pytest.skip("this CPU has one instruction set")
    stack = bert()
    monkeypatch.setenv(ISA_VARIABLE, native.instruction_sets()[0])
    fastest = stack.matrices()
    monkeypatch.setenv(ISA_VARIABLE, "baseline")
    with pytest.raises(ValueError, match="expected one set"):
        native.Program(stack.ops, stack.matrices() | {0: fastest[0]}, stack.width)


def test_the_fastest_instruction_set_is_chosen_and_an_unknown_one_is_named(monkeypatch):
    monkeypatch.delenv(ISA_VARIABLE, raising=False)
    assert native.instruction_set() == native.instruction_sets()[0]
    monkeypatch.setenv(ISA_VARIABLE, "mmx")
    with pytest.raises(ValueError, match=r"'mmx', expected one of .*'baseline'"):
        native.instruction_set()


@pytest.mark.parametrize(
    ("linear", "dtype", "message"),
    [
        (native.Linear(torch.ones(3, 2).half()), torch.int8, "weight is torch.float16"),
        (native.Linear(torch.ones(3, 2), torch.ones(2)), torch.int8, r"bias has shape \(2,\)"),
        (native.Linear(torch.ones(3, 0)), torch.int8, "not to be empty"),
        (native.Linear(torch.ones(3, 2)), torch.bfloat16, "dtype is torch.bfloat16"),
    ],
)
def test_a_bad_linear(linear, dtype, message):
    with pytest.raises((TypeError, ValueError), match=message):
        native.pack_one(linear, dtype)


class Subclass(torch.Tensor):
    pass


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


BAD_CALLS = {
    "residual is torch.float64": lambda: {"x": torch.ones(5, 36).double()},
    r"residual has shape \(5, 35\), expected \(any, 36\)": lambda: {"x": torch.ones(5, 35)},
    "residual is .* on meta": lambda: {"x": torch.ones(5, 36, device="meta")},
    "residual is torch.sparse_coo": lambda: {"x": torch.ones(5, 36).to_sparse()},
    "plain tensor, got Subclass": lambda: {"x": torch.ones(5, 36).as_subclass(Subclass)},
    "requires a gradient": lambda: {"x": torch.ones(5, 36, requires_grad=True)},
    "the weight of norm has shape": lambda: {"weight": torch.ones(35)},
    "the weight of norm was freed": lambda: {"weight": freed(torch.ones(72)[36:])},
    "memory of the weight": lambda: {"weight": freed(torch.ones(72)[::2])},
    "starts must be a plain tensor": lambda: {"starts": None},
    "starts is torch.int64": lambda: {"starts": torch.tensor([0, 2, 5])},
    "starts is .*6, 5": lambda: {"starts": int32(0, 6, 5)},
    "starts is .*2, 6": lambda: {"starts": int32(0, 2, 6)},
    "starts is .*-1, +2": lambda: {"starts": int32(-1, 2, 5)},
    "padding has shape": lambda: {"padding": torch.ones(4, dtype=torch.bool)},
    "padding is torch.float32": lambda: {"padding": torch.ones(5)},
    "distances has shape": lambda: {"distances": torch.ones(3, 3)},
    "expected an odd number": lambda: {"distances": torch.ones(4, 2)},
    "rotary has shape": lambda: {"rotary": torch.ones(4, 2, 20)},
    "rotary has 1 tables": lambda: {"rotary": torch.ones(5, 1, 20)},
    "memory has shape": lambda: {"memory": torch.ones(7, 36)},
    "memory_starts has shape": lambda: {"memory_starts": int32(0, 7)},
    "memory_starts is .*3, 8": lambda: {"memory_starts": int32(0, 3, 8)},
    "memory_padding has shape": lambda: {"memory_padding": torch.ones(5, dtype=torch.bool)},
    "rows holds 5": lambda: {"rows": torch.tensor([5])},
    "rows holds -1": lambda: {"rows": torch.tensor([-1])},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call(message):
    stack = decoder(table=1).add(plan.Select("select", (RESIDUAL,)))
    batch = native.Batch(
        starts_of([2, 3]),
        distances=torch.randn(4, 3),
        rotary=rotary_tables(5, 2, 20),
        memory=torch.randn(7, 28),
        memory_starts=starts_of([3, 4]),
        rows=torch.tensor([4]),
    )
    program, x, bad = stack.program(), torch.ones(5, 36), BAD_CALLS[message]()
    assert program(x, stack.weights, batch).residual.isfinite().all()
    x, weights = bad.pop("x", x), [bad.pop("weight", stack.weights[0]), *stack.weights[1:]]
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=message):
        program(x, weights, batch._replace(**bad))


BAD_STEPS = {
    "step is 21": lambda state: {"step": 21},
    "step is -1": lambda state: {"step": -1},
    "origins holds": lambda state: {"step": 1},
    "origins has shape": lambda state: {"origins": state.origins[:3]},
    "a past has shape": lambda state: {"past": state.past | {2: state.past[2][:, :5]}},
    "to be contiguous": lambda state: {"past": {0: state.past[0][:1].expand(4, -1, -1, -1, -1)}},
    "a source has shape": lambda state: {"sources": state.sources | {3: torch.ones(2, 5, 80)}},
    "multiple of the 3": lambda state: {"sources": {1: torch.ones(3, 6, 80)}},
    "memory_padding has": lambda state: {"memory_padding": torch.ones(4, 6, dtype=torch.bool)},
    "output_weight has shape": lambda state: {"output_weight": torch.ones(9, 36)},
    "output_bias has shape": lambda state: {"output_bias": torch.ones(9)},
}


@pytest.mark.parametrize("message", BAD_STEPS)
def test_a_bad_step(message):
    stack, matrix = decoder(), native.pack_one(native.Linear(torch.randn(10, 36)), torch.int8)
    step = native.Decoder(stack.ops, stack.matrices(), 36, native.OutputLayer(matrix))
    sources = project_memory(stack, stack.matrices(), torch.randn(2, 6, 28))
    state, x = new_state(stack, 4, sources, distances=torch.randn(4, 3)), torch.ones(4, 36)
    assert step(x, stack.weights, state).isfinite().all()
    bad = BAD_STEPS[message](state)
    output = bad.pop("output_weight", None), bad.pop("output_bias", None)
    with pytest.raises((ValueError, IndexError), match=message):
        step(x, stack.weights, state._replace(**bad), *output)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_norms_weight_is_read_and_checked_on_every_call(stride):
    norm = plan.NormSlots(0, None, 1e-5)
    op = plan.AddNorm("norm", RESIDUAL, RESIDUAL, False, norm, False, False)
    program, x = native.Program([op], {}, 36), torch.randn(5, 36)
    weight = torch.randn(36 * stride)[::stride]
    for change in (lambda: None, lambda: weight.mul_(2), lambda: weight.set_(torch.randn(36))):
        change()
        out = program(x, [weight], native.Batch()).residual
        torch.testing.assert_close(out, torch.nn.functional.layer_norm(x, (36,), weight))
    weight.data = weight[:35]
    with pytest.raises(ValueError, match="the weight of norm has shape"):
        program(x, [weight], native.Batch())


def test_shared_layers_are_packed_once():
    stack, linear = bert(), native.Linear(torch.randn(120, 40))
    matrices = native.pack(stack.ops, {0: linear, 4: linear, 1: native.Linear(torch.randn(40, 40))})
    assert matrices[0] is matrices[4] and matrices[0] is not matrices[1]


def test_more_layers_take_no_more_buffers():
    def buffers(layers):
        stack = bert(layers=layers)
        assembled = Assembler(stack.ops, stack.matrices(), stack.width)
        return schedule(assembled.steps, assembled.results, [0]).buffers

    assert buffers(3) == buffers(9)
