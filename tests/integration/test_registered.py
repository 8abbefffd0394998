"""A family that is registered from outside the package."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastformer as ff
from fastformer import families, native
from tests.harness.compare import (
    EVERYTHING,
    GATED_LAYER,
    check_call,
    check_module,
    randomized,
)
from tests.harness.device import DEVICE
from tests.harness.explained import paths_in_order, steps

from .encoders import IDS, MASK

# No sequence begins with padding, where a causal query would see no key.
INPUTS = {"ids": IDS, "mask": MASK.index_fill(1, torch.tensor([0], device=DEVICE), 1)}
REAL = INPUTS["mask"][..., None]


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Block(nn.Module):
    """BERT's kind, with one Linear for Q, K and V."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.drop = nn.Linear(16, 48), nn.Linear(16, 16), nn.Dropout(0.0)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.first, self.second, self.rate = nn.LayerNorm(16), nn.LayerNorm(16), 0.0

    def forward(self, x, seen, rotary):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, seen, self.rate * self.training)
        x = self.first(x + self.drop(self.out(mixed.transpose(1, 2).flatten(2))))
        return self.second(x + self.drop(self.mlp(x)))

    def describe(self):
        up, activation, down = self.mlp
        attention = {"qkv": self.qkv, "out": self.out, "heads": 2, "attention_dropout": self.rate}
        mlp = {"up": up, "activation": activation, "down": down}
        return [
            families.Attention(**attention, dropout=self.drop, norm=self.first),
            families.FeedForward(**mlp, dropout=self.drop, norm=self.second),
        ]


class ModernBlock(nn.Module):
    """Pre-norm, with grouped keys, rotary positions, a window and a gate."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(16, 32), nn.Linear(16, 16), nn.Linear(16, 16)
        self.out, self.down = nn.Linear(32, 16), nn.Linear(24, 16)
        self.gate, self.up = nn.Linear(16, 24), nn.Linear(16, 24)
        self.first, self.second = nn.RMSNorm(16, 1e-5), nn.RMSNorm(16, 1e-5)

    def forward(self, x, seen, rotary):
        normed, positions = self.first(x), torch.arange(x.shape[1], device=x.device)
        q, k, v = (
            f(normed).unflatten(-1, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        back = positions[:, None] - positions
        mixed = F.scaled_dot_product_attention(
            *(turned(q, *rotary), turned(k, *rotary), v, seen & (back >= 0) & (back <= 9)),
            scale=0.5,
            enable_gqa=True,
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.second(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))

    def describe(self):
        attention = {"qkv": (self.q, self.k, self.v), "out": self.out, "heads": 4, "scale": 0.5}
        mlp = {"up": self.gate, "activation": F.silu, "multiplier": self.up, "down": self.down}
        return [
            families.Attention(
                **attention, window=9, rotary=True, norm=self.first, norm_first=True
            ),
            families.FeedForward(**mlp, norm=self.second, norm_first=True),
        ]


class Encoder(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(23, 16), nn.ModuleList([block(), block()])
        self.is_modern = block is ModernBlock

    def rotary(self, x):
        angles = torch.arange(x.shape[1])[:, None] * torch.tensor([1, 0.5, 0.25, 0.125] * 2)
        return angles.cos().to(x), angles.sin().to(x)

    def forward(self, ids, mask, negate=False):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, mask[:, None, None] != 0, self.rotary(x))
        return -x if negate else x


def fast_forward(model, run_layers, ids, mask):
    x = model.embed(ids)
    return run_layers(
        x, mask, causal=model.is_modern, rotary=model.rotary(x) if model.is_modern else None
    )


def register(**changes):
    settings = {"layers": "blocks", "layer_classes": [Block, ModernBlock], "forward": fast_forward}
    families.register(Encoder, **settings | {"describe": lambda block: block.describe()} | changes)


@pytest.fixture(autouse=True)
def registered():
    register()


def pair(block=Block, prepare=ff.accelerate, **options):
    stock = randomized(Encoder(block).to(DEVICE))
    return prepare(copy.deepcopy(stock), **options), stock


def at_real_positions(model, **inputs):
    return model(**inputs) * REAL


both_blocks = pytest.mark.parametrize("block", [Block, ModernBlock])


@both_blocks
@pytest.mark.parametrize("on_kernels", [False, True])
@pytest.mark.parametrize("skip", [False, True])
def test_outputs_and_gradients_are_the_originals(block, on_kernels, skip):
    ours, stock = pair(block, skip_padding=skip)
    kernels = (EVERYTHING if block is Block else GATED_LAYER) if on_kernels else None
    check_module(ours, stock, INPUTS, kernels, at_real_positions if skip else None)
    assert paths_in_order(ours, "packing", **INPUTS) == ["packed"] * skip
    assert (ours(**INPUTS) * (1 - REAL)).any() != skip


@both_blocks
@torch.no_grad()
def test_frozen(block):
    ours, stock = pair(block, ff.freeze)
    for _ in range(3):
        check_call(ours, stock.eval(), at_real_positions, **INPUTS)
    if DEVICE.type == "cuda":
        assert paths_in_order(ours, "graph", **INPUTS) == ["replayed"]
    elif not native.load_error():
        assert all("native engine" in step.reason for step in steps(ours, "attention", **INPUTS))
        lean = ff.freeze(copy.deepcopy(stock), torch.int8, keep_weights=False)
        cosines = torch.cosine_similarity(lean(**INPUTS), stock(**INPUTS), -1)[REAL[..., 0] == 1]
        assert 0.99 < cosines.min() < 1 - 1e-6


def test_lora_graphs_and_a_copy():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=["qkv", "mlp.2"], init_lora_weights=False)
    stock = peft.inject_adapter_in_model(lora, pair()[1])
    ours = copy.deepcopy(ff.accelerate(copy.deepcopy(stock), skip_padding=True, graphs=True))
    for _ in range(3):
        check_module(ours, stock, INPUTS, call=at_real_positions)
    assert ff.compare(ours, **INPUTS).least_cosine > 0.9999
    assert paths_in_order(ours, "attention", **INPUTS) or DEVICE.type == "cuda"
    assert not steps(ours, "model", **INPUTS)


@pytest.mark.unsimulated
def test_it_compiles_whole():
    ours, stock = pair(skip_padding=True)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    check_call(compiled, stock, at_real_positions, **INPUTS)


@pytest.mark.parametrize("setting", ["rate", "drop"])
def test_dropout_is_read_anew_and_follows_the_mode(setting):
    ours, _ = pair()
    assert torch.equal(ours(**INPUTS), ours(**INPUTS))
    setattr(ours.blocks[1], setting, 0.5 if setting == "rate" else nn.Dropout(0.5))
    assert not torch.equal(ours(**INPUTS), ours(**INPUTS))
    assert torch.equal(ours.eval()(**INPUTS), ours(**INPUTS))


class Doubling(Block):
    def forward(self, *args):
        return 2 * super().forward(*args)


def doubled(module, inputs, output):
    return 2 * output


CHANGES = {
    "a hook on a layer": lambda model: model.blocks[0].register_forward_hook(doubled),
    "a hook on a container": lambda model: model.blocks[1].mlp.register_forward_hook(doubled),
    "a hook on a Linear": lambda model: model.blocks[1].out.register_forward_hook(doubled),
    "a subclass": lambda model: setattr(model.blocks[0], "__class__", Doubling),
    "another container": lambda model: setattr(model.blocks[0], "mlp", nn.Tanh()),
    "one more step": lambda model: model.blocks[0].mlp.append(nn.Tanh()),
}


@pytest.mark.filterwarnings("ignore:fastformer")
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_heeded(change):
    ours, stock = pair(skip_padding=True)
    before = at_real_positions(ours, **INPUTS)
    CHANGES[change](ours), CHANGES[change](stock)
    assert not torch.allclose(check_call(ours, stock, at_real_positions, **INPUTS), before)


@pytest.mark.parametrize("kind", [Block, Encoder])
def test_a_patched_class_is_heeded(kind, monkeypatch):
    ours, stock = pair()
    ours(**INPUTS)
    original = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: 2 * original(*args, **kwargs))
    with pytest.warns(UserWarning, match="patched"):
        check_call(ours, stock, **INPUTS)


def test_a_module_that_the_description_forgets_is_named():
    register(describe=lambda block: block.describe()[:1])
    with pytest.warns(UserWarning, match=r"leaves out blocks\.0\.mlp\.0"):
        ours, stock = pair()
        check_call(ours, stock, **INPUTS)


def test_an_argument_that_is_not_covered_goes_to_the_original():
    ours, stock = pair()
    with pytest.warns(UserWarning, match="the argument negate is not covered"):
        check_call(ours, stock, **INPUTS, negate=True)
    assert not steps(ours, "model", **INPUTS, negate=False)
    assert steps(ours, "model", **INPUTS, negate=None)


def test_compare_finds_a_wrong_description_and_a_second_registration_mends_it():
    def wrong(block):
        attention, mlp = block.describe()
        return [families.Attention(**vars(attention) | {"heads": 4}), mlp]

    register(describe=wrong)
    ours, _ = pair(skip_padding=True)
    assert ff.compare(ours, **INPUTS).least_cosine < 0.99
    register()
    assert ff.compare(ours, **INPUTS).least_cosine > 0.9999


def test_it_is_pickled_and_restored(monkeypatch):
    ours, stock = pair(skip_padding=True)
    torch.save(ours, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert paths_in_order(loaded, "packing", **INPUTS) == ["packed"]
    assert type(ff.restore(ours)) is Encoder
    monkeypatch.delattr(Encoder, families.FAMILY_ATTRIBUTE)
    with pytest.warns(UserWarning, match="not been registered in this process"):
        check_call(loaded, stock, **INPUTS)


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="subclass of torch"):
        register(layer_classes=[Block()])
    with pytest.raises(TypeError, match="each argument by its name"):
        register(forward=lambda model, run_layers, **kwargs: None)
    register(layers="layers")
    with pytest.raises(ValueError, match="no layers at 'layers'"):
        ff.accelerate(model := Encoder())
    assert type(model) is Encoder
    register(forward=lambda model, run_layers, ids, mask: run_layers(model.embed(ids), mask[0]))
    with pytest.raises(ValueError, match="run_layers needs"):
        pair()[0](**INPUTS)
    register(forward=lambda model, run_layers, ids, mask: run_layers(model.embed(ids), mask))
    with pytest.raises(TypeError, match="not an additive one"):
        pair()[0](IDS, MASK.log())
    with pytest.raises(ValueError, match="rotary"):
        pair(ModernBlock)[0](**INPUTS)
