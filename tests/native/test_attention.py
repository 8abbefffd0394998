"""Attention on packed sequences, and rotary positions."""

import pytest
import torch

from fastformer import native
from fastformer.engine import plan
from fastformer.engine.plan import BRANCH, KEYS, MEMORY, RESIDUAL, VALUES

from .stacks import Stack, check, rotary_tables, starts_of

pytestmark = [pytest.mark.offline, pytest.mark.usefixtures("instruction_set")]
LENGTHS = [1, 0, 7, 33, 150]


def on_qkv(heads, kv_heads, dim):
    """A stack whose input is Q, K and V side by side."""
    copy = plan.AddNorm("copy", RESIDUAL, BRANCH, False, None, False, False)
    return Stack((heads + 2 * kv_heads) * dim).add(copy)


def check_attention(lengths=LENGTHS, sizes=(2, 2, 12), batch=None, x=None, **options):
    stack = on_qkv(*sizes).attend(*sizes, **options).keep_branch()
    x = torch.randn(sum(lengths), stack.width) if x is None else x
    return check(stack, x, native.Batch(starts_of(lengths), **batch or {})).residual


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 3, 32), (4, 2, 17), (3, 1, 70)], ids=str)
def test_any_heads(sizes):
    check_attention(sizes=sizes)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 0, 3, 40])
def test_windows_and_causality(window, causal):
    check_attention(batch={"causal": causal}, window=window)


@pytest.mark.parametrize(("reach", "window"), [(0, None), (5, None), (200, None), (5, 20)])
def test_the_bias_by_distance(reach, window):
    batch = {"distances": torch.randn(4, 2 * reach + 1)}
    check_attention(sizes=(4, 2, 8), batch=batch, position_bias=True, window=window)


@pytest.mark.parametrize("causal", [False, True])
def test_padding_with_holes_and_queries_that_see_no_key(causal):
    padding = torch.rand(sum(LENGTHS)) < 0.4
    padding[:9] = True  # two whole sequences, and the first key of the third
    out = check_attention(batch={"padding": padding, "causal": causal})
    assert not out[: 8 + causal].any()


def test_huge_scores():
    out = check_attention([5], x=torch.full((5, 72), 133_120.0))
    assert out.isfinite().all()


@pytest.mark.parametrize("column", [0, 24, 48], ids=["query", "key", "value"])
def test_nan_stays_within_its_sequence(column):
    x = torch.randn(12, 72)
    x[5, column] = torch.nan
    out = check_attention([3, 5, 4], x=x)
    assert out[5, 0].isnan() and out[:3].isfinite().all() and out[8:].isfinite().all()
    check_attention([2, 1])  # and none of it is left in the scratch memory


@pytest.mark.parametrize("apart", [False, True], ids=["joined", "apart"])
def test_cross_attention_is_never_causal_and_may_have_no_keys(apart):
    stack = Stack(10).project(RESIDUAL, (BRANCH,), 24)
    for outs in [(KEYS,), (VALUES,)] if apart else [(KEYS, VALUES)]:
        stack.project(MEMORY, outs, 12 * len(outs), 14)
    batch = native.Batch(
        starts_of([4, 30, 0, 2]),
        padding=torch.ones(36, dtype=torch.bool),
        causal=True,
        memory=torch.randn(50, 14),
        memory_starts=starts_of([41, 3, 6, 0]),
        memory_padding=torch.rand(50) < 0.2,
    )
    check(stack.attend(2, 1, 12, cross=True).keep_branch(), torch.randn(36, 10), batch)


@pytest.mark.parametrize("dim", [2, 38, 64])
def test_rotary_positions_turn_queries_and_keys_alone(dim):
    stack = on_qkv(4, 2, dim).add(plan.Rotate("rotate", 1, 4, 2, dim)).keep_branch()
    check(stack, torch.randn(100, 8 * dim), native.Batch(rotary=rotary_tables(100, 3, dim)))


@pytest.mark.parametrize("window", [None, 9])
def test_threads_share_the_queries_of_one_head(window, set_threads):
    set_threads(3)
    batch = {"distances": torch.randn(1, 41), "causal": window is None}
    check_attention([150], (1, 1, 8), batch, position_bias=True, window=window)


@pytest.mark.parametrize("dim, offset", [(2, False), (38, True)])
def test_a_norm_of_the_heads_comes_before_their_rotation(dim, offset):
    stack = on_qkv(4, 2, dim)
    norms = plan.HeadNorms(stack.vector(1.0, dim), stack.vector(1.0, dim), 1e-3, offset)
    stack.add(plan.Rotate("rotate", 0, 4, 2, dim, norms)).keep_branch()
    check(stack, torch.randn(20, 8 * dim), native.Batch(rotary=rotary_tables(20, 1, dim)))


def disentangled_stack(terms):
    stack = on_qkv(2, 2, 13)
    if any(terms):
        stack.project(MEMORY, (plan.POSITIONS,), 26 * sum(terms), 14)
    return stack.attend(2, 2, 13, disentangled=plan.Terms(*terms)).keep_branch()


def with_positions(lengths, reach, rows=11):
    buckets, padding = torch.randint(rows, (2 * reach + 1,)).int(), torch.rand(sum(lengths)) < 0.2
    return native.Batch(starts_of(lengths), padding, memory=torch.randn(11, 14), buckets=buckets)


@pytest.mark.parametrize(
    "terms, reach",
    [((True, True), 200), ((True, False), 5), ((False, True), 0), ((False, False), 5)],
)
def test_disentangled_attention(terms, reach):
    stack = disentangled_stack(terms)
    check(stack, torch.randn(sum(LENGTHS), stack.width), with_positions(LENGTHS, reach))


def test_threads_share_the_queries_of_a_disentangled_head(set_threads):
    set_threads(3)
    stack = disentangled_stack((True, True))
    check(stack, torch.randn(150, stack.width), with_positions([150], 40))


def test_a_bucket_outside_the_positions_is_refused():
    stack = disentangled_stack((True, True))
    with pytest.raises(IndexError, match=r"buckets holds .* expected 0 to 10"):
        stack.program()(torch.randn(3, stack.width), stack.weights, with_positions([3], 99, 12))
