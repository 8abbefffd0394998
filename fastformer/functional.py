"""The fused ops as functions."""

from .ops.activation import bias_activation_dropout
from .ops.attention_functions import scaled_dot_product_attention, varlen_attention
from .ops.cross_entropy import linear_cross_entropy
from .ops.layer_norm import dropout_add_layer_norm

__all__ = [
    "bias_activation_dropout",
    "dropout_add_layer_norm",
    "linear_cross_entropy",
    "scaled_dot_product_attention",
    "varlen_attention",
]
