import pytest
import torch
from torch import nn

import fastformer as ff
from tests.harness.compare import ATTENTION, check_module, padding_mask, randn, randomized
from tests.harness.device import DEVICE
from tests.harness.kernels import fused

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched")
OPTIONS = [
    {},
    {"batch_first": True, "bias": False},
    {"kdim": 6, "vdim": 10},
    {"add_bias_kv": True, "batch_first": True},
    {"add_bias_kv": True, "add_zero_attn": True},
]


def pair(**options):
    stock = randomized(nn.MultiheadAttention(16, 2, **options))
    ours = ff.nn.MultiheadAttention(16, 2, **options, device=DEVICE)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def tokens(module, length, width, batched=True):
    shape = ((3, length) if module.batch_first else (length, 3)) if batched else (length,)
    return randn(*shape, width)


def check(ours, stock, inputs, **options):
    names = {"x": "qkv", "q": "q", "kv": "kv", "k": "k", "v": "v"}

    def call(module, attn_mask=None, **x):
        operands = [tensor for name, tensor in x.items() for _ in names[name]]
        return module(*operands, attn_mask=attn_mask, **options)

    check_module(ours, stock, inputs, call=call)
    check_module(ours, stock, inputs, () if options.get("need_weights", True) else ATTENTION, call)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_every_option_with_both_masks(options, need_weights, batched):
    ours, stock = pair(**options)
    sizes = {"q": (5, 16), "k": (7, stock.kdim), "v": (7, stock.vdim)}
    inputs = {name: tokens(stock, *size, batched) for name, size in sizes.items()}
    inputs["attn_mask"] = randn(6 if batched else 2, 5, 7)
    padding = padding_mask([7, 3, 1], 7)
    padding = padding if batched else padding[1]
    check(ours, stock, inputs, key_padding_mask=padding, need_weights=need_weights)


@pytest.mark.parametrize("batch_first", [False, True])
def test_shared_inputs_take_packed_products(batch_first):
    ours, stock = pair(batch_first=batch_first)
    hidden = randn(5, 5) > 1
    inputs = {"x": tokens(stock, 5, 16), "attn_mask": hidden.fill_diagonal_(False)}
    check(ours, stock, inputs, need_weights=False)
    check(ours, stock, {"q": tokens(stock, 5, 16), "kv": tokens(stock, 9, 16)}, need_weights=False)


@pytest.mark.parametrize("options", [{}, OPTIONS[-1]], ids=str)
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_the_causal_hint(options, need_weights, padded):
    ours, stock = pair(**options)
    future = torch.ones(2, 5, dtype=torch.bool, device=DEVICE).triu(1)
    inputs = {"q": tokens(stock, 2, 16), "kv": tokens(stock, 5, 16), "attn_mask": future}
    options = {"need_weights": need_weights, "is_causal": True, "average_attn_weights": False}
    check(
        ours,
        stock,
        inputs,
        key_padding_mask=padding_mask([5, 1, 3], 5) if padded else None,
        **options,
    )


def test_the_causal_hint_needs_no_mask():
    ours, _ = pair()
    x = tokens(ours, 4, 16)
    _, weights = ours(x, x, x, is_causal=True)
    assert torch.equal(weights > 0, torch.ones_like(weights).tril() > 0)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_query_that_sees_nothing_gives_the_output_bias(need_weights):
    ours, _ = pair(batch_first=True)
    x = tokens(ours, 4, 16).requires_grad_()
    with fused():
        out, _ = ours(x, x, x, padding_mask([4, 0, 2], 4), need_weights)
        out.sum().backward()
    assert torch.equal(out[1], ours.out_proj.bias.expand(4, 16))
    assert all(t.grad.isfinite().all() for t in (x, *ours.parameters()))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"key_padding_mask": torch.zeros(4, 3).bool()}, r"has shape \(4, 3\), expected \(3, 4\)"),
        ({"attn_mask": torch.zeros(4, 5)}, r"attn_mask has shape \(4, 5\), expected \(4, 4\)"),
        ({"attn_mask": torch.zeros(9, 4, 4)}, "has 3 heads, expected 2"),
        ({"query": torch.zeros(4, 2, 16)}, "differ in batch size"),
        ({"query": torch.zeros(4, 3, 8)}, r"widths \[8, 16, 16\]"),
        ({"value": torch.zeros(5, 3, 16)}, "may differ in width only"),
    ],
)
def test_bad_input_is_named(change, message):
    x = torch.zeros(4, 3, 16)
    with pytest.raises(ValueError, match=message):
        ff.nn.MultiheadAttention(16, 2)(**{"query": x, "key": x, "value": x, **change})
