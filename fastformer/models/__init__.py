"""Whole models: the encoder-decoder Transformer with its blocks, and BERT."""

from .annotated import from_annotated_transformer
from .bert import BertConfig, BertForPreTraining, BertModel
from .blocks import Decoder, DecoderLayer, Encoder, EncoderLayer, SublayerConnection
from .encoder_decoder import EncoderDecoder, make_model
from .parts import (
    Embeddings,
    Generator,
    MultiHeadedAttention,
    PositionalEncoding,
    PositionwiseFeedForward,
)

__all__ = [
    "BertConfig",
    "BertForPreTraining",
    "BertModel",
    "Decoder",
    "DecoderLayer",
    "Embeddings",
    "Encoder",
    "EncoderDecoder",
    "EncoderLayer",
    "Generator",
    "MultiHeadedAttention",
    "PositionalEncoding",
    "PositionwiseFeedForward",
    "SublayerConnection",
    "from_annotated_transformer",
    "make_model",
]
