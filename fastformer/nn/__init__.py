"""Subclasses of torch.nn's Transformer modules, with the same arguments, weights and results."""

from .attention import MultiheadAttention
from .layers import TransformerDecoderLayer, TransformerEncoderLayer
from .normalization import LayerNorm
from .transformer import Transformer, TransformerDecoder, TransformerEncoder

__all__ = [
    "LayerNorm",
    "MultiheadAttention",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]
