"""Tiny encoders of transformers with random weights, and a batch for them."""

import copy

import pytest
import torch

import fastformer as ff
from tests.harness.compare import check_module, randn, randomized
from tests.harness.device import DEVICE
from tests.harness.explained import paths_in_order

transformers = pytest.importorskip("transformers")

_SIZES = {
    "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3,
}  # fmt: skip
_STILL = _SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_TEXT = _STILL | {"vocab_size": 23, "intermediate_size": 32, "max_position_embeddings": 40}
_IMAGE = _STILL | {"image_size": 8, "patch_size": 4}
_SPECIAL = dict.fromkeys([f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep")], 1)
_DECODER = _TEXT | _SPECIAL | {
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6, "use_cache": False,
    "classifier_dropout": 0.0,
}  # fmt: skip
_WINDOW = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "Bert": _TEXT,
    "Roberta": _TEXT,
    "XLMRoberta": _TEXT,
    "Camembert": _TEXT,
    "Electra": _TEXT | {"embedding_size": 8, "summary_last_dropout": 0.0},
    "MPNet": _TEXT,
    "ModernBert": _SIZES | _SPECIAL | {
        "vocab_size": 23, "intermediate_size": 24, "local_attention": 4, "num_hidden_layers": 3,
        "global_attn_every_n_layers": 2,
    },
    "NomicBert": _TEXT | {"head_dim": 12},
    "Gte": _TEXT,
    "Albert": _TEXT | {"embedding_size": 8, "classifier_dropout_prob": 0.0},
    "DistilBert": {
        "vocab_size": 23, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32, "dropout": 0.0,
        "attention_dropout": 0.0, "qa_dropout": 0.0, "initializer_range": 0.3,
    },
    "DebertaV2": _TEXT | {
        "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 4,
        "max_relative_positions": 7, "share_att_key": True, "norm_rel_ebd": "layer_norm",
        "position_biased_input": False, "pooler_hidden_size": 16,
    },
    "Llama": _DECODER,
    "Qwen2": _DECODER | _WINDOW | {"use_sliding_window": True},
    "Qwen3": _DECODER,
    "Gemma3Text": _DECODER | _WINDOW | {"num_key_value_heads": 1, "query_pre_attn_scalar": 5},
    "CLIPText": _TEXT | _SPECIAL | {"eos_token_id": 2},
    "SiglipText": _TEXT | _SPECIAL,
    "CLIPVision": _IMAGE | {"intermediate_size": 32},
    "SiglipVision": _IMAGE | {"intermediate_size": 32},
    "ViT": _IMAGE | {"intermediate_size": 32},
    "Dinov2": _IMAGE | {"mlp_ratio": 2},
    "Dinov2WithRegisters": _IMAGE | {"mlp_ratio": 2, "num_register_tokens": 2},
}  # fmt: skip
# An older transformers lacks some.
CONFIGS = {name: own for name, own in CONFIGS.items() if hasattr(transformers, f"{name}Model")}
IMAGE = ["ViT", "Dinov2", "Dinov2WithRegisters"]
DECODERS = ["Llama", "Qwen2", "Qwen3", "Gemma3Text"]
TOWERS = ["CLIPText", "SiglipText", "CLIPVision", "SiglipVision"]
TEXT = [name for name in CONFIGS if name not in IMAGE + DECODERS + TOWERS]  # with BERT's heads

# Full, padded on the right, and padded on the left with a hole.
MASK = torch.tensor([[1] * 12, [1] * 4 + [0] * 8, [0, 0, 1, 1, 0, 0, 1, 1, 1, 0, 0, 0]]).to(DEVICE)
IDS = (torch.arange(36, device=DEVICE).view(3, 12) * 7 % 21 + 2).masked_fill(MASK == 0, 1)
LABELS = IDS.flip(1).masked_fill((MASK == 0) | (torch.arange(12, device=DEVICE) % 3 == 1), -100)
CLASSES = torch.tensor([0, 1, 1], device=DEVICE)
INPUTS = {"input_ids": IDS, "attention_mask": MASK}
ANSWERS = {
    "start_positions": torch.tensor([4, 1, 2], device=DEVICE),
    "end_positions": torch.tensor([6, 2, 3], device=DEVICE),
}


def with_head(families, head="Model"):
    """Those for which the installed transformers has this head."""
    return [family for family in families if hasattr(transformers, family + head)]


def takes_images(family):
    return "image_size" in CONFIGS.get(family, ())


def inputs(family):
    return {"pixel_values": randn(3, 3, 8, 8)} if takes_images(family) else INPUTS


def build(family, head="Model", **changes):
    config = getattr(transformers, f"{family}Config")(**CONFIGS[family] | changes)
    name = (family + head).replace("Gemma3TextForCausalLM", "Gemma3ForCausalLM")
    model = getattr(transformers, name)(config)
    if family in DECODERS:  # with zeros there, padding that is computed would look skipped
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.3)
    return randomized(model)


def pair(family, head="Model", options=None, **changes):
    stock = build(family, head, **changes)
    options = {"skip_padding": True} if options is None else options
    return ff.accelerate(copy.deepcopy(stock), **options), stock


def check(ours, stock, inputs, kernels=None, call=None):
    """`check_module`, which would also pass if the call fell back to stock."""
    check_module(ours, stock, inputs, kernels, call)
    assert paths(ours, "attention", **inputs) and not paths(ours, "model", **inputs)


def loss(model, **inputs):
    return model(**inputs).loss


def paths(model, op, **inputs):
    return {*paths_in_order(model, op, **inputs)}
