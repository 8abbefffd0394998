from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fastformer as ff
from fastformer.functional import scaled_dot_product_attention as sdpa
from fastformer.kernels.attention import tiles
from fastformer.reference import attention as reference
from fastformer.reference.tolerance import widened
from tests import simulator
from tests.harness.compare import (
    ATTENTION,
    DTYPES,
    assert_within_tolerance,
    check_both_paths,
    check_op,
    differentiate,
    padding_mask,
    randn,
    reseed,
)
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.kernels import fused

HALF = torch.bfloat16


def qkv(batch=2, heads=2, queries=43, keys=43, dim=16, dtype=HALF, key_heads=None, value_dim=None):
    return {
        "q": randn(batch, heads, queries, dim, dtype=dtype),
        "k": randn(batch, key_heads or heads, keys, dim, dtype=dtype),
        "v": randn(batch, key_heads or heads, keys, value_dim or dim, dtype=dtype),
    }


def check(inputs, padding=None, causal=False, scale=None, kernels=ATTENTION):
    def ours(q, k, v, mask=None):
        return sdpa(q, k, v, mask, 0.0, causal, scale, True, key_padding_mask=padding)

    explicit = partial(reference.explicit, padding=padding, causal=causal, scale=scale)
    return check_both_paths(ours, explicit, inputs, kernels)


def test_the_oracle_is_torchs_attention():
    inputs = widened(qkv(queries=2, keys=5, heads=4, key_heads=2))
    torchs = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    expected = differentiate(lambda q, k, v: torchs(q, k, v), inputs)
    torch.testing.assert_close(
        differentiate(partial(reference.explicit, causal=True), inputs), expected
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_several_tiles_with_ragged_edges(dtype, causal):
    check(qkv(1, 2, 131, 150, 32, dtype), causal=causal)


PLANS = {
    f"{name} {dim} {length}": (dim, plan, name)
    for name, table in reversed(tiles.TABLES.items())
    for (dim, length), plan in table.items()
}


@pytest.mark.parametrize("row", {value[:2]: row for row, value in PLANS.items()}.values())
def test_every_row_of_the_tile_tables(row, monkeypatch):
    dim, plan, name = PLANS[row]
    if ON_GPU and name == "hopper" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("these tiles need a data-centre GPU")
    monkeypatch.setattr(tiles, "choose", lambda *args, **kwargs: plan)
    length = 2 * max(max(tile[:2]) for tile in plan if tile) + 11
    inputs = qkv(1, 1, length, length, dim, torch.float32 if name == "float32" else HALF)
    check(inputs, padding_mask([length - 3], length), causal=True)


@pytest.mark.parametrize("dim, value_dim", [(1, 1), (3, 3), (24, 40), (80, 16), (129, 256)])
def test_head_dimensions(dim, value_dim):
    check(qkv(1, 2, 20, 35, dim, value_dim=value_dim))


@pytest.mark.parametrize("queries, keys", [(2, 5), (150, 20), (1, 1), (1, 70)])
def test_causal_is_aligned_top_left(queries, keys):
    check(qkv(1, 1, queries, keys), causal=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("causal", [False, True])
def test_key_padding_of_every_kind(causal):
    keys = torch.arange(200)
    rows = [keys >= 70, keys < 70, (keys > 20) & (keys < 140), keys >= 0, keys % 3 == 0, keys != 64]
    results = check(qkv(6, 1, 70, 200), torch.stack(rows).to(DEVICE), causal)
    assert not any(tensor[3].any() for tensor in results.values())


def test_padding_beyond_one_scan():
    keys = torch.arange(700)
    check(qkv(2, 1, 3, 700), torch.stack([(keys < 530) | (keys > 690), keys == 600]).to(DEVICE))


SHAPES = [
    (43,),
    (20, 43),
    (1, 43),
    (20, 1),
    (3, 20, 43),
    (2, 1, 1, 43),
    (2, 1, 20, 43),
    (2, 3, 20, 43),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_masks_broadcast_and_get_their_gradient(shape, kind):
    hidden = randn(*shape) > 0.5
    mask = ~hidden if kind == "bool" else randn(*shape, dtype=HALF).masked_fill(hidden, -torch.inf)
    check(qkv(2, 3, 20, 43) | {"mask": mask})


@pytest.mark.sanitize
def test_all_masks_at_once_with_grouped_heads():
    inputs = qkv(2, 4, 70, 75, key_heads=2) | {"mask": randn(4, 75, 70).mT}
    check(inputs, padding_mask([75, 30], 75), causal=True)


def test_a_float_padding_mask_is_added():
    def explicit(q, k, v, padding):
        return reference.explicit(q, k, v, padding[:, None, None])

    inputs = qkv() | {"padding": randn(2, 43, dtype=HALF)}
    check_op(
        lambda padding, **x: sdpa(*x.values(), key_padding_mask=padding),
        explicit,
        inputs,
        ATTENTION,
    )


@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_of_huge_mask_values_keeps_its_gradient(value):
    # Float32 absorbs the scores, so the row is uniform. Float64 needs larger values for that.
    mask = torch.zeros(5, 40, device=DEVICE)
    mask[2] = value
    inputs = qkv(1, 1, 5, 40, dtype=torch.float32)
    with fused(*ATTENTION):
        actual = differentiate(lambda q, k, v: sdpa(q, k, v, mask), inputs)

    def explicit(**inputs):
        absorbing = mask.double() * 1e30 if inputs["q"].dtype == torch.float64 else mask
        return differentiate(partial(reference.explicit, mask=absorbing), inputs)

    assert_within_tolerance(actual, explicit, inputs)


def test_huge_scores_return_the_values():
    x = torch.full((1, 1, 40, 64), 133_120.0, dtype=HALF, device=DEVICE)
    with fused(*ATTENTION):
        results = differentiate(lambda q, k, v: sdpa(q, k, v), {"q": x, "k": x, "v": x})
    assert torch.equal(results["output 0"], x)
    assert all(tensor.isfinite().all() for tensor in results.values())


def test_nan_in_a_query_stays_in_its_row():
    inputs = qkv(1, 1)
    inputs["q"][0, 0, 7, 3] = torch.nan
    with fused(ATTENTION[0]):
        assert sdpa(*inputs.values()).isnan().any(-1).nonzero().tolist() == [[0, 0, 7]]


@pytest.mark.parametrize("scale", [2.0, 0.0, -0.5])
def test_any_scale(scale):
    check(qkv(1, 1), scale=scale, causal=True)


@pytest.mark.parametrize("sizes", [(0, 2, 5, 5), (2, 2, 0, 5), (2, 2, 5, 0)], ids=str)
def test_empty_tensors(sizes):
    check_op(lambda q, k, v: sdpa(q, k, v), reference.explicit, qkv(*sizes), kernels=())


@pytest.mark.parametrize(
    "query, key",
    [((5, 8), (7, 8)), ((3, 5, 8), (3, 7, 8)), ((2, 3, 2, 5, 8), (3, 1, 7, 8))],
    ids=str,
)
def test_any_number_of_leading_axes(query, key):
    inputs = {"q": randn(*query), "k": randn(*key), "v": randn(*key), "mask": randn(5, 7)}
    torchs = F.scaled_dot_product_attention
    check_op(lambda **x: sdpa(*x.values()), lambda **x: torchs(*x.values()), inputs, ATTENTION)


def test_padding_on_three_axes_is_per_batch():
    padding = padding_mask([7, 2, 4], 7)
    inputs = {"q": randn(3, 5, 8), "k": randn(3, 7, 8), "v": randn(3, 7, 8)}
    explicit = partial(F.scaled_dot_product_attention, attn_mask=~padding[:, None])
    ours = partial(sdpa, key_padding_mask=padding)
    check_op(lambda **x: ours(*x.values()), lambda **x: explicit(*x.values()), inputs, ATTENTION)


def relaid(x, layout):
    """The same values with other strides, in a buffer that is NaN everywhere else."""
    batch, heads, rows, dim = x.shape
    poison = partial(torch.full, fill_value=torch.nan, dtype=x.dtype, device=x.device)
    view = {
        "contiguous": lambda: poison(x.shape),
        "packed": lambda: poison((batch, rows, 3, heads, dim))[:, :, 1].transpose(1, 2),
        "length first": lambda: poison((rows, batch, heads, dim)).permute(1, 2, 0, 3),
        "transposed": lambda: poison((batch, heads, dim, rows)).mT,
        "misaligned": lambda: poison((batch, heads, rows, 2 * dim + 1))[..., 1::2],
    }[layout]()
    return view.copy_(x)


LAYOUTS = st.sampled_from(["contiguous", "packed", "length first", "transposed", "misaligned"])


@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 90), st.integers(1, 90)),
    dim=st.sampled_from([5, 16, 40, 64]),
    dtype=st.sampled_from(DTYPES),
    layouts=st.lists(LAYOUTS, min_size=4, max_size=4),
    flags=st.lists(st.booleans(), min_size=3, max_size=3),
    mask=st.sampled_from([None, "bool", "float"]),
)
def test_shapes_strides_and_masks(sizes, dim, dtype, layouts, flags, mask):
    reseed(sum(sizes))
    (batch, heads, queries, keys), (causal, padded, grouped) = sizes, flags
    inputs = qkv(batch, heads * (1 + grouped), queries, keys, dim, dtype, key_heads=heads)
    inputs = {name: relaid(x, layout) for (name, x), layout in zip(inputs.items(), layouts)}
    if mask:
        bias = randn(batch, 1, queries, keys, dtype=dtype)
        inputs["mask"] = bias > -1 if mask == "bool" else bias
    padding = randn(batch, keys) > 0.5 if padded else None

    def ours(q, k, v, mask=None):
        out = sdpa(q, k, v, mask, is_causal=causal, enable_gqa=True, key_padding_mask=padding)
        out.register_hook(lambda grad: relaid(grad, layouts[3]))
        return out

    explicit = partial(reference.explicit, padding=padding, causal=causal)
    check_op(ours, explicit, inputs, ATTENTION)


@pytest.mark.simulator
@pytest.mark.parametrize("dense", [False, True])
def test_hidden_tiles_cost_no_products(dense):
    def flops(hidden):
        mask = ~hidden.expand(64, 512) if dense else None
        ours = partial(sdpa, attn_mask=mask, key_padding_mask=None if dense else hidden)
        inputs = qkv(1, 1, 64, 512)
        with fused(*ATTENTION):
            events = simulator.trace(lambda: differentiate(lambda **x: ours(*x.values()), inputs))
        return torch.tensor([sum(e.flops for e in events if e.name == name) for name in ATTENTION])

    keys = torch.arange(512, device=DEVICE)[None]
    whole = flops(keys < 0)
    assert whole.all()
    for hidden in (keys >= 256, keys < 256, (keys >= 128) & (keys < 384)):
        assert torch.equal(2 * flops(hidden), whole)


def test_memory_is_linear_in_the_length():
    def saved(length):
        sizes = []
        q, k, v = (x.requires_grad_() for x in qkv(1, 1, length, length).values())
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id)
        with fused(ATTENTION[0]), hooks:
            sdpa(q, k, v, None, 0.1, True, key_padding_mask=padding_mask([9], length))
        return sum(sizes)

    assert saved(256) <= 4 * saved(64)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"key": torch.zeros(2, 2, 5, 4)}, ValueError, "head dimension, got 8 and 4"),
        ({"value": torch.zeros(2, 2, 6, 8)}, ValueError, "key has 5 rows, and value has 6"),
        ({"query": torch.zeros(2, 4, 5, 8)}, ValueError, "enable_gqa"),
        ({"query": torch.zeros(2, 2, 5, 8).half()}, TypeError, "one dtype"),
        ({"query": torch.zeros(2, 2, 5, 8).long()}, TypeError, "query must be a floating"),
        ({"attn_mask": torch.zeros(5, 4)}, ValueError, r"attn_mask has shape \(5, 4\)"),
        ({"attn_mask": torch.zeros(5, 5).long()}, TypeError, "attn_mask must be boolean"),
        ({"attn_mask": torch.zeros(5, 5, device="meta")}, ValueError, "attn_mask is on meta"),
        ({"key_padding_mask": torch.zeros(5, 2)}, ValueError, r"expected \(2, 5\)"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1, got 1.5"),
    ],
)
def test_bad_input_is_named(change, error, message):
    x = torch.zeros(2, 2, 5, 8)
    with pytest.raises(error, match=message):
        sdpa(**{"query": x, "key": x, "value": x, **change})


def test_past_the_head_limit_auto_falls_back_and_fused_raises():
    inputs = qkv(1, 1, 3, 3, 257)
    with ff.backend("auto"):
        assert sdpa(*inputs.values()).shape == (1, 1, 3, 257)
    with fused(), pytest.raises(RuntimeError, match="head dimension 257"):
        sdpa(*inputs.values())
