"""Tiny encoder-decoders of transformers with random weights, and a batch for them."""

import copy

import pytest
import torch

import fastformer as ff
from tests.harness.compare import randn, randomized
from tests.harness.device import DEVICE

transformers = pytest.importorskip("transformers")

PAD, START, EOS = 1, 0, 2
_IDS = {"vocab_size": 29, "pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": START}
_BART = _IDS | {
    "d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "dropout": 0.0, "attention_dropout": 0.0, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0,
    "init_std": 0.3, "bos_token_id": START,
}  # fmt: skip
_TEXT = _BART | {"max_position_embeddings": 64, "scale_embedding": True}
_T5 = _IDS | {
    "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 3,
    "dropout_rate": 0.0, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 6,
}  # fmt: skip
_AUDIO = {"num_mel_bins": 4, "max_source_positions": 7, "max_target_positions": 64}
CONFIGS = {
    "Bart": _TEXT,
    "MBart": _TEXT,
    "Marian": _TEXT | {"activation_function": "swish"},
    "M2M100": _TEXT,
    "T5": _T5,
    "MT5": _T5 | {"feed_forward_proj": "gated-gelu"},
    "Whisper": _BART | _AUDIO | {"begin_suppress_tokens": None},
}
SOURCE = torch.tensor([[5, 6, 7, 8, 9, 10, 2], [11, 12, 2, 1, 1, 1, 1], [13, 14, 15, 2, 1, 1, 1]])
# The second sentence starts with a prompt.
LABELS = torch.tensor([[7, 2, -100, -100, -100], [-100, 4, 9, 3, 2], [8, 6, 2, -100, -100]])
SOURCE, LABELS = SOURCE.to(DEVICE), LABELS.to(DEVICE)
REAL = torch.tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], device=DEVICE) == 1


def build(family, head=None, **changes):
    head = head or ("MTModel" if family == "Marian" else "ForConditionalGeneration")
    config = getattr(transformers, f"{family}Config")(**CONFIGS[family] | changes)
    model = randomized(getattr(transformers, family + head)(config))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(std=0.5)
    return model


def pair(family, head=None, skip_padding=True, **changes):
    stock = build(family, head, **changes)
    return ff.accelerate(copy.deepcopy(stock), skip_padding=skip_padding), stock


def source(family):
    if family == "Whisper":
        return {"input_features": randn(3, 4, 14)}
    return {"input_ids": SOURCE, "attention_mask": (SOURCE != PAD).long()}
