"""CLIP and SigLIP. Each has a tower for text and one for images, with the same pre-norm layers."""

import torch
from torch import Tensor

from ....compat import DynamicModule as Module
from ....engine.fusable import linear, norm
from ....engine.spec import FeedForward, Sublayer
from ..family import Arguments, Family, activation, are_stock, attention, register


def _describe_layer(layer: Module, module_name: str) -> tuple[Sublayer, ...] | None:
    own, mlp = layer.self_attn, layer.mlp
    if not are_stock(module_name, own, mlp) or own.is_causal:
        return None
    linears = (own.q_proj, own.k_proj, own.v_proj, own.out_proj)
    attend = attention(own, linears, own.head_dim, own.embed_dim)
    attend = attend._replace(dropout=own.dropout if own.training else 0.0, scale=own.scale)
    mix = FeedForward(linear(mlp.fc1), activation(mlp.activation_fn), linear(mlp.fc2))
    return (
        Sublayer(attend, 0.0, norm(layer.layer_norm1), norm_first=True),
        Sublayer(mix, 0.0, norm(layer.layer_norm2), norm_first=True),
    )


def _embed_text(model: Module, arguments: Arguments) -> Tensor:
    return model.embeddings(
        input_ids=arguments["input_ids"], position_ids=arguments.get("position_ids")
    )


def _embed_images(model: Module, arguments: Arguments) -> Tensor:
    resizes = arguments.get("interpolate_pos_encoding", False)
    return model.embeddings(arguments["pixel_values"], interpolate_pos_encoding=resizes)


def _end_of_text(model: Module, ids: Tensor) -> Tensor:
    """Old configs name the wrong token, and stock then takes the largest id for it."""
    return (ids if model.eos_token_id == 2 else ids == model.eos_token_id).int().argmax(1)


def _pool_end_of_text(model: Module, states: Tensor, arguments: Arguments) -> Tensor:
    ends = _end_of_text(model, arguments["input_ids"]).to(states.device)
    return states[torch.arange(len(states), device=states.device), ends]


def _towers(name: str) -> tuple[Family, Family]:
    heads = (
        "Model",
        "TextModelWithProjection",
        "VisionModelWithProjection",
        "ForImageClassification",
    )
    text = Family(
        base_model=f"{name}TextModel",
        stack="encoder",
        layers="layers",
        describe_layer=_describe_layer,
        embed=_embed_text,
        ends=(),  # the embeddings refuse a packed batch, which is longer than their positions
        output="BaseModelOutputWithPooling",
        first_token_heads={},
        masking_heads=tuple(name + head for head in heads),
        inputs=frozenset({"input_ids", "position_ids", "attention_mask"}),
        final_norm="final_layer_norm",
        normed_last_state=False,
    )
    inputs = frozenset({"pixel_values", "interpolate_pos_encoding"})
    return text, text._replace(base_model=f"{name}VisionModel", embed=_embed_images, inputs=inputs)


_text, _images = _towers("CLIP")
CLIP_TEXT = _text._replace(
    is_causal=lambda model: True, pool_output=_pool_end_of_text, pooled_position=_end_of_text
)
CLIP_IMAGES = _images._replace(
    embed=lambda model, arguments: model.pre_layrnorm(_embed_images(model, arguments)),
    final_norm=None,
    pool_output=lambda model, states, arguments: model.post_layernorm(states[:, 0]),
)
_text, _images = _towers("Siglip")
SIGLIP_TEXT = _text._replace(
    pool_output=lambda model, states, arguments: model.head(states[:, -1]),
    pooled_position=lambda model, ids: ids.new_full((len(ids),), ids.shape[1] - 1),
)
SIGLIP_IMAGES = _images._replace(
    final_norm="post_layernorm",
    pool_output=lambda model, states, arguments: model.head(states) if model.use_head else None,
)
register("clip", CLIP_TEXT)
register("clip", CLIP_IMAGES)
register("siglip", SIGLIP_TEXT)
register("siglip", SIGLIP_IMAGES)
