import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import fastformer as ff
from tests.harness.compare import ATTENTION, NORM, check_module, randn, randomized
from tests.harness.device import DEVICE, ON_GPU
from tests.harness.kernels import fused


def encoder(cls=nn.TransformerEncoderLayer, **options):
    layer = cls(16, 2, 32, 0.0, batch_first=True, **options)
    return randomized(nn.TransformerEncoder(layer, 2, nn.LayerNorm(16), enable_nested_tensor=False))


def check(stock, kernels=NORM):
    ours = ff.accelerate(copy.deepcopy(stock))
    check_module(ours, stock, {"src": randn(2, 5, 16)}, kernels)
    return ours


def test_parameters_stay_and_a_second_call_changes_nothing():
    model, other = encoder(), encoder()
    model.layers[1].linear1.weight = model.layers[0].linear1.weight
    before = model.state_dict(keep_vars=True)
    assert ff.accelerate(model) is model
    classes = [type(module) for module in model.modules()]
    assert [type(module) for module in ff.accelerate(model).modules()] == classes
    after = model.state_dict(keep_vars=True)
    assert [*after] == [*before] and all(after[key] is before[key] for key in before)
    assert type(model) is ff.nn.TransformerEncoder and type(other) is nn.TransformerEncoder


def test_nothing_to_accelerate_is_said():
    with pytest.warns(UserWarning, match="nothing to accelerate in Linear"):
        ff.accelerate(nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="skip_padding has no effect"):
        ff.accelerate(encoder().layers[0], skip_padding=True)
    with pytest.warns(UserWarning, match="no stack to graph"):
        ff.graphed(encoder())
    with pytest.raises(TypeError, match="got dict"):
        ff.accelerate({})


CHILDREN = ["layers.0", "norm"] + [
    f"layers.1.{name}"
    for name in (
        "self_attn",
        "linear1",
        "dropout",
        "linear2",
        "dropout1",
        "dropout2",
        "norm1",
        "norm2",
    )
]


@pytest.mark.parametrize("name", CHILDREN)
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_hook_on_any_child_takes_effect(name, norm_first):
    def bend(module, args, out):
        return (out[0].sin(), None) if isinstance(out, tuple) else out.sin()

    stock = encoder(norm_first=norm_first)
    stock.get_submodule(name).register_forward_hook(bend)
    check(stock)


@pytest.mark.parametrize("kind", ["forward_pre_hook", "full_backward_hook", "global"])
def test_other_kinds_of_hook_fire(kind):
    model, seen = ff.accelerate(encoder()), []
    target = model.layers[0].linear2
    register = getattr(target, f"register_{kind}", nn.modules.module.register_module_forward_hook)
    with register(lambda module, *args: seen.append(module)), fused(*ATTENTION):
        model(randn(1, 3, 16).requires_grad_()).sum().backward()
    assert target in seen


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Linear(base.in_features, base.out_features, device=DEVICE)
        self.weight, self.bias = base.weight, base.bias

    def forward(self, x):
        return self.base(x) + self.extra(x)


def test_wrapped_replaced_and_parametrised_children_count():
    stock = encoder()
    first, second = stock.layers
    first.linear1, second.linear2 = LowRank(first.linear1), LowRank(second.linear2)
    first.norm1 = nn.RMSNorm(16, eps=1e-5, device=DEVICE)
    parametrize.register_parametrization(first.linear2, "weight", nn.Tanh())
    parametrize.register_parametrization(second.self_attn, "in_proj_weight", nn.Tanh())
    second.dropout1.forward = torch.sin
    check(stock)


def test_pruning_counts():
    stock = encoder()
    ours = ff.accelerate(copy.deepcopy(stock))
    for model in (ours, stock):
        prune.l1_unstructured(model.layers[0].linear1, "weight", 0.5)
        model.layers[0].linear1.weight_orig.data *= 2  # only the hook brings this into `weight`
    x = randn(2, 5, 16)
    with fused(NORM[0]):
        torch.testing.assert_close(ours(x), stock(x))


class OwnInit(nn.TransformerEncoderLayer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, activation="gelu", **kwargs)


class OwnForward(nn.TransformerEncoderLayer):
    def forward(self, src, **masks):
        return super().forward(src, **masks).sin()


class OwnBlock(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return super()._ff_block(x).sin()


@pytest.mark.parametrize("cls", [OwnInit, OwnForward, OwnBlock])
def test_subclasses_keep_their_behaviour_and_pickle(cls):
    ours = check(encoder(cls), (*ATTENTION, *NORM))
    twin = pickle.loads(pickle.dumps(ours))
    assert isinstance(twin.layers[0], cls) and type(twin.layers[0]) is type(ours.layers[0])


def test_a_cloned_decoder_keeps_the_activation_that_it_really_uses():
    layer = nn.TransformerDecoderLayer(16, 2, 32, 0.0, nn.GELU())
    stock = randomized(nn.TransformerDecoder(layer, 1))
    inputs = {"tgt": randn(3, 1, 16), "memory": randn(4, 1, 16)}
    check_module(ff.accelerate(copy.deepcopy(stock)), stock, inputs, ATTENTION)


def test_explain_names_each_module_and_each_fallback():
    model, x = encoder(activation=torch.tanh), randn(1, 3, 16)
    assert "accelerate() was not called" in str(ff.explain(model, x))
    ff.accelerate(model).layers[1].norm2.register_forward_hook(lambda *args: None)
    with fused():
        steps = ff.explain(model, x)
    assert steps[:3] == [
        ("layers.0.self_attn", "attention", "triton", ""),
        ("layers.0.norm1", "add_norm", "triton", ""),
        (
            "layers.0.linear1",
            "bias_activation",
            "reference",
            "its activation is custom or has hooks",
        ),
    ]
    assert ("layers.1.norm2", "add_norm", "module", "the norm is custom or has hooks") in steps
    reason = "torch.float64" if ON_GPU else "the tensors are on cpu"
    assert reason in ff.explain(model.double(), x.double())[0].reason


def test_backend_nests_restores_and_checks_its_name():
    model, x = ff.accelerate(encoder()), randn(1, 3, 16)
    with ff.backend("reference"):
        with pytest.raises(KeyError), ff.backend("fused"):
            raise KeyError
        assert ff.explain(model, x)[0].reason == "the back end is 'reference'"
    with pytest.raises(ValueError, match="got 'fast'"), ff.backend("fast"):
        pass
