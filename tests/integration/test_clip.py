"""CLIP and SigLIP, as whole models and tower by tower, beside stock."""

import copy

import pytest
import torch

import fastformer as ff
from tests.harness.compare import EVERYTHING, check_call, check_module, randomized

from .encoders import CONFIGS, IDS, INPUTS, MASK, TOWERS, check, inputs, pair, paths, transformers


def both_towers(name, head="Model", **text):
    towers = {
        "text_config": CONFIGS[f"{name}Text"] | text,
        "vision_config": CONFIGS[f"{name}Vision"],
    }
    config = getattr(transformers, f"{name}Config")(**towers, projection_dim=8)
    return randomized(getattr(transformers, name + head)(config))


def contrastive_loss(model, **given):
    return -model(**given).logits_per_image.log_softmax(1).trace()


@pytest.mark.parametrize("name", ["CLIP", "Siglip"])
@pytest.mark.parametrize("path", ["reference", "kernels"])
@pytest.mark.filterwarnings("error:fastformer")
def test_the_contrastive_loss_and_its_gradients(name, path):
    stock, given = both_towers(name), INPUTS | inputs(f"{name}Vision")
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True)
    check(ours, stock, given, EVERYTHING if path == "kernels" else None, contrastive_loss)
    assert paths(ours, "packing", **given) == {"packed"}
    with torch.no_grad():
        check_call(ff.freeze(ours), stock, contrastive_loss, **given)


@pytest.mark.parametrize("family", TOWERS)
def test_every_output_of_a_tower(family):
    ours, stock = pair(family, options={})
    check_call(ours, stock, **inputs(family), output_hidden_states=True)
    assert not paths(ours, "model", **inputs(family), output_hidden_states=True)


@pytest.mark.parametrize(
    "family, changes",
    [
        ("SiglipText", {}),
        ("CLIPText", {}),
        ("CLIPText", {"eos_token_id": 1}),
        ("CLIPText", {"eos_token_id": 9}),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"output_hidden_states": [1]}], ids=["ours", "the original"]
)
@pytest.mark.filterwarnings("ignore:fastformer")
def test_the_pooled_position_is_computed_even_where_it_is_padding(family, changes, options):
    ours, stock = pair(family, **changes)
    check_call(ours, stock, lambda model, **x: model(**x).pooler_output, **INPUTS, **options)
    computed = ours(**INPUTS, **options).last_hidden_state.any(-1)
    assert computed[MASK == 1].all() and ((computed & (MASK == 0)).sum(1) <= 1).all()


@pytest.mark.parametrize("name", ["CLIP", "Siglip"])
def test_features_a_classifier_and_another_image_size(name):
    stock, images = both_towers(name), inputs(f"{name}Vision")["pixel_values"].repeat(1, 1, 2, 1)
    ours = ff.accelerate(copy.deepcopy(stock))
    check_call(ours, stock, lambda model, ids: model.get_text_features(ids), ids=IDS)
    resized = {"pixel_values": images, "interpolate_pos_encoding": True}
    check_call(ours, stock, lambda model, **x: model.get_image_features(**x), **resized)
    stock = both_towers(name, "ForImageClassification")
    check(ff.accelerate(copy.deepcopy(stock)), stock, resized)


@pytest.mark.gpu
def test_each_tower_replays():
    stock, given = both_towers("CLIP"), INPUTS | inputs("CLIPVision")
    ours = ff.accelerate(copy.deepcopy(stock), skip_padding=True, graphs=True)
    for _ in range(2):
        check_module(ours, stock, given, [], contrastive_loss)
    with torch.no_grad():
        ours(**given)
        assert [step.path for step in ff.explain(ours, **given) if step.op == "graph"] == [
            "replayed"
        ] * 2
