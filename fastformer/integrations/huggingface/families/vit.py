"""ViT: pre-norm layers on an image's patches, of which none is padding."""

from torch import Tensor

from ....compat import DynamicModule as Module
from ....engine.fusable import dropout, linear, norm
from ....engine.spec import Attention, FeedForward, Sublayer
from ..family import Arguments, Family, activation, are_stock, attention, register


def describe_attention(own: Module) -> Attention:
    linears = (own.q_proj, own.k_proj, own.v_proj, own.o_proj)
    described = attention(own, linears, own.head_dim, own.num_attention_heads * own.head_dim)
    rate = own.attention_dropout if own.training else 0.0
    return described._replace(dropout=rate, scale=own.scaling)


def _describe_layer(layer: Module, module_name: str) -> tuple[Sublayer, ...] | None:
    own, mlp, rate = layer.attention, layer.mlp, dropout(layer.dropout)
    if not are_stock(module_name, own, mlp) or own.is_causal:
        return None
    mix = FeedForward(linear(mlp.fc1), activation(mlp.activation_fn), linear(mlp.fc2))
    return (
        Sublayer(describe_attention(own), rate, norm(layer.layernorm_before), norm_first=True),
        Sublayer(mix, rate, norm(layer.layernorm_after), norm_first=True),
    )


def _embed(model: Module, arguments: Arguments) -> Tensor:
    dtype = model.embeddings.patch_embeddings.projection.weight.dtype
    options = {
        name: arguments.get(name) for name in ("bool_masked_pos", "interpolate_pos_encoding")
    }
    return model.embeddings(arguments["pixel_values"].to(dtype), **options)


VIT = Family(
    base_model="ViTModel",
    stack="",
    layers="layers",
    describe_layer=_describe_layer,
    embed=_embed,
    output="BaseModelOutputWithPooling",
    first_token_heads={"ViTForImageClassification": None},
    inputs=frozenset({"pixel_values", "bool_masked_pos", "interpolate_pos_encoding"}),
    final_norm="layernorm",
    normed_last_state=False,
)
register("vit", VIT)
