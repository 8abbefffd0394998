"""Wrote the files beside it, with the package of commit 32dc983 on the path. Never rerun it later.

Each holds a whole pickled model, the arguments of a call, and that commit's result.
"""

from pathlib import Path

import torch
import transformers
from torch import nn

import fastformer as ff
from fastformer import models

MASK = (torch.arange(5) < torch.tensor([[5], [2]])).long()
IDS = torch.arange(1, 11).view(2, 5) * MASK
SIZES = {
    "vocab_size": 11,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "max_position_embeddings": 8,
    "initializer_range": 0.3,
}


class UsersLayer(nn.TransformerEncoderLayer):
    """A subclass, which `accelerate` gives a class of its own making."""


def cases():
    x, tokens = torch.randn(2, 5, 8), {"input_ids": IDS, "attention_mask": MASK}
    masks = {f"{side}_key_padding_mask": MASK == 0 for side in ("src", "tgt", "memory")}
    transformer = nn.Transformer(8, 2, 1, 1, 8, batch_first=True)
    yield "transformer", ff.accelerate(transformer, skip_padding=True), {"src": x, "tgt": x} | masks
    stack = nn.TransformerEncoder(UsersLayer(8, 2, 8), 1, enable_nested_tensor=False)
    yield "subclass", ff.accelerate(stack), {"src": x}

    embed = nn.Sequential(models.Embeddings(8, 11), models.PositionalEncoding(8, 0.1, 8))
    heads, mix = models.MultiHeadedAttention(2, 8), models.PositionwiseFeedForward(8, 8)
    classic = models.EncoderDecoder(
        models.Encoder(models.EncoderLayer(8, heads, mix, 0.1), 1),
        models.Decoder(models.DecoderLayer(8, heads, heads, mix, 0.1), 1),
        embed,
        embed,
        models.Generator(8, 11),
    )
    yield "classic", classic, {"src": IDS, "tgt": IDS}
    made = models.make_model(11, 11, layers=1, d_model=2, d_ff=8, heads=1)
    yield "graphed", ff.graphed(made, max_graphs=3), {"src": IDS, "tgt": IDS}
    yield "bert", models.BertForPreTraining(SIZES), tokens | {"labels": IDS}

    for name, inputs in (
        ("BertForSequenceClassification", tokens),
        ("RobertaForMaskedLM", tokens | {"labels": IDS}),
        ("BertForQuestionAnswering", tokens),
    ):
        cls = getattr(transformers, name)
        yield name, ff.accelerate(cls(cls.config_class(**SIZES)), skip_padding=True), inputs
    config = transformers.DistilBertConfig(
        vocab_size=11, dim=8, n_layers=1, n_heads=2, hidden_dim=8, max_position_embeddings=8
    )
    yield "DistilBertModel", ff.accelerate(transformers.DistilBertModel(config)), tokens


def main():
    torch.manual_seed(0)
    for name, model, inputs in cases():
        with torch.no_grad():
            out = model.eval()(**inputs)
        result = out if torch.is_tensor(out) else out[0]
        torch.save((model, inputs, result), Path(__file__).with_name(f"{name}.pt"))
