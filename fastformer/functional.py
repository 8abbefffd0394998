"""The fused ops as functions."""

from .ops.activation import bias_activation_dropout
from .ops.attention_functions import scaled_dot_product_attention, varlen_attention
from .ops.layer_norm import dropout_add_layer_norm

__all__ = [
    "bias_activation_dropout",
    "dropout_add_layer_norm",
    "scaled_dot_product_attention",
    "varlen_attention",
]
